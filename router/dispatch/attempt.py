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
from .contract import Breakage, Facts, Leg
from .legs import leg_of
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
    """`tokenized` is the request as it came, and `active.request` the same as this worker tokenizes it.

    A split attempt is the decode worker's, and `prefill` is the other leg. If that leg or the handoff fails, it takes
    this one's place among the request's attempts, so that it is blamed and left out of the next try.
    """

    __slots__ = (
        "_aborts",
        "_body_readers",
        "_dispatcher",
        "_siblings",
        "active",
        "caller",
        "decision",
        "facts",
        "falls_back",
        "handed_to",
        "is_first",
        "judged",
        "legs",
        "outcome",
        "output_s",
        "prefill",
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
        is_prefill: bool = False,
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
        self.falls_back = False  # whether the request goes on unsplit, whatever the retry rule says
        self.handed_to: WorkerView | None = None  # the decode worker that could not use this prefill leg's KV
        shown_id = dispatcher.alias_of(worker.id) if caller.tenant else worker.id
        leg = leg_of(decision, shown_id, dispatcher.worker_admin_token(), limit_headers, is_prefill)
        leg.held_s = record.held_s
        self._aborts = route.aborts if route else 0
        self.prefill: Attempt | None = None
        self.legs: tuple[Leg, ...] = (leg,)
        if placed.prefill:
            self.prefill = Attempt(dispatcher, placed.prefill, tokenized, caller, record, route, siblings, None, True)
            self.legs = (*self.prefill.legs, leg)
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

    def prefill_leg_ended(self, facts: Facts, now_s: float) -> None:
        """Frees the prefill worker. It is judged when the attempt ends, since its KV has yet to arrive."""
        leg, placer = self.prefill, self._dispatcher.placer
        assert leg is not None
        leg.facts = facts
        leg.outcome = leg._outcome_of(facts)
        if leg.outcome is Outcome.SERVED:
            leg.output_s = now_s
            placer.first_token(leg.active, now_s)
            if self.active.first_token_s is None:
                self.active.sent_s = now_s
        usage = facts.usage
        usage.output_tokens = None
        usage.cached_tokens = leg.worker.read_cached_count(usage.prompt_tokens, usage.cached_tokens)
        placer.finish(leg.active, usage, now_s)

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
        self.outcome = self._outcome_of(facts)
        self.record.output_tokens = usage.output_tokens
        usage.cached_tokens = self.worker.read_cached_count(usage.prompt_tokens, usage.cached_tokens)
        if self.outcome in RETRIED:
            self._note_failure(facts)
        dispatcher.placer.finish(self.active, usage, now_s)
        if self.prefill:
            self._end_split(self.prefill, facts, now_s)
        if not self.judged:
            dispatcher.verdicts.judge_attempt(self, facts, now_s)
        for observer in dispatcher.observers:
            observer.ended(self, facts, now_s)

    def _outcome_of(self, facts: Facts) -> Outcome:
        """A hold that aborts drops the connections itself."""
        if facts.breakage and self.route and self.route.aborts != self._aborts:
            return Outcome.OWN_FAULT
        return outcome_of(facts, self.has_output)

    def _end_split(self, leg: "Attempt", facts: Facts, now_s: float) -> None:
        verdicts = self._dispatcher.verdicts
        if leg.facts is None:
            self.prefill_leg_ended(Facts(), now_s)
        assert leg.facts is not None
        if leg.facts.usage.cached_tokens is not None:  # some releases count every transferred token as cached
            facts.usage.cached_tokens = leg.facts.usage.cached_tokens
        can_fall_back = not self.worker.peering.needs_partner
        if self.has_output:
            verdicts.judge_prefill_leg(leg, now_s)
        elif leg.outcome not in (Outcome.SERVED, Outcome.CANCELLED, Outcome.OWN_FAULT):
            self._give_place_to(leg, leg.facts, can_fall_back, now_s)
        elif facts.is_stale:
            self._give_place_to(leg, Facts(), can_fall_back, now_s)
        elif can_fall_back and self._may_lack_kv(facts):
            leg.handed_to = self.worker
            verdicts.count_failed_handoff(self)
            self._give_place_to(leg, Facts(breakage=Breakage(f"its KV did not arrive: {self.problem}")), True, now_s)
        else:
            verdicts.dismiss(leg)
            if not leg.has_output and self.outcome is Outcome.CANCELLED:  # the wait was not the decode worker's
                verdicts.dismiss(self)

    def _may_lack_kv(self, facts: Facts) -> bool:
        """A decode worker that answers with an error, or not in time, may be waiting for a prefill worker that died."""
        breakage = facts.breakage
        has_answered = breakage is None or breakage.named_status is not None or breakage.timed_out
        return has_answered and self.outcome in (Outcome.WORKER_FAULT, Outcome.DOUBTFUL)

    def _give_place_to(self, leg: "Attempt", facts: Facts, falls_back: bool, now_s: float) -> None:
        verdicts = self._dispatcher.verdicts
        verdicts.dismiss(self)
        self._siblings[-1] = leg
        leg.facts = facts
        leg.output_s = None
        leg.outcome = outcome_of(facts, has_output=False)
        leg.falls_back = falls_back
        if leg.outcome in RETRIED:
            leg._note_failure(facts)
        if facts.status is None and facts.breakage is None:
            verdicts.dismiss(leg)
        else:
            verdicts.judge_attempt(leg, facts, now_s)

    def _note_failure(self, facts: Facts) -> None:
        self.problem = problem_of(facts)
        self.active.shows_speed = False
        if not self.has_output:
            facts.usage.output_tokens = None
        level = logging.WARNING if self.outcome is Outcome.WORKER_FAULT else logging.DEBUG
        extra = {"request_id": self.record.id}
        log.log(level, "request %s failed on %s: %s", self.record.id, self.worker.id, self.problem, extra=extra)
