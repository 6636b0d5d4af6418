"""A request's stay on one worker, and all that the router learns from it."""

import logging
import time
from typing import cast

from ..fleet.hot_prefixes import HotPrefix
from ..fleet.pool import Dialect
from ..fleet.route import Route
from ..placement.breakers import crawled, hung
from ..placement.placer import Counts
from ..placement.queue import Placed
from ..placement.view import Flight
from .intake import Parsed
from .journal import Record
from .services import Services
from .usage import Usage

log = logging.getLogger("warmroute.gateway")


class Attempt:
    def __init__(self, services: Services, placed: Placed, parsed: Parsed, record: Record, route: Route | None) -> None:
        self.decision, self.flight, self.worker = placed.decision, placed.flight, placed.flight.worker
        self.usage = Usage()
        self.output_tokens: int | None = None
        self.paced = True  # false if the client held the worker back
        self.problem: str | None = None
        self._services = services
        self._sample = placed.sample
        self._parsed = parsed
        self._record = record
        self._route = route
        self._shadow_flight: Flight | None = None

    def begin(self, body: bytes) -> None:
        services, decision, record, now_s = self._services, self.decision, self._record, time.monotonic()
        first = record.placement is None
        record.placement = services.journal.describe(decision, remember=first)
        if first and decision.opening and services.warmer.hot and self._route:
            seen = HotPrefix(self._route.name, record.path, decision.best.match.tokens, body)
            services.warmer.hot.note(decision.opening, seen, now_s)
        if services.shadow:
            workers = [offer.worker for offer in decision.offers]
            self._shadow_flight = services.shadow.begin(self._parsed.job, workers, now_s)

    def first_token(self) -> None:
        services, record, now_s = self._services, self._record, time.monotonic()
        record.first_byte_s = record.first_byte_s or now_s - record.arrival_s
        services.placer.first_token(self.flight, now_s)
        if services.share_sent and not self.worker.holdings.confirms(self.flight.job):
            services.share_sent(self.flight)
        services.waiting.changed()
        if services.shadow and self._shadow_flight:
            services.shadow.first_token(self._shadow_flight, now_s)

    def fail(self, problem: str) -> None:
        extra = {"request_id": self._record.id}
        log.warning("request %s failed on %s: %s", self._record.id, self.worker.id, problem, extra=extra)
        self.problem = problem

    def blame(self) -> None:
        """Its failure was the worker's fault, and not the request's."""
        if self._services.placer.breakers.fail(self.flight, self.problem or "", time.monotonic()):
            self._services.fleet.report_set_aside(self.worker, self.problem or "")

    def end(self) -> None:
        services, usage, flight, now_s = self._services, self.usage, self.flight, time.monotonic()
        self._record.output_tokens = self.output_tokens
        self._read_missing_count()
        if flight.first_token_s is not None:
            services.intake.sampler.note_reply(self._parsed.sample, self.worker, flight.job, usage.prompt_tokens)
        services.placer.finish(flight, Counts(usage.prompt_tokens, usage.cached_tokens, self.output_tokens), now_s)
        services.waiting.changed()
        if not self.problem:
            self._judge(now_s)
        self._count()
        if services.shadow and self._shadow_flight:
            cached_tokens = flight.match.tokens if usage.cached_tokens is None else usage.cached_tokens
            services.shadow.finish(self._shadow_flight, usage.prompt_tokens, cached_tokens, now_s)
        if services.recorder and flight.first_token_s is not None and (job := self._parsed.job).prompts:
            services.recorder.record(job, time.time() - (now_s - self._record.arrival_s), self.output_tokens or 0)

    def _read_missing_count(self) -> None:
        """On an engine that leaves out a count of zero, none means a miss, once it has shown that it counts."""
        usage, worker = self.usage, self.worker
        if usage.cached_tokens is not None:
            worker.counts_hits = True
        elif usage.prompt_tokens and worker.counts_hits and cast(Dialect, worker.dialect).engine.omits_zero_count:
            usage.cached_tokens = 0

    def _judge(self, now_s: float) -> None:
        """A worker can be at fault without failing the request."""
        flight, placer = self.flight, self._services.placer
        peers = self._route.workers if self._route else placer.workers
        if flight.first_token_s is None and self._record.outcome == "running" and hung(flight, now_s):
            self.problem = "clients give up before it answers"
        elif self.paced and crawled(flight, self.output_tokens or 0, peers, now_s):
            self.problem = "it generates far slower than the other workers"
        if self.problem:
            self.blame()
        elif flight.first_token_s is None:
            placer.breakers.dismiss(flight)
        else:
            placer.breakers.succeed(flight)

    def _count(self) -> None:
        """Toward a rollout's gates. A client's own mistake or departure counts for nothing."""
        flight, usage = self.flight, self.usage
        if not (self._route and self._sample):
            return
        tally = self._route.tally(self._sample)
        if self.problem:
            tally.count_error()
        elif flight.first_token_s is not None:
            kind = self._sample.kind if flight.job.prompts else None
            prompt_tokens, cached_tokens = usage.prompt_tokens, usage.cached_tokens
            if cached_tokens is None and flight.job.exact and self.worker.holdings.quality == "exact":
                prompt_tokens, cached_tokens = flight.job.tokens, flight.match.confirmed_tokens  # as its feed listed
            tally.count(kind, flight.first_token_s - flight.sent_s, prompt_tokens, cached_tokens)
