"""The inference port: what is forwarded, and what the router answers itself."""

import re
import time
from typing import Any
from urllib.parse import unquote

import msgspec

from worker.protocol.errors import RequestError
from worker.protocol.http import REQUEST_ID, request_id

from .connection import Request
from .exchange import Exchange
from .headers import Headers
from .journal import Record
from .services import Services
from .tenants import Caller
from .usage import Usage

PROBES = ("/liveness", "/readiness", "/health")
MODELS = "/v1/models"
# Plain segments only, so that no worker can read the path as another one.
_PLAIN_PATH = re.compile(r"/v1(/[\w:@-][\w.:@-]*)+/?", re.ASCII)
_ENGINE_ADMIN_PATH = re.compile(
    r"/v1/((un)?load_lora_adapter|set_lora|(un)?merge_lora|loads?\b|admin\b|internal\b)", re.IGNORECASE
)


def probe(services: Services, path: str) -> dict[str, Any]:
    fleet = services.fleet
    if path == "/liveness":
        return {"status": "ok"}
    if services.stopping:
        raise RequestError("the router is stopping", status=503, code="stopping")
    fleet.candidates(None)
    well = all((member.usable or member.draining) and not member.view.set_aside for member in fleet.members.values())
    well &= not any(worker.set_aside for spoke in services.spokes.values() for worker in spoke.workers.values())
    redis = "off" if fleet.leases is None else "down" if fleet.leases.problem else "ok"
    status = "ok" if well and redis != "down" else "degraded"
    return {"status": status, "workers": len(fleet.members), "ready_workers": len(fleet.ready()), "redis": redis}


class Gateway:
    def __init__(self, services: Services) -> None:
        self._services = services
        services.server.screen, services.server.handle = self._screen, self._handle

    def _screen(self, request: Request) -> None:
        """Before the body is read, so that a stranger cannot fill the router's memory."""
        server, path = self._services.server, request.path
        if _is_own(request):
            if path in PROBES:
                return
        elif not _PLAIN_PATH.fullmatch(path) or _ENGINE_ADMIN_PATH.match(path):
            raise RequestError(f"Not Found: {request.method} {path[:200]}", status=404)
        request.caller = self._services.tenants.identify(request.headers)
        if server.requests >= server.limits.max_requests:
            message = f"the router is at its limit of {server.limits.max_requests} concurrent requests"
            raise RequestError(message, status=503, code="too_many_requests", headers={"Retry-After": "1"})

    async def _handle(self, request: Request) -> None:
        if not _is_own(request):
            await self._forward(request, request.caller)
            return
        try:
            document = probe(self._services, request.path) if request.path in PROBES else self._models(request.path)
            request.respond(200, Headers({"Content-Type": "application/json"}), msgspec.json.encode(document))
        except RequestError as error:
            request.refuse(error)

    def _models(self, path: str) -> dict[str, Any]:
        cards, name = self._services.fleet.model_cards(), unquote(path[len(MODELS) + 1 :])
        if not name:
            return {"object": "list", "data": cards}
        for card in cards:
            if card["id"] == name:
                return card
        raise RequestError(f"the model {name!r} is not served here", status=404, code="model_not_found")

    async def _forward(self, request: Request, caller: Caller) -> None:
        services = self._services
        record = Record(request_id(request.headers), request.path[:256], None, time.monotonic(), caller.tenant)
        record.traceparent = request.headers.get("traceparent", "")[:128]
        services.journal.open(record)
        exchange, entered = None, False
        try:
            services.tenants.enter(caller.tenant, services.limit_share, record.arrival_s)
            entered = True
            if turn := services.server.pacer.wait(len(request.body)):
                await turn
            parsed = await services.intake.parse(request.method, request.path, request.headers, request.body, caller)
            request.hold(len(parsed.edited_body or b""))
            record.model, record.streamed = parsed.model and parsed.model[:256], parsed.job.traits.streamed
            record.names_session = parsed.job.traits.session is not None and not parsed.job.traits.strict
            if caller.isolated:
                record.pins = services.pin_tenants.sent_in(parsed.job, parsed.model)
            exchange = Exchange(services, request, parsed, record)
            await exchange.run()
        except RequestError as error:
            if exchange and exchange.relay.begun:
                record.outcome = "broken"
                exchange.relay.break_off(error)
            else:
                record.status, record.outcome = error.status, "refused" if error.status < 500 else "failed"
                error.headers |= {REQUEST_ID: record.id} if services.reply_headers else {}
                request.refuse(error)
        finally:
            if entered:
                services.tenants.leave(caller.tenant)
            if record.outcome == "running":
                record.outcome = "cancelled"
            services.journal.close(record, exchange.relay.usage if exchange else Usage(), time.monotonic())


def _is_own(request: Request) -> bool:
    path = request.path
    return request.method in ("GET", "HEAD") and (path in PROBES or path == MODELS or path.startswith(MODELS + "/"))
