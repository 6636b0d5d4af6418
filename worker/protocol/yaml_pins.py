"""Reads a pin from a YAML tree, where only the place of a bare word says whether it is text."""

import re

from .pins import NamedPin, parse_pin
from .yaml_tree import Items, Members, Node, Scalar

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,400})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_NEVER_TEXT_KEYS = ("replicas", "ttl_s", "add_generation_prompt")  # even in quotes
_TEXT_KEYS = ("name", "model", "prompt", "cache_salt", "content", "text", "description", "id", "tool_call_id")


def read_pin(node: Node) -> NamedPin:
    """Raises RequestError."""
    pin = _data(node, None)
    if isinstance(node, Members) and isinstance(pin, dict):
        for key in _NEVER_TEXT_KEYS:
            if isinstance(value := node.values.get(key), Scalar):
                pin[key] = _scalar(Scalar(value.line, value.text, bare=True), key)
    return parse_pin(pin)


def _data(node: Node, key: str | None) -> object:
    if isinstance(node, Members):
        return {name: _data(value, name) for name, value in node.values.items()}
    if isinstance(node, Items):
        return [_data(item, None) for item in node.items]
    return _scalar(node, key)


def _scalar(node: Scalar, key: str | None) -> object:
    text = node.text
    if node.null:
        return None
    if not node.bare or key in _TEXT_KEYS:
        return text
    if text.lower() in (BOOLEANS if key else ("true", "false")):  # in a list, as in `enum: [yes, no]`, they are words
        return BOOLEANS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if len(text) < 400 and _FLOAT.fullmatch(text) else text
