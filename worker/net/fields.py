"""Reads members of a decoded JSON request, and names the one whose type is wrong."""

from collections.abc import Iterator
from typing import Any, TypeVar

from ..protocol.errors import RequestError

T = TypeVar("T")

_JSON_NAMES: dict[type, str] = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def expect(value: object, kind: type[T], param: str) -> T:
    if not isinstance(value, kind):
        raise RequestError(f"`{param}` must be {_JSON_NAMES[kind]}.", param=param)
    return value


def required(parent: dict[str, Any], key: str, kind: type[T], where: str = "") -> T:
    """`where` is the path of `parent` in the request, such as `messages[2]`."""
    value = parent.get(key)
    if isinstance(value, kind):
        return value
    return expect(value, kind, f"{where}.{key}" if where else key)


def optional(parent: dict[str, Any], key: str, kind: type[T], where: str = "") -> T | None:
    """Null counts as absent."""
    return None if parent.get(key) is None else required(parent, key, kind, where)


def objects(parent: dict[str, Any], key: str, where: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The members of an optional list of objects, each with its path in the request."""
    path = f"{where}.{key}" if where else key
    for index, item in enumerate(optional(parent, key, list, where) or ()):
        yield f"{path}[{index}]", expect(item, dict, f"{path}[{index}]")
