"""The bounds on what a client may send, and on how long either side may take."""

from typing import Any

from msgspec import Struct

from worker.protocol.errors import RequestError
from worker.protocol.http import MAX_BODY_BYTES

MAX_HEAD_BYTES = 64 << 10
MAX_JSON_DEPTH = 128
MAX_MESSAGES = 16_384


class Limits(Struct, frozen=True):
    max_body_bytes: int = MAX_BODY_BYTES
    max_held_bytes: int = 1 << 30
    max_requests: int = 16_384
    client_timeout_s: float = 60.0
    connect_timeout_s: float = 3.0
    first_token_timeout_s: float = 300.0
    reply_timeout_s: float = 3600.0
    stall_timeout_s: float = 120.0


def check_shape(fields: dict[str, Any], body: bytes) -> None:
    if len(body) < MAX_MESSAGES and len(body) - len(body.translate(None, b"[{")) < MAX_JSON_DEPTH:
        return
    for name in ("messages", "input", "prompt"):
        items = fields.get(name)
        if type(items) is list and len(items) > MAX_MESSAGES and type(items[0]) is not int:
            message = f"`{name}` has {len(items)} entries, and the limit is {MAX_MESSAGES}"
            raise RequestError(message, code="too_many_messages", param=name)
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise too_deep()


def too_deep() -> RequestError:
    return RequestError(f"the body's JSON is nested deeper than the limit of {MAX_JSON_DEPTH}", code="invalid_json")
