"""The key that guards a worker's inference routes."""

import hmac

from aiohttp import web

from ..net.access import api_key_in, secret_digest
from ..net.http import Handler
from ..net.secret_files import Secret
from ..protocol.errors import RequestError


class KeyRule:
    """Guards a route with `--api-key`. While the key's file is empty or missing, every request gets 401."""

    def __init__(self, key: Secret) -> None:
        self._key = key

    def guard(self, handler: Handler) -> Handler:
        if not self._key.is_required:
            return handler

        async def guarded(request: web.Request) -> web.StreamResponse:
            if not self._is_key(api_key_in(request.headers)):
                message = "this worker needs its API key, as `Authorization: Bearer KEY` or `x-api-key`"
                raise RequestError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            return await handler(request)

        return guarded

    def _is_key(self, given: str) -> bool:
        key = self._key.value
        return key is not None and hmac.compare_digest(secret_digest(given), secret_digest(key))
