"""A worker's named pins: making, listing and removing them."""

import math
import time
import uuid

from aiohttp import web
from msgspec.structs import replace

from ..cache.pins import Pin, PinSpec
from ..engine.plan import Sampling
from ..engine.request import Request
from ..net.access import AdminRule
from ..net.http import json_reply, read_object
from ..protocol.errors import RequestError
from ..protocol.hashing import format_hash
from ..protocol.pins import NamedPin, PinReport, parse_pin
from .generation import Decoding, Generation
from .served import ServedModel


class PinRoutes:
    """The handlers of `/cache/pins`. Start-up also calls `add`, for each pin of `--pin-file`."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._engine = model.engine
        self._made: dict[str, NamedPin] = {}

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            web.get("/cache/pins", admin.guard(self._list)),
            web.post("/cache/pins", admin.guard(self._add)),
            web.delete("/cache/pins/{name:.+}", admin.guard(self._remove)),
        ]

    async def add(self, wanted: NamedPin) -> PinReport:
        """Computes the prefix's full blocks and pins them. If it is cancelled or refused, nothing is pinned."""
        self._model.check_name(wanted.model)
        [tokens] = await self._model.prompts(wanted.prefix_body())
        size = self._engine.block_size
        if len(tokens) < size:
            raise RequestError(f"the prefix has {len(tokens)} tokens, and only whole blocks of {size} can be pinned")
        request = Request(
            self._engine.chain(tokens[: len(tokens) // size * size], wanted.cache_salt),
            sampling=Sampling(temperature=0),
            max_tokens=1,
            pin=PinSpec(len(tokens), wanted.name, wanted.ttl_s or math.inf),
            warming=True,
        )
        with Generation(self._model, uuid.uuid4().hex, [request], Decoding()) as generation:
            async for _ in generation.pieces():
                pass
        if not request.pin or not request.pin.blocks:
            raise RequestError(f"the pin {wanted.name!r} was removed while it was being made", status=409)
        self._made = {pin.name: pin for pin in self.named()} | {wanted.name: wanted}
        return self._report(request.pin)

    def named(self) -> list[NamedPin]:
        """The named pins that it holds, each with the time that it has left."""
        with self._engine.loop.scheduler() as scheduler:
            ends_s = {name: pin.expires_s for name, pin in scheduler.pins.held.items() if name in self._made}
        now_s = time.monotonic()
        return [
            replace(self._made[name], ttl_s=None if math.isinf(end_s) else end_s - now_s)
            for name, end_s in ends_s.items()
            if end_s > now_s
        ]

    async def _add(self, http: web.Request) -> web.Response:
        return json_reply(await self.add(parse_pin(await read_object(http))))

    async def _list(self, _: web.Request) -> web.Response:
        size = self._engine.block_size
        with self._engine.loop.scheduler() as scheduler:
            pins = scheduler.pins
            return json_reply(
                {
                    "pins": [self._report(pin) for pin in pins.held.values()],
                    "pinned_tokens": pins.pinned_blocks * size,
                    "budget_tokens": pins.budget_blocks * size,
                }
            )

    async def _remove(self, http: web.Request) -> web.Response:
        with self._engine.loop.scheduler() as scheduler:
            removed = scheduler.pins.remove(http.match_info["name"], time.monotonic())
        return json_reply({"name": http.match_info["name"], "removed": removed})

    def _report(self, pin: Pin) -> PinReport:
        left_s = pin.expires_s - time.monotonic()
        return PinReport(
            name=pin.name,
            named=pin.named,
            tokens=len(pin.hashes) * self._engine.block_size,
            blocks=len(pin.hashes),
            prefix_hash=format_hash(pin.hashes[-1]),
            expires_in_s=None if math.isinf(left_s) else round(max(0.0, left_s), 3),
        )
