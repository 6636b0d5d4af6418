"""The admin port's routes."""

import asyncio
import time
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from worker.protocol.access import AdminRule
from worker.protocol.errors import RequestError
from worker.protocol.hashing import unpack_tokens
from worker.protocol.http import json_reply, metrics_reply, parse_object, read_body, read_object
from worker.protocol.pins import parse_pin
from worker.rendering.chat import CHAT, COMPLETIONS, MESSAGES, RESPONSES

from ..fleet.pins import PinKeeper
from ..gateway.intake import MATCHED_PATHS
from ..gateway.routes import PROBES, probe
from ..gateway.services import Services
from ..gateway.tenants import ANYONE, SALT_PREFIX, Caller
from ..rollout.controller import Controller
from .explanation import explain_placement, explain_record
from .metrics import RouterMetrics
from .reports import stats_report, worker_reports


class Admin:
    def __init__(self, services: Services, pins: PinKeeper, controller: Controller, url: str) -> None:
        self._url = url
        self._services = services
        self._intake = services.intake
        self._pins = pins
        self._registry = CollectorRegistry()
        self._registry.register(RouterMetrics(services, pins, controller))
        ProcessCollector(namespace="warmroute", registry=self._registry)

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            *(web.get(path, self._probe) for path in PROBES),
            web.get("/metrics", admin.local_only(self._metrics)),
            web.get("/workers", admin.guard(self._workers)),
            web.post("/explain", admin.guard(self._explain)),
            web.get("/stats", admin.guard(self._stats)),
            web.get("/requests/{id:.+}", admin.guard(self._request)),
            web.get("/pins", admin.guard(self._list_pins)),
            web.post("/pins", admin.guard(self._add_pin)),
            web.delete("/pins/{name:.+}", admin.guard(self._remove_pin)),
        ]

    async def _probe(self, request: web.Request) -> web.Response:
        return json_reply(probe(self._services, request.path))

    async def _metrics(self, _: web.Request) -> web.Response:
        return metrics_reply(self._registry)

    async def _workers(self, _: web.Request) -> web.Response:
        return json_reply({"workers": worker_reports(self._services)})

    async def _explain(self, request: web.Request) -> web.Response:
        services, body, only = self._services, await read_body(request), request.query.get("worker")
        fields = await asyncio.to_thread(parse_object, body)
        path = request.query.get("path") or _likely_path(fields)
        if path not in MATCHED_PATHS:
            raise RequestError(f"path must be one of {', '.join(MATCHED_PATHS)}", param="path")
        headers = request.headers.copy()
        headers.popall("Content-Encoding", None)  # this port has decoded it
        tenant = request.query.get("tenant") or services.tenants.sole_name
        caller = Caller(tenant, may_pin=True, isolated=services.tenants.isolated) if tenant else ANYONE
        if "tenant" not in request.query and str(fields.get("cache_salt")).startswith(SALT_PREFIX):
            caller = ANYONE  # the body has a tenant's salt already
        parsed = await self._intake.inspect(path, headers, body, caller)
        workers = [worker for worker in services.fleet.candidates(parsed.model) if only in (None, worker.id)]
        if not workers:
            raise RequestError(f"no ready worker for this model has the id {only!r}", status=404, param="worker")
        route = services.fleet.route(parsed.model)
        workers = services.placer.breakers.admitted(workers, time.monotonic())
        decision = services.placer.decide(
            parsed.job, workers, time.monotonic(), steering=route.steering if route else None, price_all=True
        )
        report = explain_placement(services.journal.describe(decision, every_worker=True))
        if only:
            job = decision.chosen.match.job
            report["token_ids"] = list(unpack_tokens(job.prompts[0])[: job.true_tokens]) if job.rendered else None
        return json_reply(report)

    async def _stats(self, _: web.Request) -> web.Response:
        return json_reply(stats_report(self._services) | {"url": self._url})

    async def _request(self, request: web.Request) -> web.Response:
        request_id, recent = request.match_info["id"], self._services.journal.recent
        record = recent.get(request_id) or recent.get(request_id.removeprefix("chatcmpl-").removeprefix("cmpl-"))
        if record is None:
            raise RequestError(f"no recent request on this router has the id {request_id!r}", status=404)
        return json_reply(explain_record(record))

    async def _list_pins(self, _: web.Request) -> web.Response:
        return json_reply({"pins": self._pins.statuses()})

    async def _add_pin(self, request: web.Request) -> web.Response:
        return json_reply(await self._pins.add(parse_pin(await read_object(request))))

    async def _remove_pin(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return json_reply({"name": name, "removed": await self._pins.remove(name)})


def _likely_path(fields: dict[str, Any]) -> str:
    if "messages" in fields:
        return MESSAGES if "system" in fields else CHAT
    return RESPONSES if "input" in fields else COMPLETIONS
