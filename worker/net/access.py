"""Who may call a route: the admin rule, and where a request carries its API key."""

import hashlib
import hmac
from collections.abc import Mapping

from aiohttp import web

from ..protocol.errors import RequestError
from .http import Handler, is_loopback
from .secret_files import Secret


def api_key_in(headers: Mapping[str, str]) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")


def secret_digest(secret: str) -> bytes:
    """Secrets are compared as digests, so that timing shows neither a secret nor its length."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()


class AdminRule:
    """Guards the admin routes: they need the token if there is one, and are otherwise open only on loopback.

    Loopback means the address that the port is bound to, not the peer's: behind a service mesh, every peer looks local.
    """

    def __init__(self, bound_host: str, token: str | None) -> None:
        self._loopback = is_loopback(bound_host)
        self._needs_token = False
        self.set_token(token)

    def set_token(self, token: str | None) -> None:
        """Replaces the token. Once a port has had a token, None closes it to everyone."""
        self._expected = secret_digest(f"Bearer {token}") if token else b""
        if token:
            self._needs_token = True

    def guard(self, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            self._check_site(request)
            self._check(request)
            return await handler(request)

        return guarded

    def local_only(self, handler: Handler) -> Handler:
        """For a route that needs no token, and that no web page may read."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            self._check_site(request)
            return await handler(request)

        return guarded

    def _check_site(self, request: web.Request) -> None:
        """Refuses a web page in the operator's browser, which can reach loopback cross-origin or by DNS rebinding."""
        host = request.headers.get("Host", "")
        origin = request.headers.get("Origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
        if self._loopback and not (is_loopback(name) or name.endswith(".localhost")):
            raise RequestError("a loopback admin port answers only to a loopback name in `Host`", status=403)
        if self._loopback and origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise RequestError("a loopback admin port takes no requests from another `Origin`", status=403)

    def _check(self, request: web.Request) -> None:
        if self._needs_token:
            given = secret_digest(request.headers.get("Authorization", ""))
            if not hmac.compare_digest(given, self._expected):
                raise RequestError("this route needs `Authorization: Bearer` with the admin token", status=401)
        elif not self._loopback:
            raise RequestError("beyond loopback this route is closed until --admin-token is set", status=403)


class RotatingAdminRule(AdminRule):
    """An `AdminRule` whose token is a `Secret`, so that each request is checked against the file's present value."""

    def __init__(self, bound_host: str, token: Secret) -> None:
        super().__init__(bound_host, token.value)
        self._token = token

    def _check(self, request: web.Request) -> None:
        self.set_token(self._token.value)
        super()._check(request)
