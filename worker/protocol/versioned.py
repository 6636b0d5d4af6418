"""Reads stored JSON that another release may have written."""

from typing import TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")


class _Versioned(Struct):
    version: int | None = None


def decode_versioned(data: bytes, kind: type[T], version: int) -> T:
    """Skips unknown fields. Raises ValueError, which names the version if the data has another, whatever its shape."""
    try:
        found = msgspec.json.decode(data, type=_Versioned).version
        if found not in (None, version):
            raise ValueError(f"it has format version {found}, and this release reads {version}")
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
