"""Lets the pages of listed origins call the inference port from a browser."""

from collections.abc import Sequence

from worker.net.http import CACHED_TOKENS, REQUEST_ID
from worker.protocol.errors import RequestError

from ..config.web_addresses import ANY_ORIGIN
from .http.headers import Headers
from .reply_headers import PREDICTED_TOKENS, REASON, WORKER

MAX_AGE_S = 600
_REQUESTED_METHOD = "Access-Control-Request-Method"
_LIMITS = [f"x-ratelimit-{what}-{unit}" for what in ("limit", "remaining", "reset") for unit in ("requests", "tokens")]
_EXPOSED = ", ".join(
    (
        REQUEST_ID,
        "request-id",
        "retry-after",
        "x-should-retry",
        WORKER,
        REASON,
        PREDICTED_TOKENS,
        CACHED_TOKENS,
        *_LIMITS,
    )
)


def is_preflight(method: str, headers: Headers) -> bool:
    return method == "OPTIONS" and "Origin" in headers and _REQUESTED_METHOD in headers


def preflight_answer(asked: Headers) -> Headers:
    """It allows whatever was asked for. The request itself is then checked like any other, and can read why not."""
    headers = Headers({"Access-Control-Allow-Methods": asked[_REQUESTED_METHOD]})
    headers["Access-Control-Max-Age"] = str(MAX_AGE_S)
    if names := asked.getall("Access-Control-Request-Headers", None):
        headers["Access-Control-Allow-Headers"] = ", ".join(names)
    return headers


class CorsPolicy:
    """The router's word on which pages may read its replies. It replaces the engines', which allow all by default."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = frozenset(origins)

    def require(self, origin: str) -> None:
        """Raises RequestError for an origin that is not listed."""
        if origin not in self._origins and ANY_ORIGIN not in self._origins:
            message = f"the origin {origin[:200]!r} is not among this router's --cors-origins"
            raise RequestError(message, status=403, code="origin_forbidden")

    def label(self, origin: str | None, reply: Headers) -> None:
        """Edits the headers of a reply to a request from `origin`. Only an origin listed by name may use cookies."""
        reply.popall("Access-Control-Allow-Origin", None)
        reply.popall("Access-Control-Allow-Credentials", None)
        reply.add("Vary", "Origin")
        if origin and origin != ANY_ORIGIN and origin in self._origins:
            reply["Access-Control-Allow-Origin"] = origin
            reply["Access-Control-Allow-Credentials"] = "true"
        elif ANY_ORIGIN in self._origins:
            reply["Access-Control-Allow-Origin"] = ANY_ORIGIN
        else:
            return
        reply.add("Access-Control-Expose-Headers", _EXPOSED)
