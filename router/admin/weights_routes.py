"""The admin routes that hold a model for new weights, and that empty its caches."""

from aiohttp import web

from worker.net.access import AdminRule
from worker.net.http import json_reply

from ..rollout.weight_updates import WeightUpdates
from .bodies import NewHold, OneModel, Release, Update, read_as


class WeightsRoutes:
    def __init__(self, updates: WeightUpdates) -> None:
        self._updates = updates

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            web.get("/weights", admin.guard(self._report)),
            web.post("/weights/hold", admin.guard(self._hold)),
            web.post("/weights/release", admin.guard(self._release)),
            web.post("/weights/update", admin.guard(self._update)),
            web.post("/cache/reset", admin.guard(self._reset)),
        ]

    async def _report(self, _: web.Request) -> web.Response:
        return json_reply({"weights": self._updates.report()})

    async def _hold(self, request: web.Request) -> web.Response:
        body = await read_as(request, NewHold)
        return json_reply(await self._updates.hold(body.model, body.mode == "abort", body.timeout_s))

    async def _release(self, request: web.Request) -> web.Response:
        body = await read_as(request, Release)
        return json_reply(await self._updates.release(body.model, body.version, body.reset))

    async def _update(self, request: web.Request) -> web.Response:
        body = await read_as(request, Update)
        aborts, call = body.mode == "abort", body.call
        report = await self._updates.update(
            body.model, body.version, aborts, call.path.strip(), call.body, body.timeout_s
        )
        return json_reply(report)

    async def _reset(self, request: web.Request) -> web.Response:
        return json_reply(await self._updates.reset_caches((await read_as(request, OneModel)).model))
