"""What a tenant's request must not say to an engine, which knows nothing of tenants."""

from typing import Any

from worker.protocol.errors import RequestError

from ..fleet.catalog import Catalog
from ..scheduling.request import Priority
from ..scheduling.tenants import Caller
from .native_routes import POOLING_INPUTS

# SGLang's /generate takes these from an orchestrator: they name stored KV, a loaded adapter and other processes.
_ORCHESTRATORS_FIELDS = ("kv_hints", "lora_id", "http_worker_ipc", "encoder_urls")


def tenant_edits(fields: dict[str, Any], caller: Caller) -> dict[str, object]:
    """The members to set in its body. Raises RequestError for one that cannot be kept to the tenant."""
    if not caller.may_pin and fields.get("pin_prefix") not in (None, False):
        raise RequestError("this API key may not pin", status=403, code="pin_forbidden", param="pin_prefix")
    if not caller.tenant:
        return {}
    if caller.max_priority != Priority.INTERACTIVE and fields.get("priority"):
        message = (
            "`priority` would pass other tenants in the engine's own queue, which this tenant may not: leave it out"
        )
        raise RequestError(message, status=403, code="priority_forbidden", param="priority")
    if fields.get("session_params"):
        raise _shared("session_params", "an engine's session")
    for name in _ORCHESTRATORS_FIELDS:
        if fields.get(name):
            raise _shared(name, "a part of the engine")
    edits: dict[str, object] = {}
    if (chosen := fields.get("rid")) is not None:  # SGLang refuses one that anyone else is using
        many = isinstance(chosen, list)
        edits["rid"] = [scoped_id(each, caller) for each in chosen] if many else scoped_id(chosen, caller)
    if caller.isolated:
        if _names_media(fields):
            raise _shared("uuid", "an image or a sound in the engine's cache")
        if isinstance(fields.get("features"), dict):  # vLLM looks their hashes up in its media cache
            raise _shared("features", "an image or a sound in the engine's cache")
        edits["cache_salt"] = caller.salt(fields.get("cache_salt"))
    return edits


def check_model(catalog: Catalog, caller: Caller, model: str | None, lora_path: object, is_needed: bool) -> None:
    """A tenant with a list of models is refused any other alike, so it cannot learn which exist."""
    if caller.models is not None:
        adapters = [each for each in (lora_path if isinstance(lora_path, list) else [lora_path]) if each]
        named = [catalog.adapter(model, None) or model] if model else [catalog.default_model] * is_needed
        if not all(isinstance(name, str) and catalog.allows(caller.models, name) for name in (*named, *adapters)):
            message = f"this tenant may use only these models: {', '.join(caller.models) or 'none'}"
            raise RequestError(message, status=403, code="model_forbidden", param="model")
    if is_needed:
        catalog.require_model(model)


def scoped_id(chosen: object, caller: Caller) -> str:
    return f"{caller.digest}-{chosen}"


def _names_media(fields: dict[str, Any]) -> bool:
    """vLLM takes a part's `uuid` as the key of its media cache, whatever the salt."""
    if _has_uuid(fields.get("content_parts")):
        return True
    for name in POOLING_INPUTS:  # a chat's `messages` and a response's `input` are among them
        given = fields.get(name)
        turns = given if type(given) is list else [given]
        if turns and type(turns[0]) is int:
            continue
        for turn in turns:
            for each in turn if type(turn) is list else (turn,):  # a batch has a list of turns for each chat
                if type(each) is dict and _has_uuid(each.get("content")):
                    return True
    return False


def _has_uuid(parts: object) -> bool:
    return type(parts) is list and any(type(part) is dict and part.get("uuid") is not None for part in parts)


def _shared(name: str, thing: str) -> RequestError:
    message = f"`{name}` names {thing}, which all tenants would share: leave it out"
    return RequestError(message, code="unsupported_parameter", param=name)
