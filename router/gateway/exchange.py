"""One client request, from placement to its last byte, over as many workers as it takes."""

import logging
import string
import time
from functools import partial
from urllib.parse import quote

from aiohttp import web
from msgspec import Struct

from worker.protocol.errors import RequestError
from worker.protocol.http import REQUEST_ID

from ..fleet.fleet import Fleet
from ..fleet.hot_prefixes import HotPrefix
from ..fleet.member import RANK_HEADER
from ..fleet.warming import Warmer
from ..placement.placer import Counts, Decision, Placer
from ..placement.queue import Placed
from ..placement.shadow import Shadow
from ..placement.view import Flight, WorkerView
from .intake import RESPONSES, Parsed, priority_of
from .journal import Journal, Record
from .recorder import Recorder
from .relay import Relay
from .session_names import response_key
from .transport import Transport, UpstreamError, end_to_end
from .usage import Usage
from .waiting import Waiting

log = logging.getLogger("warmroute.gateway")

MAX_ATTEMPTS = 3
RETRIED_STATUSES = (500, 502, 503, 504)
_HEADER_SAFE = string.punctuation + " "


class Services(Struct):
    """What every exchange shares."""

    fleet: Fleet
    placer: Placer
    waiting: Waiting
    journal: Journal
    transport: Transport
    warmer: Warmer
    reply_headers: bool
    stopping: bool = False
    shadow: Shadow | None = None
    recorder: Recorder | None = None


