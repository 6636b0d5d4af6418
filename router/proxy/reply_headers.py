"""The headers of a worker's reply, as its client may see them."""

import contextlib
import functools
import string
import time
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from urllib.parse import quote

from yarl import URL

from worker.net.http import CACHED_TOKENS, REQUEST_ID
from worker.protocol.copies import COPIED_TOKENS
from worker.rendering.chat import MESSAGES

from ..dispatch.contract import Arrival, Leg
from ..prompts.preprocessor import Prepared
from ..telemetry.request_log import MANY_PROMPTS
from .http.headers import Headers

WORKER, REASON, PREDICTED_TOKENS = "x-warmroute-worker", "x-warmroute-reason", "x-warmroute-predicted-tokens"
PREFILL_WORKER = "x-warmroute-prefill-worker"
WEIGHTS_VERSION, HELD_S, WARNING = "x-warmroute-weights-version", "x-warmroute-held-s", "x-warmroute-warning"
_ONE_WORKER = "all the prompts of a request run on one worker: send them apart, or with `warmroute batch`"
NO_RETRY = {"x-should-retry": "false"}  # the makers' SDKs obey it
_HEADER_SAFE = string.punctuation + " "


def edit_reply_headers(
    headers: Headers, status: int, legs: Sequence[Leg], arrival: Arrival, prepared: Prepared, adds_own: bool
) -> None:
    """The reply is that of the last of `legs`."""
    leg = legs[-1]
    redirect_to_router(headers, leg.url)
    if status >= 300:
        hide_placement(headers)
    elif adds_own:
        describe_placement(headers, leg)
        if len(prepared.request.prompts) >= MANY_PROMPTS:
            headers.add(WARNING, _ONE_WORKER)
        if len(legs) > 1:
            headers[PREFILL_WORKER] = _as_header(legs[0].shown_id)
    if adds_own:
        headers[REQUEST_ID] = arrival.id
        if arrival.path.startswith(MESSAGES):  # where Anthropic's SDK looks for it
            headers.setdefault("request-id", arrival.id)
    if leg.limit_headers:
        headers.update(leg.limit_headers)
    if status >= 500 and prepared.request.traits.stored.starts_job:
        headers.update(NO_RETRY)
    if prepared.set_cookie:
        headers.add("Set-Cookie", prepared.set_cookie)


def describe_placement(headers: Headers, leg: Leg) -> None:
    headers[WORKER] = _as_header(leg.shown_id)
    headers[REASON] = _as_header(leg.reason)
    headers[PREDICTED_TOKENS] = str(leg.predicted_tokens)
    if leg.weights_version:
        headers[WEIGHTS_VERSION] = leg.weights_version
    if leg.held_s >= 0.01:
        headers[HELD_S] = f"{leg.held_s:.2f}"


def hide_placement(headers: Headers) -> None:
    """A client that an engine refuses may be a stranger, and could test guesses at a prompt by the predicted hit."""
    for name in (WORKER, REASON, PREDICTED_TOKENS, CACHED_TOKENS, COPIED_TOKENS):
        headers.popall(name, None)


def redirect_to_router(headers: Headers, worker_url: str) -> None:
    """An engine's redirect to itself would lead its client around the router's keys and limits."""
    for name in ("Location", "Content-Location"):
        if name in headers:
            headers[name] = _relative(headers[name], URL(worker_url))


def retry_after_s(headers: Headers) -> float | None:
    """How long a worker asks to be left alone: `Retry-After` is seconds or a date."""
    value = headers.get("Retry-After")
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        return float(value)
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return None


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
