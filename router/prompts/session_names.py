"""Finds the session that a request belongs to."""

import secrets
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

from ..config.session_sources import DEFAULT_SOURCES, cookie_to_set, parse_sources
from ..scheduling.request import StoredId
from ..scheduling.tenants import Caller

_STORED = "/v1/"


def session_key(name: str, model: str | None) -> int:
    """Only this hash is kept or shared. It covers the model, since one session may use several."""
    if model and model.startswith(_STORED):  # or naming a session could claim another tenant's stored response
        model = f"model:{model}"
    return _digest(name, model)


def stored_key(stored: StoredId, caller: Caller) -> int:
    """A stored response or a job is a session of its own, on the worker that made it."""
    return _digest(caller.own(stored.id), f"{_STORED}{stored.collection}")


class SessionNames:
    """Looks in each source in turn: a header, a field of the body or a cookie."""

    def __init__(self, sources: Sequence[str] = DEFAULT_SOURCES, sets_cookie: bool = False) -> None:
        self._sources = parse_sources(sources)
        self._cookie = cookie_to_set(sources) if sets_cookie else None

    def find(self, headers: Mapping[str, str], fields: Mapping[str, Any]) -> str | None:
        for kind, name in self._sources:
            if kind == "header":
                value: object = headers.get(name)
            else:
                value = _cookie(headers, name) if kind == "cookie" else _field(fields, name)
            if type(value) in (str, int) and value != "":
                return str(value)
        return None

    def find_or_make(self, headers: Mapping[str, str], fields: Mapping[str, Any]) -> tuple[str | None, str | None]:
        """The session's name. For a new one, where the router sets cookies, also the `Set-Cookie` that gives it out."""
        name = self.find(headers, fields)
        if name is not None or self._cookie is None:
            return name, None
        name = secrets.token_urlsafe(16)
        return name, f"{self._cookie}={name}; Path=/; HttpOnly; SameSite=Lax"


def _field(fields: Mapping[str, Any], path: str) -> object:
    """Dots lead into nested objects, unless a top-level member has that very name."""
    if "." not in path or path in fields:
        return fields.get(path)
    value: object = fields
    for name in path.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _cookie(headers: Mapping[str, str], name: str) -> str | None:
    """Cookies may come in several headers, as they do from a proxy that was spoken to in HTTP/2."""
    if "Cookie" not in headers:
        return None
    for pair in ";".join(value for key, value in headers.items() if key.lower() == "cookie").split(";"):
        key, _, value = pair.strip().partition("=")
        if key == name:
            return value.strip('"')
    return None


def _digest(name: str, kind: str | None) -> int:
    return int.from_bytes(blake2b(repr((name, kind)).encode(errors="replace"), digest_size=8).digest())
