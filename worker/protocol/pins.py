"""A named pin, as operators write it for a worker, for a router or in a file."""

import difflib
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from .errors import RequestError

MAX_NAME_CHARS = 128
REQUEST_PIN_PREFIX = "request:"  # before the hash of the last block, in the name of a pin that a request has made
DEFAULT_PIN_TTL_S = 3600.0
MAX_PIN_TTL_S = 86_400.0
_ROLES = ("system", "developer", "user", "assistant", "tool")
_PREFIX_FIELDS = ("messages", "prompt", "tools", "chat_template_kwargs", "cache_salt")
# The name under which a router puts its pin on a worker.
_FLEET_LABEL = re.compile(r"fleet:.+:[0-9a-f]{12}(@[0-9a-f]+)?")


class NamedPin(Struct, omit_defaults=True):
    """A prefix that an operator wants kept in the cache.

    `model`, `replicas` and `tenants` concern only a router. With a `ttl_s` of 0 or none, the pin never expires.
    """

    name: str
    messages: list[Any] | None = None
    prompt: str | list[int] | None = None
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = False  # off, so that the pin is a prefix of every chat that starts with it
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    ttl_s: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    model: str | None = None
    replicas: Annotated[int, Meta(ge=1, le=100_000)] = 1
    tenants: Annotated[list[Annotated[str, Meta(min_length=1, max_length=256)]], Meta(max_length=256)] | None = None

    def prefix_body(self) -> dict[str, Any]:
        """The request body whose prompt is the pinned prefix."""
        body = {field: getattr(self, field) for field in _PREFIX_FIELDS if getattr(self, field) is not None}
        return body | {"add_generation_prompt": self.add_generation_prompt}


class PinReport(Struct):
    """A pin that a worker holds."""

    name: str
    named: bool
    tokens: int
    blocks: int
    prefix_hash: str
    expires_in_s: float | None


def request_pin_ttl_s(asked_s: float | None) -> float:
    """How long a request's pin lasts without use. 0 asks for the longest."""
    return DEFAULT_PIN_TTL_S if asked_s is None else min(asked_s or MAX_PIN_TTL_S, MAX_PIN_TTL_S)


def parse_pin(body: object) -> NamedPin:
    """Validates a decoded JSON or YAML pin. Raises RequestError."""
    if isinstance(body, dict):
        _check_field_names(body)
    try:
        pin = msgspec.convert(body, NamedPin)
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid pin: {error}") from None
    if (pin.messages is None) == (pin.prompt is None):
        raise RequestError("a pin needs either `messages` or `prompt`", param="messages")
    _check_name(pin.name)
    _check_messages(pin)
    return pin


def _check_field_names(body: dict[Any, Any]) -> None:
    for key in body:
        if key not in NamedPin.__struct_fields__:
            near = difflib.get_close_matches(str(key).lower(), NamedPin.__struct_fields__, n=1)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise RequestError(f"a pin has no field {key!r}{hint}")


def _check_name(name: str) -> None:
    is_printable = name.replace("\u200d", "").isprintable()  # U+200D joins the parts of an emoji
    if not (0 < len(name) <= MAX_NAME_CHARS and is_printable and name.strip(". ")):
        raise RequestError(f"a pin's name must be 1 to {MAX_NAME_CHARS} printable characters", param="name")
    if name.startswith(REQUEST_PIN_PREFIX):
        raise RequestError("names that start with `request:` are kept for pins made by `pin_prefix`", param="name")


def _check_messages(pin: NamedPin) -> None:
    for number, message in enumerate(pin.messages or (), 1):
        if not isinstance(message, dict):
            continue
        # A template would render `System`, or no content, without complaint, and pin a prefix that no request has.
        if message.get("role") not in _ROLES:
            raise RequestError(f"the role of message {number} must be one of {', '.join(_ROLES)}", param="messages")
        # A router has accepted and stored its pins already, and must be able to renew each of them.
        if _is_empty(message) and not _FLEET_LABEL.fullmatch(pin.name):
            raise RequestError(
                f"the `content` of message {number} is empty or missing: give it text, or remove the message",
                param="messages",
            )


def _is_empty(message: dict[str, Any]) -> bool:
    if message["role"] == "assistant" and message.get("tool_calls"):
        return False
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    return all(_is_blank(part) for part in parts)


def _is_blank(part: object) -> bool:
    if isinstance(part, dict) and part.get("type", "text") == "text":
        part = part.get("text")
    return part is None or (isinstance(part, str) and not part.strip())
