"""The admin port's routes."""

import asyncio
import difflib
import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.registry import Collector

from worker.net.access import AdminRule
from worker.net.http import json_reply, metrics_reply, parse_object, read_body, read_object
from worker.net.json_size import check_json_size
from worker.protocol.errors import RequestError
from worker.protocol.hashing import unpack_tokens
from worker.protocol.pins import REQUEST_PIN_PREFIX, parse_pin
from worker.rendering.chat import MATCHED_PATHS

from ..dispatch.dispatcher import Dispatcher
from ..fleet.readiness import Readiness
from ..prompts.preprocessor import Preprocessor
from ..prompts.traits import likely_path
from ..proxy.own_routes import PROBES
from ..scheduling.tenants import ANYONE, SALT_PREFIX, Caller
from ..warmup.pins import PinKeeper
from ..warmup.request_pins import RequestPins
from .explanation import explain_placement, explain_record
from .openapi import openapi_document
from .reports import Reports

_PROMPT_FIELDS = ("messages", "prompt", "input")


class Admin:
    """The routes that report on the fleet, explain placements and manage pins."""

    def __init__(
        self,
        reports: Reports,
        metrics: Sequence[Collector],
        dispatcher: Dispatcher,
        preprocessor: Preprocessor,
        readiness: Readiness,
        pins: PinKeeper,
        request_pins: RequestPins,
    ) -> None:
        self._reports = reports
        self._dispatcher = dispatcher
        self._preprocessor = preprocessor
        self._readiness = readiness
        self._pins = pins
        self._request_pins = request_pins
        self._registry = CollectorRegistry()
        for collector in metrics:
            self._registry.register(collector)
        ProcessCollector(namespace="warmroute", registry=self._registry)

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            *(web.get(path, self._probe) for path in PROBES),
            web.get("/metrics", admin.local_only(self._metrics)),
            web.get("/openapi.json", admin.local_only(self._openapi)),
            web.get("/workers", admin.guard(self._workers)),
            web.post("/explain", admin.guard(self._explain)),
            web.get("/stats", admin.guard(self._stats)),
            web.get("/requests/{id:.+}", admin.guard(self._request)),
            web.get("/pins", admin.guard(self._list_pins)),
            web.post("/pins", admin.guard(self._add_pin)),
            web.delete("/pins/{name:.+}", admin.guard(self._remove_pin)),
        ]

    async def _probe(self, request: web.Request) -> web.Response:
        return json_reply({"status": "ok"} if request.path == "/liveness" else await self._readiness.readiness())

    async def _metrics(self, request: web.Request) -> web.Response:
        return metrics_reply(request, self._registry)

    async def _openapi(self, _: web.Request) -> web.Response:
        return json_reply(openapi_document())

    async def _workers(self, _: web.Request) -> web.Response:
        return json_reply({"workers": self._reports.workers()})

    async def _explain(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        await asyncio.to_thread(check_json_size, body, self._preprocessor.rules.limits.max_body_bytes)
        fields = await asyncio.to_thread(parse_object, body)
        _require_prompt(fields)
        path = request.query.get("path") or likely_path(fields)
        if path not in MATCHED_PATHS:
            raise RequestError(f"path must be one of {', '.join(MATCHED_PATHS)}", param="path")
        headers = request.headers.copy()
        headers.popall("Content-Encoding", None)  # this port has decoded it
        caller = self._sender(request.query.get("tenant"), fields)
        only_id = request.query.get("worker")
        tokenized = await self._preprocessor.inspect(path, headers, body, caller)
        now_s = time.monotonic()
        decision = self._dispatcher.explain(tokenized, path, only_id, now_s)
        decision, paused = self._dispatcher.queue.admission.preview(tokenized, decision, now_s)
        placement = self._dispatcher.log.describe(decision, every_worker=True)
        room_tokens = self._reports.room_tokens(placement)
        report = explain_placement(
            placement,
            paused=paused,
            max_tokens=tokenized.traits.max_tokens,
            room_tokens=room_tokens,
            apart=self._apart(caller.tenant),
        )
        if only_id:
            seen = decision.chosen.match.request
            report["token_ids"] = list(unpack_tokens(seen.prompts[0])[: seen.true_tokens]) if seen.rendered else None
        return json_reply(report)

    def _sender(self, named: str | None, fields: dict[str, Any]) -> Caller:
        """The tenant to explain a request for; an empty name is none. A body with a tenant's salt gets no second."""
        tenants = self._dispatcher.tenants
        if named and tenants.names is not None and named not in tenants.names:
            near = difflib.get_close_matches(named[:100], tenants.names, n=1)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise RequestError(f"no tenant with a key is called {named[:100]!r}{hint}", status=404, param="tenant")
        has_salt = str(fields.get("cache_salt")).startswith(SALT_PREFIX)
        tenant = tenants.sole_name if named is None and not has_salt else named
        return Caller(tenant, may_pin=True, isolated=tenants.isolated) if tenant else ANYONE

    async def _stats(self, _: web.Request) -> web.Response:
        return json_reply(self._reports.stats() | {"url": self._reports.url})

    async def _request(self, request: web.Request) -> web.Response:
        record = self._dispatcher.log.find(request.match_info["id"])
        paused_for_s = self._dispatcher.queue.admission.paused_for_s(record.id, time.monotonic())
        room_tokens = self._reports.room_tokens(record.placement)
        return json_reply(explain_record(record, paused_for_s, room_tokens, self._apart(record.tenant)))

    def _apart(self, tenant: str) -> str | None:
        return tenant if self._dispatcher.tenants.keeps_several_apart else None

    async def _list_pins(self, _: web.Request) -> web.Response:
        return json_reply({"pins": [*self._pins.statuses(), *await self._request_pins.statuses()]})

    async def _add_pin(self, request: web.Request) -> web.Response:
        return json_reply(await self._pins.add(parse_pin(await read_object(request))))

    async def _remove_pin(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        pins = self._request_pins if name.startswith(REQUEST_PIN_PREFIX) else self._pins
        return json_reply({"name": name, "removed": await pins.remove(name)})


def _require_prompt(fields: dict[str, Any]) -> None:
    if fields.keys().isdisjoint((*_PROMPT_FIELDS, "prompt_embeds", "previous_response_id")):
        message = "the body has no `messages`, `prompt` or `input`"
        for name in list(fields)[:100]:
            if near := difflib.get_close_matches(name[:100].lower(), _PROMPT_FIELDS, n=1, cutoff=0.8):
                raise RequestError(f"{message}; did you mean `{near[0]}` for `{name[:100]}`?", param=near[0])
        raise RequestError(message, param="prompt")
