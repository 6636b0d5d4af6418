"""Finds the session that a request belongs to."""

import re
import secrets
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

from worker.protocol.errors import SetupError

COOKIE = "warmroute_session"
_STORED = "/v1/"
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


def session_key(name: str, model: str | None) -> int:
    """Only this hash is kept or shared. It covers the model, since one session may use several."""
    if model and model.startswith(_STORED):  # or naming a session could claim another tenant's stored response
        model = f"model:{model}"
    return _digest(name, model)


def stored_key(stored_id: str, collection: str) -> int:
    """A stored response or a job is a session of its own, on the worker that made it."""
    return _digest(stored_id, f"{_STORED}{collection}")


def _digest(name: str, kind: str | None) -> int:
    return int.from_bytes(blake2b(repr((name, kind)).encode(errors="replace"), digest_size=8).digest())


class SessionNames:
    def __init__(self, sources: Sequence[str] = DEFAULT_SOURCES, sets_cookie: bool = False) -> None:
        self._sources = [(kind.lower(), name) for kind, _, name in (source.partition(":") for source in sources)]
        for source, (kind, name) in zip(sources, self._sources, strict=True):
            if kind not in ("header", "body", "cookie") or not name:
                raise SetupError(f"{source!r} names no session source; write header:NAME, body:NAME or cookie:NAME")
        self._cookie = next((name for kind, name in self._sources if kind == "cookie"), "") if sets_cookie else None
        if self._cookie is not None and not re.fullmatch(r"[\w.-]+", self._cookie, re.ASCII):
            raise SetupError("to set a cookie, the session sources need a cookie:NAME of letters, digits, _ . and -")

    def new_cookie(self) -> tuple[str, str] | None:
        """A new session's name and the `Set-Cookie` value that gives it out, if the router sets cookies."""
        if self._cookie is None:
            return None
        name = secrets.token_urlsafe(16)
        return name, f"{self._cookie}={name}; Path=/; HttpOnly; SameSite=Lax"

    def find(self, headers: Mapping[str, str], fields: Mapping[str, Any]) -> str | None:
        for kind, name in self._sources:
            value = _cookie(headers, name) if kind == "cookie" else (headers if kind == "header" else fields).get(name)
            if type(value) in (str, int) and value != "":
                return str(value)
        return None


def _cookie(headers: Mapping[str, str], name: str) -> str | None:
    for pair in headers["Cookie"].split(";") if "Cookie" in headers else ():
        key, _, value = pair.strip().partition("=")
        if key == name:
            return value.strip('"')
    return None
