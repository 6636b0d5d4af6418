"""`GET /cache/events`: the feed over HTTP, one JSON message a line."""

import contextlib
from collections.abc import Callable

from aiohttp import web

from ..protocol.errors import RequestError
from ..protocol.feed import encode_message
from .feed import Feed


async def serve_events(
    feed: Feed, http: web.Request, is_revoked: Callable[[], bool] = lambda: False
) -> web.StreamResponse:
    """With `?epoch=E&after=N` the snapshot is left out, if the changes after N are still kept.

    `is_revoked` is asked before each message, and so at least once a second.
    """
    try:
        after = int(http.query.get("after", -1))
    except ValueError:
        raise RequestError("after must be a change number", param="after") from None
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        async for messages in feed.messages(http.query.get("epoch"), after):
            if is_revoked():
                break
            await response.write(b"".join(encode_message(message) + b"\n" for message in messages))
    return response
