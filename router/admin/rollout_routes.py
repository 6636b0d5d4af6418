"""The admin routes that change the fleet."""

from typing import Any

from aiohttp import web

from worker.net.access import AdminRule
from worker.net.fields import required
from worker.net.http import json_reply, read_object
from worker.protocol.errors import RequestError

from ..config.own_settings import ACCESS, OWN_SECTIONS
from ..config.reader import parse_models
from ..config.schema import ModelSpec
from ..fleet.fleet import Fleet
from ..reloading import LiveSettings
from ..replication.state_file import StateFile
from ..rollout.controller import Controller


class RolloutRoutes:
    """The routes behind `warmroute plan`, `apply`, `rollback`, `drain` and `undrain`, and `GET /rollout`."""

    def __init__(self, controller: Controller, fleet: Fleet, live: LiveSettings, state_file: StateFile) -> None:
        self._controller = controller
        self._fleet = fleet
        self._live = live
        self._state_file = state_file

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
        pools = [
            {
                "model": route.name or None,
                "name": pool.spec.name,
                "share": share,
                "workers": len(pool.members),
                "ready_workers": sum(member.usable for member in pool.members),
                "problem": pool.fatal_error or pool.problem or pool.tokenizer_problem,
            }
            for route in self._fleet.routes.values()
            for pool, share in route.shares.items()
        ]
        own = {
            "file_error": self._live.error,
            "restart_needed": self._live.restart_needed,
            "state_problem": self._state_file.problem,
        }
        return self._controller.report() | own | {"pools": pools}

    async def _apply(self, request: web.Request) -> web.Response:
        models = await self._models_in(request)
        return json_reply(await self._controller.apply(models) | self._access_field())

    async def _plan(self, request: web.Request) -> web.Response:
        models = await self._models_in(request)
        return json_reply(self._controller.plan(models) | self._access_field())

    async def _models_in(self, request: web.Request) -> tuple[ModelSpec, ...]:
        """A revision holds only models. A request that would change more, such as revoking a key, is refused."""
        body = await read_object(request)
        models = parse_models(body.get("models"))
        digests = body.get("setting_digests", {})
        if not isinstance(digests, dict):
            raise RequestError("`setting_digests` must be an object", param="setting_digests")
        sections = [name for name in OWN_SECTIONS if name in body]
        if sections:
            message = f"a revision holds only `models`: put {', '.join(sections)} in each router's own fleet file"
            raise RequestError(message, param=sections[0])
        if not self._live.settings.models:
            return models
        names = await self._live.differing(digests)
        if names:
            message = (
                f"the file also changes {', '.join(names)[:500]}, which a revision cannot carry. Nothing is "
                "applied: change that in each router's own fleet file, or apply one with only `version` and `models`"
            )
            raise RequestError(message, status=409, code="settings_differ")
        return models

    def _access_field(self) -> dict[str, bool]:
        return {"has_access": ACCESS in self._live.settings.digests}

    async def _roll_back(self, _: web.Request) -> web.Response:
        return json_reply(await self._controller.roll_back())

    async def _drain(self, request: web.Request) -> web.Response:
        worker = required(await read_object(request), "worker", str)
        drained = request.match_info["action"] == "drain"
        return json_reply({"workers": await self._controller.drain(worker, drained), "drained": drained})
