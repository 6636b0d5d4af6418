"""Finds the session that a request belongs to."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

from worker.protocol.errors import SetupError

COOKIE = "warmroute_session"
DEFAULT_SOURCES = (
    "header:x-session-id",
    "header:x-claude-code-session-id",
    "header:session-id",
    "header:x-session-affinity",
    "header:x-smg-routing-key",
    "body:session_id",
    "body:prompt_cache_key",
    f"cookie:{COOKIE}",
)


def session_key(name: str) -> int:
    """Only this hash is kept or shared, so a name of any length or content costs the same."""
    return int.from_bytes(blake2b(name.encode(errors="replace"), digest_size=8).digest())


class SessionNames:
    def __init__(self, sources: Sequence[str] = DEFAULT_SOURCES) -> None:
        self._sources = [(kind.lower(), name) for kind, _, name in (source.partition(":") for source in sources)]
        for source, (kind, name) in zip(sources, self._sources, strict=True):
            if kind not in ("header", "body", "cookie") or not name:
                raise SetupError(f"{source!r} names no session source; write header:NAME, body:NAME or cookie:NAME")

    def find(self, headers: Mapping[str, str], fields: Mapping[str, Any]) -> int | None:
        for kind, name in self._sources:
            value = _cookie(headers, name) if kind == "cookie" else (headers if kind == "header" else fields).get(name)
            if type(value) in (str, int) and value != "":
                return session_key(str(value))
        return None


def _cookie(headers: Mapping[str, str], name: str) -> str | None:
    for pair in headers.get("Cookie", "").split(";"):
        key, _, value = pair.strip().partition("=")
        if key == name:
            return value.strip('"')
    return None
