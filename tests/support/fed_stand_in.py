"""A stand-in that publishes a feed, so that routers know its size and load."""

import asyncio

from aiohttp import web

from tests.support.stand_in import StandIn, open_stream, sse
from worker.protocol.feed import Announcement, Load
from worker.publisher.events_route import serve_events
from worker.publisher.feed import Feed


class FedStandIn(StandIn):
    def __init__(self, capacity_tokens=1 << 20, fingerprint=None, name=None, **announced):
        super().__init__()
        self.announcement = Announcement(
            name or self.id, self.url, ("m",), 16, capacity_tokens, 0, fingerprint, **announced
        )
        self.feed = Feed(self.announcement, Load)
        self.app.add_routes([web.get("/health", self._health), web.get("/cache/events", self._events)])

    def restart(self):
        self.feed.close()
        self.feed = Feed(self.announcement, Load)

    async def _health(self, _):
        log = self.feed.log
        return web.json_response({"feed": {"id": log.worker.id, "epoch": log.epoch, "seq": log.seq}})

    async def _events(self, request):
        return await serve_events(self.feed, request)


def hold_streams(*workers):
    """Makes every reply a stream that stops after its first event, until the returned event is set."""
    gate = asyncio.Event()

    async def answer(request):
        response = await open_stream(request)
        await response.write(sse({"choices": []}))
        await gate.wait()
        await response.write(sse(b"[DONE]"))
        return response

    for worker in workers:
        worker.answer = answer
    return gate
