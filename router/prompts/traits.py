"""What a request's headers and fields say beside its prompt."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from worker.protocol.errors import RequestError
from worker.rendering.chat import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from worker.rendering.locality import HEAD_MESSAGES

from ..scheduling.request import Priority, StoredUse, Traits
from ..scheduling.tenants import Caller
from ..scheduling.worker_view import RANK_HEADER
from .session_names import session_key, stored_key

PRIORITY = "x-warmroute-priority"
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_START_CHARS = 256
_MAX_CHOICES = 1 << 20


def prompt_traits(
    headers: Mapping[str, str],
    fields: dict[str, Any],
    caller: Caller,
    model: str | None,
    stored: StoredUse,
    session_name: str | None,
) -> Traits:
    """Of a request on a route whose prompt is matched."""
    session = None if session_name is None else session_key(caller.scope(session_name), model)
    limits = [limit for limit in map(fields.get, _LIMIT_FIELDS) if type(limit) is int and limit > 0]
    return Traits(
        streamed=fields.get("stream") is True,
        conversation=_conversation(fields, caller) if session is None else session,
        session=stored_key(stored.named[0], caller) if stored.named else session,
        strict=bool(stored.named),
        max_tokens=float(min(*limits, 1 << 53)) if limits else math.inf,
        choices=_choices(fields),
        beams=bool(fields.get("use_beam_search")),
        pins=bool(fields.get("pin_prefix")),
        tenant=caller.tenant,
        model=model,
        priority=max(_priority(headers), caller.max_priority),
        rank=headers.get(RANK_HEADER),
        stored=stored,
    )


def plain_traits(headers: Mapping[str, str], caller: Caller, model: str | None, stored: StoredUse) -> Traits:
    """Of any other request."""
    return Traits(
        streamed=False,
        session=stored_key(stored.named[0], caller) if stored.named else None,
        strict=bool(stored.named),
        tenant=caller.tenant,
        model=model,
        priority=max(_priority(headers), caller.max_priority),
        rank=headers.get(RANK_HEADER),
        stored=stored,
    )


def model_in(fields: Mapping[str, Any]) -> str | None:
    model = fields.get("model") or None
    if not isinstance(model, str | None):
        raise RequestError("`model` must be a string", param="model")
    return model


def likely_path(fields: Mapping[str, Any]) -> str:
    """For a body that comes without its route."""
    if "messages" in fields:
        return MESSAGES if "system" in fields else CHAT
    return RESPONSES if "input" in fields else COMPLETIONS


def _priority(headers: Mapping[str, str]) -> Priority:
    name = headers.get(PRIORITY, "").strip().upper()
    if not name:
        return Priority.STANDARD
    if name not in Priority.__members__:
        raise RequestError(f"the header {PRIORITY} must be interactive, standard or batch")
    return Priority[name]


def _choices(fields: dict[str, Any]) -> int:
    """`n` for each prompt of a batch. An engine also takes a number that is written as text or with a point."""
    prompts = fields.get("prompt")
    is_batch = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    try:
        each = max(1, min(int(fields.get("n") or 1), _MAX_CHOICES))
    except (TypeError, ValueError, OverflowError):
        each = 1
    return each * len(prompts) if is_batch and prompts else each


def _conversation(fields: dict[str, Any], caller: Caller) -> int:
    """Names a conversation by its first user message, which every later turn repeats."""
    start = fields.get("messages") or fields.get("input") or fields.get("prompt")
    if isinstance(start, list) and start and isinstance(start[0], dict):
        head = start[:HEAD_MESSAGES]
        users = [turn.get("content") for turn in head if isinstance(turn, dict) and turn.get("role") == "user"]
        start = users[0] if users else head
    elif isinstance(start, list | str):
        start = start[:_START_CHARS]
    return xxh3_64_intdigest(msgspec.json.encode([start, caller.scope("")]))
