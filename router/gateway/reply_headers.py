"""The headers of a worker's reply, as its client may see them."""

import functools
import hmac
import string
from urllib.parse import quote

from yarl import URL

from worker.protocol.http import CACHED_TOKENS

from ..placement.placer import Decision
from .headers import Headers

WORKER, REASON, PREDICTED_TOKENS = "x-warmroute-worker", "x-warmroute-reason", "x-warmroute-predicted-tokens"
_HEADER_SAFE = string.punctuation + " "


def describe_placement(headers: Headers, decision: Decision, alias_key: str | None) -> None:
    """With `alias_key`, the worker is named by its alias."""
    worker_id = decision.chosen.worker.id
    headers[WORKER] = worker_alias(worker_id, alias_key) if alias_key else _as_header(worker_id)
    headers[REASON] = decision.reason
    headers[PREDICTED_TOKENS] = str(decision.chosen.match.tokens)


def hide_placement(headers: Headers) -> None:
    """A client that an engine refuses may be a stranger, and could test guesses at a prompt by the predicted hit."""
    for name in (WORKER, REASON, PREDICTED_TOKENS, CACHED_TOKENS):
        headers.popall(name, None)


def redirect_to_router(headers: Headers, worker_url: str) -> None:
    """An engine's redirect to itself would lead its client around the router's keys and limits."""
    for name in ("Location", "Content-Location"):
        if name in headers:
            headers[name] = _relative(headers[name], URL(worker_url))


@functools.lru_cache(maxsize=16_384)
def worker_alias(worker_id: str, key: str) -> str:
    """Keyed, since a worker's id is often its address, and there are few enough of those to try them all."""
    return "w-" + hmac.digest(key.encode(), worker_id.encode(errors="surrogatepass"), "sha256")[:6].hex()


def _relative(location: str, worker: URL) -> str:
    try:
        target = URL(location, encoded=True)
        if target.is_absolute() and target.host != worker.host:
            return location
    except ValueError:
        return "/"
    if not target.is_absolute() and not location.startswith("/"):
        return location
    return "/" + target.raw_path_qs.removeprefix(worker.raw_path.rstrip("/")).lstrip("/")


@functools.lru_cache(maxsize=16_384)
def _as_header(text: str) -> str:
    return quote(text, safe=_HEADER_SAFE)
