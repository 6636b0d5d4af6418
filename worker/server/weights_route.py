"""`POST /update_weights_from_disk`, under the name and with the field that SGLang has for it."""

import asyncio
import logging
import os
from pathlib import Path

from aiohttp import web
from msgspec.structs import replace

from ..engine.engine import Engine
from ..net.fields import required
from ..net.http import json_reply, read_object
from ..protocol.errors import RequestError
from ..publisher.feed import Feed
from .pin_routes import PinRoutes

log = logging.getLogger("warmroute.worker")


class WeightsRoute:
    """Loads weights of the same shape from a folder, and computes the named pins again with them."""

    def __init__(self, engine: Engine, feed: Feed, pins: PinRoutes) -> None:
        self._engine = engine
        self._feed = feed
        self._pins = pins
        self._updating: asyncio.Task[None] | None = None

    async def update(self, http: web.Request) -> web.Response:
        """An update runs to its end, even if its client leaves."""
        folder = Path(required(await read_object(http), "model_path", str))
        if self._updating and not self._updating.done():
            raise RequestError("other weights are being loaded", status=409, code="update_running")
        self._updating = asyncio.create_task(self._update(folder))
        await asyncio.shield(self._updating)
        return json_reply({"success": True, "kv_identity": self._feed.worker.kv_identity})

    async def _update(self, folder: Path) -> None:
        pins = self._pins.named()
        await asyncio.to_thread(self._load, folder)
        feed = self._feed
        feed.describe(replace(feed.worker, kv_identity=self._engine.runner.kv_identity), feed.log.coverage, None)
        log.info("the weights are now those of %s", folder)
        for pin in pins:
            try:
                await self._pins.add(pin)
            except RequestError as error:
                log.warning("the pin %r could not be made again: %s", pin.name, error)

    def _load(self, folder: Path) -> None:
        if not os.path.isdir(folder):
            raise RequestError(f"{str(folder)[:500]!r} is not a folder on this worker's host", param="model_path")
        self._engine.load_weights(folder)
