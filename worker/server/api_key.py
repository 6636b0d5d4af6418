"""The key that guards a worker's inference routes."""

import hashlib
import hmac

from aiohttp import web

from ..net.access import api_key_in
from ..net.http import Handler
from ..protocol.errors import RequestError


class KeyRule:
    """Compares digests, in constant time, so that timing shows neither the key nor its length."""

    def __init__(self, key: str | None) -> None:
        self._expected = _digest(key) if key else None

    def guard(self, handler: Handler) -> Handler:
        if (expected := self._expected) is None:
            return handler

        async def guarded(request: web.Request) -> web.StreamResponse:
            if not hmac.compare_digest(_digest(api_key_in(request.headers)), expected):
                message = "this worker needs its API key, as `Authorization: Bearer KEY` or `x-api-key`"
                raise RequestError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            return await handler(request)

        return guarded


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
