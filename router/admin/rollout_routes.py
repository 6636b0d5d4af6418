"""The admin routes that change the fleet."""

from functools import partial
from typing import Any

from aiohttp import web

from worker.net.access import AdminRule
from worker.net.fields import optional, required
from worker.net.http import json_reply, query_number, read_object
from worker.protocol.errors import RequestError

from ..config.own_settings import ACCESS, OWN_SECTIONS
from ..config.reader import parse_models
from ..config.schema import ModelSpec
from ..fleet.fleet import Fleet
from ..reloading import LiveSettings
from ..replication.state_file import StateFile
from ..rollout.controller import Controller
from ..rollout.operations import Operations
from .bodies import NewRevision, NewWorker, OneRollout, Promotion, Rollback, checked, read_as


class RolloutRoutes:
    """The routes that read the fleet's spec and history, and change its revisions, workers and drains."""

    def __init__(self, controller: Controller, fleet: Fleet, live: LiveSettings, state_file: StateFile) -> None:
        self._controller = controller
        self._operations = Operations(controller, fleet)
        self._fleet = fleet
        self._live = live
        self._state_file = state_file

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            web.get("/fleet", admin.guard(self._spec)),
            web.get("/fleet/history", admin.guard(self._history)),
            web.post("/workers", admin.guard(self._add_worker)),
            web.delete("/workers/{id:.+}", admin.guard(self._remove_worker)),
            web.get("/rollout", admin.guard(self._report)),
            web.post("/rollout", admin.guard(self._apply)),
            web.post("/rollout/plan", admin.guard(self._plan)),
            web.post("/rollout/rollback", admin.guard(partial(self._roll_back, False))),
            web.post("/rollout/rollback/plan", admin.guard(partial(self._roll_back, True))),
            web.post("/rollout/promote", admin.guard(self._promote)),
            web.post("/rollout/pause", admin.guard(partial(self._set_paused, True))),
            web.post("/rollout/resume", admin.guard(partial(self._set_paused, False))),
            web.post("/drain", admin.guard(partial(self._drain, True))),
            web.post("/undrain", admin.guard(partial(self._drain, False))),
        ]

    async def _report(self, _: web.Request) -> web.Response:
        return json_reply(self.report())

    async def _spec(self, request: web.Request) -> web.Response:
        number = query_number(request, "revision", 0, 1, 999_999_999) if "revision" in request.query else None
        await self._controller.catch_up()
        return json_reply(self._operations.spec(number))

    async def _history(self, _: web.Request) -> web.Response:
        await self._controller.catch_up()
        return json_reply({"history": self._operations.history(), "revision": self._controller.latest().number})

    async def _add_worker(self, request: web.Request) -> web.Response:
        body = await read_as(request, NewWorker)
        return json_reply(await self._operations.add_worker(body.url, body.model, body.pool))

    async def _remove_worker(self, request: web.Request) -> web.Response:
        return json_reply(await self._operations.remove_worker(request.match_info["id"]))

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
        models, if_revision = await self._revision_in(request)
        return json_reply(await self._operations.apply(models, if_revision) | self._access_field())

    async def _plan(self, request: web.Request) -> web.Response:
        models, _ = await self._revision_in(request)
        await self._controller.catch_up()
        return json_reply(self._operations.plan(models) | self._access_field())

    async def _revision_in(self, request: web.Request) -> tuple[tuple[ModelSpec, ...], int | None]:
        """A revision holds only models. A request that would change more, such as revoking a key, is refused."""
        fields = await read_object(request)
        models = parse_models(fields.get("models"))
        sections = [name for name in OWN_SECTIONS if name in fields]
        if sections:
            message = f"a revision holds only `models`: put {', '.join(sections)} in each router's own fleet file"
            raise RequestError(message, param=sections[0])
        body = checked(
            {name: value for name, value in fields.items() if not name.startswith("x-")} | {"models": []}, NewRevision
        )
        names = await self._live.differing(body.setting_digests) if self._live.settings.models else []
        if names:
            message = (
                f"the file also changes {', '.join(names)[:500]}, which a revision cannot carry. Nothing is "
                "applied: change that in each router's own fleet file, or apply one with only `version` and `models`"
            )
            raise RequestError(message, status=409, code="settings_differ")
        return models, body.if_revision

    def _access_field(self) -> dict[str, bool]:
        return {"has_access": ACCESS in self._live.settings.digests}

    async def _roll_back(self, dry_run: bool, request: web.Request) -> web.Response:
        body = await read_as(request, Rollback)
        return json_reply(await self._operations.roll_back(body.to, body.model, dry_run))

    async def _promote(self, request: web.Request) -> web.Response:
        body = await read_as(request, Promotion)
        return json_reply(await self._operations.promote(body.model, body.full))

    async def _set_paused(self, paused: bool, request: web.Request) -> web.Response:
        body = await read_as(request, OneRollout)
        return json_reply(await self._operations.set_paused(body.model, paused))

    async def _drain(self, drained: bool, request: web.Request) -> web.Response:
        body = await read_object(request)
        worker, is_local = required(body, "worker", str), optional(body, "local", bool) is True
        return json_reply({"workers": await self._operations.drain(worker, drained, is_local), "drained": drained})
