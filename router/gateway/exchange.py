"""One client request, from placement to its last byte, over as many workers as it takes."""

import logging
import string
import time
from urllib.parse import quote

from aiohttp import web
from msgspec import Struct

from worker.protocol.errors import RequestError
from worker.protocol.http import REQUEST_ID

from ..fleet.fleet import Fleet
from ..placement.placer import Decision, Placer
from ..placement.view import Flight, WorkerView
from .intake import Parsed
from .journal import Journal, Record
from .relay import Relay
from .transport import Transport, UpstreamError, end_to_end
from .usage import Usage

log = logging.getLogger("warmroute.gateway")

MAX_ATTEMPTS = 3
RETRIED_STATUSES = (500, 502, 503, 504)
_HEADER_SAFE = string.punctuation + " "


class Services(Struct):
    """What every exchange shares."""

    fleet: Fleet
    placer: Placer
    journal: Journal
    transport: Transport
    reply_headers: bool


class Exchange:
    def __init__(self, services: Services, request: web.Request, body: bytes, parsed: Parsed, record: Record) -> None:
        self.usage = Usage()
        self._services = services
        self._request = request
        self._body = body
        self._job = parsed.job
        self._model = parsed.model
        self._record = record
        self._tried: list[WorkerView] = []

    async def run(self) -> web.StreamResponse:
        services, record = self._services, self._record
        workers = services.fleet.candidates(self._model)
        while workers:
            decision = services.placer.decide(self._job, workers, time.monotonic())
            record.placement = services.journal.describe(self._job, decision, remember=not self._tried)
            self._tried.append(decision.chosen.worker)
            if (response := await self._attempt(decision)) is not None:
                return response
            record.failed_on.append(decision.chosen.worker.id)
            workers = self._untried()
        if not services.fleet.ready(self._model):
            services.fleet.candidates(self._model)
        raise RequestError(f"the request failed on {len(self._tried)} worker(s)", status=502, code="worker_failed")

    def _untried(self) -> list[WorkerView]:
        if len(self._tried) >= MAX_ATTEMPTS:
            return []
        return [member.view for member in self._services.fleet.ready(self._model) if member.view not in self._tried]

    async def _attempt(self, decision: Decision) -> web.StreamResponse | None:
        """None if the worker failed before the client had a byte."""
        services, request, worker = self._services, self._request, decision.chosen.worker
        headers = end_to_end(request.headers)
        headers[REQUEST_ID] = self._record.id
        flight = services.placer.dispatch(self._job, decision, time.monotonic())
        relay = None
        try:
            relay = Relay(
                await services.transport.send(request.method, worker.url + request.raw_path, headers, self._body)
            )
            await relay.receive()
            if relay.reply.status in RETRIED_STATUSES and self._untried():
                log.warning("request %s got HTTP %d from %s", self._record.id, relay.reply.status, worker.id)
                return None
            return await self._deliver(relay, flight, decision)
        except UpstreamError as error:
            log.warning("request %s failed on %s: %s", self._record.id, worker.id, error)
            if error.unreachable:
                services.fleet.report_unreachable(worker, str(error))
            return None
        finally:
            if relay:
                relay.reply.close()
            services.placer.finish(flight, self.usage.cached_tokens, self.usage.output_tokens, time.monotonic())

    async def _deliver(self, relay: Relay, flight: Flight, decision: Decision) -> web.StreamResponse:
        record, status = self._record, relay.reply.status
        record.status, self.usage = status, relay.usage
        if status < 300:
            now_s = time.monotonic()
            self._services.placer.first_token(flight, now_s)
            record.first_byte_s = now_s - record.arrival_s
        try:
            return await relay.deliver(self._request, self._reply_headers(decision))
        finally:
            if relay.breakage:
                log.warning("request %s broke off on %s: %s", record.id, flight.worker.id, relay.breakage)
                record.outcome = "broken"
            elif relay.complete:
                record.outcome = "served" if status < 400 else "refused" if status < 500 else "failed"

    def _reply_headers(self, decision: Decision) -> dict[str, str]:
        if not self._services.reply_headers:
            return {}
        return {
            REQUEST_ID: self._record.id,
            "x-warmroute-worker": quote(decision.chosen.worker.id, safe=_HEADER_SAFE),
            "x-warmroute-reason": decision.reason,
            "x-warmroute-predicted-tokens": str(decision.chosen.match.tokens),
        }
