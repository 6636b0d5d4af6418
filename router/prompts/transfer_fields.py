"""Refuses what a client says about KV transfers, to engines that would dial the hosts that it names."""

from collections.abc import Iterator, Mapping
from typing import Any

from worker.engines.transfers import TRANSFER_FIELD_PREFIX, TRANSFER_FIELDS, TRANSFER_HEADER_PREFIX
from worker.protocol.errors import RequestError


def refuse_transfer_fields(headers: Mapping[str, str], fields: Mapping[str, Any]) -> None:
    named = [name for name in headers if name.lower().startswith(TRANSFER_HEADER_PREFIX)]
    for members in _places(fields):
        given = (name for name, value in members.items() if value is not None)
        named += [name for name in given if name in TRANSFER_FIELDS or name.startswith(TRANSFER_FIELD_PREFIX)]
    if named:
        name = named[0][:100]
        message = f"`{name}` steers a KV transfer between engines, which the router does for this model: leave it out"
        raise RequestError(message, code="unsupported_parameter", param=name)


def _places(fields: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """vLLM also reads them among a request's extra arguments."""
    yield fields
    sampling = fields.get("sampling_params")
    for nested in (fields.get("vllm_xargs"), sampling.get("extra_args") if isinstance(sampling, dict) else None):
        if isinstance(nested, dict):
            yield nested
