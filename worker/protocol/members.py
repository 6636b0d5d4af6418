"""Walks the lists of objects in a decoded JSON request."""

from collections.abc import Iterator
from typing import Any

from .fields import expect, optional


def objects(parent: dict[str, Any], key: str, where: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The members of an optional list of objects, each with its path in the request."""
    path = f"{where}.{key}" if where else key
    for index, item in enumerate(optional(parent, key, list, where) or ()):
        yield f"{path}[{index}]", expect(item, dict, f"{path}[{index}]")
