"""Decides whose fault a failure was, and tells the breakers and a rollout's gates.

An attempt is judged as soon as the evidence is whole. For a 5xx, that is once another worker has served the request,
or the request has closed: what fails alike on every worker is the request's own fault.
"""

from typing import Protocol

from ..scheduling.breakers import hung, is_latency_outlier
from ..scheduling.placer import Placer
from ..scheduling.worker_view import WorkerView
from .attempt import Attempt
from .contract import Facts


class FaultReports(Protocol):
    def report_unreachable(self, worker: WorkerView, problem: str) -> None: ...

    def report_ejected(self, worker: WorkerView, problem: str) -> None:
        """Its breaker has opened."""


class Verdicts:
    def __init__(self, placer: Placer, reports: FaultReports) -> None:
        self._placer = placer
        self._breakers = placer.breakers
        self._reports = reports

    def judge_attempt(self, attempt: Attempt, facts: Facts, now_s: float) -> None:
        """When it ends."""
        problem = facts.problem or self._silent_fault(attempt, facts, now_s)
        _count_for_gates(attempt, facts, failed=problem is not None)
        if facts.is_server_error and not facts.breakage:
            return
        attempt.judged = True
        if problem:
            self._record_failure(attempt, problem, now_s)
        elif attempt.was_served:
            self._breakers.succeed(attempt.active)
        else:
            self._breakers.dismiss(attempt.active)
        if facts.breakage and facts.breakage.unreachable:
            self._reports.report_unreachable(attempt.worker, facts.breakage.problem)

    def judge_predecessors(self, attempts: list[Attempt], now_s: float) -> None:
        """When the last of a request's attempts is being served, so those before it were at fault."""
        for attempt in attempts[:-1]:
            self._judge_server_error(attempt, now_s, at_fault=True)

    def judge_request(self, attempts: list[Attempt], now_s: float) -> None:
        """When it closes. A worker that was the only one tried gets no benefit of the doubt."""
        for attempt in attempts:
            self._judge_server_error(attempt, now_s, at_fault=len(attempts) == 1)

    def _judge_server_error(self, attempt: Attempt, now_s: float, *, at_fault: bool) -> None:
        if attempt.judged or attempt.facts is None:
            return
        attempt.judged = True
        if at_fault:
            self._record_failure(attempt, attempt.facts.problem or "", now_s)
        else:
            self._breakers.dismiss(attempt.active)

    def _silent_fault(self, attempt: Attempt, facts: Facts, now_s: float) -> str | None:
        """A worker can be at fault without failing the request."""
        if facts.status is None and not attempt.was_served and hung(attempt.active, now_s):
            return "clients give up before it answers"
        peers = attempt.route.workers if attempt.route else self._placer.workers
        if facts.paced and is_latency_outlier(attempt.active, facts.usage.output_tokens or 0, peers, now_s):
            return "it generates far slower than the other workers"
        return None

    def _record_failure(self, attempt: Attempt, problem: str, now_s: float) -> None:
        if self._breakers.fail(attempt.active, problem, now_s):
            self._reports.report_ejected(attempt.worker, problem)


def _count_for_gates(attempt: Attempt, facts: Facts, *, failed: bool) -> None:
    """A client's own mistake or departure counts for nothing."""
    active, sample = attempt.active, attempt.sample
    if not (attempt.route and sample):
        return
    metrics = attempt.route.canary_metrics(sample)
    if failed:
        metrics.count_error()
    elif active.first_token_s is not None:
        prompt_tokens = facts.usage.prompt_tokens
        cached_tokens = facts.usage.cached_tokens
        if cached_tokens is None and attempt.worker.kv_cache.confirms(active.request):
            prompt_tokens = active.request.tokens
            cached_tokens = active.match.confirmed_tokens  # as its feed listed
        kind = sample.kind if active.request.prompts else None
        metrics.count(kind, active.first_token_s - active.sent_s, prompt_tokens, cached_tokens)
