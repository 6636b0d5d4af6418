"""The admin routes that change the fleet."""

from typing import Any

from aiohttp import web

from worker.protocol.access import AdminRule
from worker.protocol.fields import required
from worker.protocol.http import json_reply, read_object

from ..config.reader import parse_models
from ..fleet.fleet import Fleet
from ..rollout.controller import Controller
from ..settings import Surroundings


class RolloutRoutes:
    def __init__(self, controller: Controller, fleet: Fleet, surroundings: Surroundings) -> None:
        self._controller = controller
        self._fleet = fleet
        self._surroundings = surroundings

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            web.get("/rollout", admin.guard(self._report)),
            web.post("/rollout", admin.guard(self._apply)),
            web.post("/rollout/plan", admin.guard(self._plan)),
            web.post("/rollout/rollback", admin.guard(self._roll_back)),
            web.post("/{action:drain|undrain}", admin.guard(self._drain)),
        ]

    async def _report(self, _: web.Request) -> web.Response:
        return json_reply(self.report())

    def report(self) -> dict[str, Any]:
        file = self._surroundings.file
        pools = [
            {
                "model": route.name or None,
                "name": pool.spec.name,
                "share": share,
                "workers": len(pool.members),
                "ready_workers": sum(member.usable for member in pool.members),
                "problem": pool.flaw or pool.problem,
            }
            for route in self._fleet.routes.values()
            for pool, share in route.shares.items()
        ]
        own = {"file_error": file.error if file else None, "restart_needed": self._surroundings.restart_needed}
        return self._controller.report() | own | {"pools": pools}

    async def _apply(self, request: web.Request) -> web.Response:
        return json_reply(await self._controller.apply(parse_models((await read_object(request)).get("models"))))

    async def _plan(self, request: web.Request) -> web.Response:
        return json_reply(self._controller.plan(parse_models((await read_object(request)).get("models"))))

    async def _roll_back(self, _: web.Request) -> web.Response:
        return json_reply(await self._controller.roll_back())

    async def _drain(self, request: web.Request) -> web.Response:
        worker, drained = required(await read_object(request), "worker", str), request.match_info["action"] == "drain"
        return json_reply({"workers": await self._controller.drain(worker, drained), "drained": drained})
