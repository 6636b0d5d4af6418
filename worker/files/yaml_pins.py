"""Reads a pin from a YAML tree, where only the place of a bare word says whether it is text."""

import re

from ..protocol.errors import RequestError
from ..protocol.pins import NamedPin, parse_pin
from .text_values import text_to_bool, text_to_number
from .yaml_tree import CURLY_QUOTES_HINT, Items, Members, Node, Scalar, in_curly_quotes

_DIGITS = re.compile(r"[-+]?([0-9_]+)")
_NEVER_TEXT_KEYS = ("replicas", "ttl_s", "add_generation_prompt")  # even in quotes
_TEXT_KEYS = ("name", "model", "prompt", "cache_salt", "content", "text", "description", "id", "tool_call_id")


def read_pin(node: Node) -> NamedPin:
    """Raises RequestError."""
    pin = _data(node, None)
    if isinstance(node, Members) and isinstance(pin, dict):
        for key in _NEVER_TEXT_KEYS:
            value = node.values.get(key)
            if isinstance(value, Scalar):
                pin[key] = _scalar(Scalar(value.line, value.text, bare=True), key)
    return parse_pin(pin)


def _data(node: Node, key: str | None) -> object:
    if isinstance(node, Members):
        return {name: _data(value, name) for name, value in node.values.items()}
    if isinstance(node, Items):
        return [_data(item, None) for item in node.items]
    if node.bare and in_curly_quotes(node.text):
        raise RequestError(f"a value on line {node.line} {CURLY_QUOTES_HINT}")
    return _scalar(node, key)


def _scalar(node: Scalar, key: str | None) -> object:
    text = node.text
    if node.null:
        return None
    if not node.bare or key in _TEXT_KEYS:
        return text
    number = text_to_number(text)
    if number is not None and text.isascii():
        return _as_written(text, number)
    if key is None and text.lower() not in ("true", "false"):  # in a list, as in `enum: [yes, no]`, they are words
        return text
    switch = text_to_bool(text)
    return text if switch is None else switch


def _as_written(text: str, number: float) -> object:
    """A template prints 1 and 1.0 differently, and 007 is a code whose zeros count."""
    whole = _DIGITS.fullmatch(text)
    if not whole:
        return number
    is_padded = whole[1].startswith("0") and whole[1] != "0"
    return text if is_padded else int(text)
