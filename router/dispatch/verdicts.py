"""Decides whose fault a failure was, and tells the breakers and a rollout's gates.

An attempt is judged once, as soon as the evidence is whole. For most failures, that is when another worker has given
output for the request, or the request has closed: what fails alike on several workers is the request's own fault.
"""

from typing import Protocol

from ..scheduling.breakers import hung, is_latency_outlier
from ..scheduling.canary import CanaryMetrics
from ..scheduling.placer import Placer
from ..scheduling.worker_view import WorkerView
from .attempt import Attempt
from .contract import Facts
from .outcomes import RETRIED, Outcome


class FaultReports(Protocol):
    def report_unreachable(self, worker: WorkerView, problem: str) -> None: ...

    def report_ejected(self, worker: WorkerView, problem: str) -> None:
        """Its breaker has opened."""


class Verdicts:
    """Gives each attempt's worker credit, blame, a rest, or nothing."""

    def __init__(self, placer: Placer, reports: FaultReports) -> None:
        self._placer = placer
        self._breakers = placer.breakers
        self._reports = reports

    def judge_attempt(self, attempt: Attempt, facts: Facts, now_s: float) -> None:
        """When it ends."""
        outcome = attempt.outcome
        if outcome in RETRIED:
            self._judge_failure(attempt, facts, now_s)
        elif problem := self._silent_fault(attempt, facts, now_s):
            self._blame(attempt, problem, now_s)
        elif outcome is Outcome.SERVED:
            self._credit(attempt, facts, now_s)
        else:
            self.dismiss(attempt)

    def judge_predecessors(self, attempts: list[Attempt], now_s: float) -> None:
        """When the last of a request's attempts has output, so those before it were at fault."""
        for attempt in attempts[:-1]:
            if attempt.judged:
                continue
            if attempt.handed_to in (None, attempts[-1].worker):
                self._blame(attempt, attempt.problem, now_s)
            else:  # that decode worker could not serve the request alone either
                self.dismiss(attempt)

    def judge_prefill_leg(self, leg: Attempt, now_s: float) -> None:
        """When its decode leg has had output, which proves it whatever became of its own reply."""
        assert leg.facts is not None
        self._credit(leg, leg.facts, now_s)

    def count_failed_handoff(self, decode: Attempt) -> None:
        """A rollout must not go on to decode workers that can only serve unsplit."""
        _count_error(decode)

    def judge_request(self, attempts: list[Attempt], was_denied_retry: bool, now_s: float) -> None:
        """When it closes, unserved. A worker that was the only one to try gets no benefit of the doubt."""
        for attempt in attempts:
            if attempt.judged:
                continue
            alike = [each for each in attempts if each is not attempt and each.problem == attempt.problem]
            is_bad_request = attempts[-1].outcome is Outcome.REQUEST_FAULT
            is_in_doubt = attempt.outcome is not Outcome.WORKER_FAULT or (was_denied_retry and len(attempts) == 1)
            if not (alike or is_bad_request or is_in_doubt or attempt.handed_to):
                self._blame(attempt, attempt.problem, now_s)
                continue
            self.dismiss(attempt)
            # Only a pool that has proved itself can clear a new one.
            if _is_new(attempt) and not is_bad_request and all(map(_is_new, alike)):
                _count_error(attempt)

    def _judge_failure(self, attempt: Attempt, facts: Facts, now_s: float) -> None:
        breakage = facts.breakage
        if attempt.outcome is Outcome.BUSY:
            self._breakers.rest(attempt.active, attempt.problem, facts.retry_after_s, now_s)
        elif breakage and breakage.unreachable:
            self._blame(attempt, attempt.problem, now_s)
            self._reports.report_unreachable(attempt.worker, breakage.problem)
        elif attempt.has_output:
            self._blame(attempt, attempt.problem, now_s)
        elif facts.status == 404 and attempt.tokenized.traits.stored.named:  # it only does not have that id
            self.dismiss(attempt)
        else:
            self._breakers.suspect(attempt.active)

    def _silent_fault(self, attempt: Attempt, facts: Facts, now_s: float) -> str | None:
        """A worker can be at fault without failing the request."""
        if attempt.outcome is Outcome.CANCELLED and not attempt.has_output and hung(attempt.active, now_s):
            return "clients give up before it answers"
        peers = attempt.route.workers if attempt.route else self._placer.workers
        output_tokens = (facts.usage.output_tokens or 0) // attempt.tokenized.traits.choices
        if facts.paced and is_latency_outlier(attempt.active, output_tokens, peers, now_s):
            return "it generates far slower than the other workers"
        return None

    def _credit(self, attempt: Attempt, facts: Facts, now_s: float) -> None:
        attempt.judged = True
        active = attempt.active
        self._breakers.succeed(active, now_s)
        metrics = _canary_metrics(attempt)
        if metrics is None or attempt.sample is None or attempt.output_s is None:
            return
        prompt_tokens = facts.usage.prompt_tokens
        cached_tokens = facts.usage.cached_tokens
        if cached_tokens is None and attempt.worker.kv_cache.confirms(active.request):
            prompt_tokens = active.request.tokens
            cached_tokens = active.match.confirmed_tokens  # as its feed listed
        kind = attempt.sample.kind if active.request.prompts else None
        metrics.count(kind, attempt.output_s - active.sent_s, prompt_tokens, cached_tokens)

    def _blame(self, attempt: Attempt, problem: str, now_s: float) -> None:
        """A busy worker has had its rest. Only a rollout holds that against it, since another worker had room."""
        attempt.judged = True
        _count_error(attempt)
        if attempt.outcome is not Outcome.BUSY and self._breakers.fail(attempt.active, problem, now_s):
            self._reports.report_ejected(attempt.worker, problem)

    def dismiss(self, attempt: Attempt) -> None:
        attempt.judged = True
        self._breakers.dismiss(attempt.active)


def _is_new(attempt: Attempt) -> bool:
    return attempt.sample is not None and attempt.sample.role == "new"


def _canary_metrics(attempt: Attempt) -> CanaryMetrics | None:
    return attempt.route.canary_metrics(attempt.sample) if attempt.route and attempt.sample else None


def _count_error(attempt: Attempt) -> None:
    if metrics := _canary_metrics(attempt):
        metrics.count_error()
