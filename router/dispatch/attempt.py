"""One try at a request. It holds the request's load on a worker, and takes the facts that its caller reports."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from worker.protocol.stream_events import Usage

from ..fleet.route import Route
from ..scheduling.queue import Placed
from ..scheduling.request import TokenizedRequest
from ..scheduling.tenants import Caller
from ..scheduling.worker_view import WorkerView
from ..telemetry.request_log import Record
from .contract import Facts, Leg
from .outcomes import RETRIED, Outcome, outcome_of, problem_of

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

log = logging.getLogger("warmroute.gateway")


class Observer:
    """Learns from attempts, and changes nothing about them. A subclass overrides what it needs."""

    def began(self, attempt: "Attempt", now_s: float) -> bool:
        """True to be shown the request's body."""
        return False

    def saw_body(self, attempt: "Attempt", body: bytes, credentials: Mapping[str, str], now_s: float) -> None:
        pass

    def prefill_done(self, attempt: "Attempt", now_s: float) -> None:
        pass

    def ended(self, attempt: "Attempt", facts: Facts, now_s: float) -> None:
        pass


class Attempt:
    """`tokenized` is the request as it came, and `active.request` the same as this worker tokenizes it."""

    __slots__ = (
        "_body_readers",
        "_dispatcher",
        "_siblings",
        "active",
        "caller",
        "decision",
        "facts",
        "is_first",
        "judged",
        "legs",
        "outcome",
        "output_s",
        "problem",
        "record",
        "route",
        "sample",
        "tokenized",
        "worker",
    )

    def __init__(
        self,
        dispatcher: "Dispatcher",
        placed: Placed,
        tokenized: TokenizedRequest,
        caller: Caller,
        record: Record,
        route: Route | None,
        siblings: list["Attempt"],
        limit_headers: Mapping[str, str] | None,
    ) -> None:
        """`siblings` is the request's own list of attempts, which this one is about to join."""
        self.decision = decision = placed.decision
        self.active = placed.active
        self.worker = worker = placed.active.worker
        self.sample = placed.sample
        self.tokenized = tokenized
        self.caller = caller
        self.record = record
        self.route = route
        self.is_first = not siblings
        self.facts: Facts | None = None  # once it has ended
        self.outcome: Outcome | None = None
        self.problem = ""  # if it has failed
        self.output_s: float | None = None
        self.judged = False
        shown_id = dispatcher.alias_of(worker.id) if caller.tenant else worker.id
        predicted_tokens = decision.chosen.match.tokens
        self.legs: tuple[Leg, ...] = (
            Leg(
                "both",
                worker.id,
                shown_id,
                worker.url,
                worker.headers,
                decision.reason,
                predicted_tokens,
                worker.tokenization,
                limit_headers,
            ),
        )
        self._dispatcher = dispatcher
        self._siblings = siblings
        self._body_readers: list[Observer] = []

    @property
    def wants_body(self) -> bool:
        return bool(self._body_readers)

    @property
    def has_output(self) -> bool:
        return self.output_s is not None

    def begin(self, now_s: float) -> None:
        dispatcher = self._dispatcher
        self.record.placement = dispatcher.log.describe(self.decision, remember=self.is_first)
        self._body_readers = [observer for observer in dispatcher.observers if observer.began(self, now_s)]

    def show_body(self, body: bytes, credentials: Mapping[str, str], now_s: float) -> None:
        for observer in self._body_readers:
            observer.saw_body(self, body, credentials, now_s)

    def served_by(self, worker: WorkerView, now_s: float) -> None:
        """A gateway has sent the request to another worker, so its load and its outcome belong there."""
        dispatcher = self._dispatcher
        dispatcher.placer.finish(self.active, Usage(), now_s)
        dispatcher.placer.breakers.dismiss(self.active)
        self.decision = replace(dispatcher.placer.decide(self.tokenized, [worker], now_s), reason="gateway")
        self.active = dispatcher.placer.dispatch(self.decision, now_s)
        self.active.shows_speed = False
        self.worker = worker
        self.sample = None
        self.record.placement = dispatcher.log.describe(self.decision)
        shown_id = dispatcher.alias_of(worker.id) if self.caller.tenant else worker.id
        predicted_tokens = self.decision.chosen.match.tokens
        leg = replace(self.legs[0], worker_id=worker.id, shown_id=shown_id, url=worker.url, reason="gateway")
        self.legs = (replace(leg, predicted_tokens=predicted_tokens),)

    def prefill_done(self, now_s: float) -> None:
        dispatcher = self._dispatcher
        dispatcher.placer.first_token(self.active, now_s)
        for observer in dispatcher.observers:
            observer.prefill_done(self, now_s)

    def output(self, now_s: float, is_tool_call: bool = False) -> None:
        self.output_s = now_s
        if is_tool_call:  # the engine's parser has held it back for an unknown time
            self.active.shows_speed = False
        if self.record.first_byte_s is None:
            self.record.first_byte_s = now_s - self.record.arrival_s
        if not self.is_first:
            self._dispatcher.verdicts.judge_predecessors(self._siblings, now_s)

    def end(self, facts: Facts, now_s: float) -> None:
        """The load is freed first, so that no fault in what follows can keep it."""
        dispatcher, usage = self._dispatcher, facts.usage
        self.facts = facts
        self.outcome = outcome_of(facts, self.has_output)
        self.record.output_tokens = usage.output_tokens
        if self.outcome in RETRIED:
            self._note_failure(facts)
        usage.cached_tokens = self.worker.read_cached_count(usage.prompt_tokens, usage.cached_tokens)
        dispatcher.placer.finish(self.active, usage, now_s)
        dispatcher.verdicts.judge_attempt(self, facts, now_s)
        for observer in dispatcher.observers:
            observer.ended(self, facts, now_s)

    def _note_failure(self, facts: Facts) -> None:
        self.problem = problem_of(facts)
        self.active.shows_speed = False
        if not self.has_output:
            facts.usage.output_tokens = None
        level = logging.WARNING if self.outcome is Outcome.WORKER_FAULT else logging.DEBUG
        extra = {"request_id": self.record.id}
        log.log(level, "request %s failed on %s: %s", self.record.id, self.worker.id, self.problem, extra=extra)
