"""The inference port: what is forwarded, and what the router answers itself."""

import re
import time

from aiohttp import web

from worker.protocol.errors import RequestError
from worker.protocol.http import REQUEST_ID, json_reply, read_body, request_id

from .exchange import Exchange, Services
from .intake import Intake
from .journal import Record
from .usage import Usage

# Plain segments only, so that no worker can read the path as another one.
_PLAIN_PATH = re.compile(r"/v1(/[\w:@-][\w.:@-]*)+/?", re.ASCII)
_ENGINE_ADMIN_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")


def probe_routes(services: Services) -> list[web.RouteDef]:
    fleet = services.fleet

    async def liveness(_: web.Request) -> web.Response:
        return json_reply({"status": "ok"})

    async def readiness(_: web.Request) -> web.Response:
        if services.stopping:
            raise RequestError("the router is stopping", status=503, code="stopping")
        fleet.candidates(None)
        ready = len(fleet.ready())
        well = all(member.usable or member.draining for member in fleet.members.values())
        redis = "off" if fleet.leases is None else "down" if fleet.leases.problem else "ok"
        status = "ok" if well and redis != "down" else "degraded"
        return json_reply({"status": status, "workers": len(fleet.members), "ready_workers": ready, "redis": redis})

    return [web.get("/liveness", liveness), web.get("/readiness", readiness), web.get("/health", readiness)]


class Gateway:
    def __init__(self, services: Services, intake: Intake) -> None:
        self._services = services
        self._intake = intake

    def routes(self) -> list[web.RouteDef]:
        return [
            *probe_routes(self._services),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.route("*", "/v1/{rest:.+}", self._forward),
        ]

    async def _models(self, _: web.Request) -> web.Response:
        return json_reply({"object": "list", "data": self._services.fleet.model_cards()})

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        for card in self._services.fleet.model_cards():
            if card["id"] == name:
                return json_reply(card)
        raise RequestError(f"the model {name!r} is not served here", status=404, code="model_not_found")

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        path = request.raw_path.partition("?")[0]
        if not _PLAIN_PATH.fullmatch(path) or path.startswith(_ENGINE_ADMIN_PATHS):
            raise web.HTTPNotFound
        services = self._services
        record = Record(request_id(request.headers), path, None, time.monotonic())
        services.journal.open(record)
        exchange, streamed = None, False
        try:
            body = await read_body(request)
            parsed = await self._intake.parse(request.method, path, request.headers, body)
            record.model, streamed = parsed.model and parsed.model[:256], parsed.job.traits.streamed
            exchange = Exchange(services, request, body, parsed, record)
            return await exchange.run()
        except RequestError as error:
            record.status, record.outcome = error.status, "refused" if error.status < 500 else "failed"
            if services.reply_headers:
                error.headers[REQUEST_ID] = record.id
            raise
        finally:
            if record.outcome == "running":
                record.outcome = "cancelled"
            services.journal.close(record, exchange.usage if exchange else Usage(), streamed, time.monotonic())
