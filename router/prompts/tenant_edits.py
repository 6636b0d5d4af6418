"""What a tenant's request must not say to an engine, which knows nothing of tenants."""

from typing import Any

from worker.protocol.errors import RequestError

from ..scheduling.tenants import Caller


def tenant_edits(fields: dict[str, Any], caller: Caller) -> dict[str, object]:
    """The members to set in its body. Raises RequestError for one that cannot be kept to the tenant."""
    if not caller.may_pin and fields.get("pin_prefix") not in (None, False):
        raise RequestError("this API key may not pin", status=403, code="pin_forbidden", param="pin_prefix")
    if not caller.tenant:
        return {}
    if fields.get("session_params"):
        raise _shared("session_params", "an engine's session")
    edits: dict[str, object] = {}
    if (chosen := fields.get("rid")) is not None:  # SGLang refuses one that anyone else is using
        many = isinstance(chosen, list)
        edits["rid"] = [scoped_id(each, caller) for each in chosen] if many else scoped_id(chosen, caller)
    if caller.isolated:
        if _names_media(fields):
            raise _shared("uuid", "an image or a sound in the engine's cache")
        edits["cache_salt"] = caller.salt(fields.get("cache_salt"))
    return edits


def scoped_id(chosen: object, caller: Caller) -> str:
    return f"{caller.digest}-{chosen}"


def _names_media(fields: dict[str, Any]) -> bool:
    """vLLM takes a part's `uuid` as the key of its media cache, whatever the salt."""
    for name in ("messages", "input"):
        turns = fields.get(name)
        if type(turns) is not list or (turns and type(turns[0]) is int):
            continue
        for turn in turns:
            parts = turn.get("content") if type(turn) is dict else None
            if type(parts) is list and any(type(part) is dict and part.get("uuid") is not None for part in parts):
                return True
    return False


def _shared(name: str, thing: str) -> RequestError:
    message = f"`{name}` names {thing}, which all tenants would share: leave it out"
    return RequestError(message, code="unsupported_parameter", param=name)