class Exchange:
    def __init__(self, services: Services, request: web.Request, body: bytes, parsed: Parsed, record: Record) -> None:
        self.usage = Usage()
        self._services = services
        self._request = request
        self._body = body
        self._parsed = parsed
        self._job = parsed.job
        self._record = record
        self._route = services.fleet.route(parsed.model)
        self._tried: list[WorkerView] = []
        self._shadow_flight: Flight | None = None

    async def run(self) -> web.StreamResponse:
        services, record = self._services, self._record
        priority = priority_of(self._request.headers)
        while True:
            queued_s = time.monotonic()
            try:
                steering = self._route.steering if self._route else None
                placed = await services.waiting.place(self._job, priority, self._candidates, steering)
            finally:
                record.held_s += time.monotonic() - queued_s
            try:
                if (response := await self._attempt(placed)) is not None:
                    return response
                record.failed_on.append(placed.flight.worker.id)
            finally:
                self._count(placed)

    def _candidates(self) -> list[WorkerView]:
        workers = self._services.fleet.candidates(self._parsed.model)
        if self._tried and not (workers := self._untried()):
            raise RequestError(f"the request failed on {len(self._tried)} worker(s)", status=502, code="worker_failed")
        rank = self._request.headers.get(RANK_HEADER)
        return (rank and [each for each in workers if each.headers.get(RANK_HEADER, rank) == rank]) or workers

    def _untried(self) -> list[WorkerView]:
        if len(self._tried) >= MAX_ATTEMPTS:
            return []
        route = self._route
        ready = route.candidates(self._parsed.model) if route else [m.view for m in self._services.fleet.ready()]
        workers = [worker for worker in ready if worker not in self._tried]
        if route and route.role_of(self._tried[-1]) == "new":  # what fails there is retried on the proven pools
            return [worker for worker in workers if route.role_of(worker) != "new"] or workers
        return workers

    def _count(self, placed: Placed) -> None:
        """Toward a rollout's gates. A client's own mistake or departure counts for nothing."""
        record, flight = self._record, placed.flight
        if not (self._route and placed.sample):
            return
        tally = self._route.tally(placed.sample)
        if flight.worker.id in record.failed_on or record.outcome in ("failed", "broken"):
            tally.count_error()
        elif flight.first_token_s is not None:
            kind = placed.sample.kind if self._job.prompts else None
            tally.count(kind, flight.first_token_s - flight.sent_s, self.usage.prompt_tokens, self.usage.cached_tokens)

    async def _attempt(self, placed: Placed) -> web.StreamResponse | None:
        """None if the worker failed before the client had a byte."""
        services, request, worker = self._services, self._request, placed.flight.worker
        headers, body = end_to_end(request.headers), self._body
        headers.update({REQUEST_ID: self._record.id, **worker.headers})
        if self._parsed.edited_body:
            body = self._parsed.edited_body
            headers.popall("Content-Encoding", None)
        on_response_id = partial(self._bind_response, worker) if self._record.path == RESPONSES else None
        relay = None
        try:
            self._begin(placed.decision)
            reply = await services.transport.send(request.method, worker.url + request.raw_path, headers, body)
            relay = Relay(reply, self._parsed.hides_usage, on_response_id)
            await relay.receive()
            if relay.reply.status in RETRIED_STATUSES and self._untried():
                log.warning("request %s got HTTP %d from %s", self._record.id, relay.reply.status, worker.id)
                return None
            return await self._deliver(relay, placed)
        except UpstreamError as error:
            log.warning("request %s failed on %s: %s", self._record.id, worker.id, error)
            if error.unreachable:
                services.fleet.report_unreachable(worker, str(error))
            return None
        finally:
            if relay:
                relay.reply.close()
            self._end(placed.flight, relay.output_tokens if relay else None)

    async def _deliver(self, relay: Relay, placed: Placed) -> web.StreamResponse:
        record, status = self._record, relay.reply.status
        record.status, self.usage = status, relay.usage
        if status < 300:
            self._first_token(placed.flight)
        if self._services.reply_headers:
            relay.reply.headers.update(self._reply_headers(placed.decision))
        if self._parsed.set_cookie:
            relay.reply.headers.add("Set-Cookie", self._parsed.set_cookie)
        try:
            return await relay.deliver(self._request)
        finally:
            if relay.breakage:
                log.warning("request %s broke off on %s: %s", record.id, placed.flight.worker.id, relay.breakage)
                record.outcome = "broken"
            elif relay.complete:
                record.outcome = "served" if status < 400 else "refused" if status < 500 else "failed"

    def _begin(self, decision: Decision) -> None:
        services = self._services
        self._record.placement = services.journal.describe(decision, remember=not self._tried)
        self._tried.append(decision.chosen.worker)
        if decision.opening and services.warmer.hot and self._route and len(self._tried) == 1:
            body, now_s = self._parsed.edited_body or self._body, time.monotonic()
            seen = HotPrefix(self._route.name, self._record.path, decision.best.match.tokens, body)
            services.warmer.hot.note(decision.opening, seen, now_s)
        if services.shadow:
            workers = [offer.worker for offer in decision.offers]
            self._shadow_flight = services.shadow.begin(self._job, workers, time.monotonic())

    def _first_token(self, flight: Flight) -> None:
        services, now_s = self._services, time.monotonic()
        self._record.first_byte_s = now_s - self._record.arrival_s
        services.placer.first_token(flight, now_s)
        services.waiting.changed()
        if services.shadow and self._shadow_flight:
            services.shadow.first_token(self._shadow_flight, now_s)

    def _end(self, flight: Flight, output_tokens: int | None) -> None:
        services, usage, now_s = self._services, self.usage, time.monotonic()
        services.placer.finish(flight, Counts(usage.prompt_tokens, usage.cached_tokens, output_tokens), now_s)
        services.waiting.changed()
        if services.shadow and self._shadow_flight:
            cached_tokens = flight.match.tokens if usage.cached_tokens is None else usage.cached_tokens
            services.shadow.finish(self._shadow_flight, usage.prompt_tokens, cached_tokens, now_s)
        if services.recorder and flight.first_token_s is not None and self._job.prompts:
            services.recorder.record(self._job, time.time() - (now_s - self._record.arrival_s), output_tokens or 0)

    def _bind_response(self, worker: WorkerView, response_id: str) -> None:
        self._services.placer.sessions.bind(response_key(response_id), worker.id, time.monotonic())
        self._services.placer.replicas.note_change(worker)

    def _reply_headers(self, decision: Decision) -> dict[str, str]:
        return {
            REQUEST_ID: self._record.id,
            "x-warmroute-worker": quote(decision.chosen.worker.id, safe=_HEADER_SAFE),
            "x-warmroute-reason": decision.reason,
            "x-warmroute-predicted-tokens": str(decision.chosen.match.tokens),
        }
