"""One request, from its arrival to its end, over as many workers as it takes. Retries are decided here."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from worker.protocol.errors import RequestError

from ..fleet.route import Route
from ..scheduling.disaggregation import Prefillers
from ..scheduling.queue import Placed, QueueEntry
from ..scheduling.request import TokenizedRequest
from ..scheduling.tenants import Caller
from ..scheduling.worker_view import RANK_HEADER, WorkerView
from ..telemetry.request_log import UNSERVED, Record
from .attempt import Attempt
from .charges import charge_of
from .contract import MAX_ERROR_CHARS, AbortedError, Breakage, Ending, Facts, NoRetryError
from .restrictions import Restrictions, home_unready
from .retry_rule import RetryRule
from .splitting import Splitting

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

Settle = Callable[[Attempt | RequestError], None]


class HeldError(RequestError):
    """The model is held for new weights. Its caller waits for the release, and asks for the attempt again."""

    def __init__(self, route: Route) -> None:
        super().__init__("the model is held", status=409)
        self.route = route


class Request:
    """`next` gives its attempts one after another, and `close` ends it."""

    __slots__ = (
        "_aborts",
        "_attempts",
        "_dispatcher",
        "_entry",
        "_queued_s",
        "_retry_rule",
        "_route",
        "_splitting",
        "_taken_tokens",
        "_takes_two_legs",
        "caller",
        "record",
        "restrictions",
    )

    def __init__(self, dispatcher: "Dispatcher", caller: Caller, record: Record, takes_two_legs: bool) -> None:
        self._takes_two_legs = takes_two_legs
        self._splitting: Splitting | None = None  # if its model has prefill pools
        self.caller = caller
        self.record = record
        self.restrictions: Restrictions | None = None
        self._dispatcher = dispatcher
        self._route: Route | None = None
        self._aborts = 0  # its route's, when it was let in
        self._attempts: list[Attempt] = []
        self._retry_rule: RetryRule | None = None  # made when an attempt fails
        self._entry: QueueEntry | None = None  # while it is in the queue
        self._queued_s = 0.0
        self._taken_tokens: int | None = None  # from its tenant's quota, once it has been let in

    def describe(self, tokenized: TokenizedRequest) -> None:
        """Notes what the body said, so that the log has it even if the request is refused."""
        traits, record = tokenized.traits, self.record
        record.model = traits.model and traits.model[:256]
        record.known_model = self._dispatcher.workers.known_name(traits.model)
        record.priority = traits.priority
        record.streamed = traits.streamed
        record.rendered = tokenized.rendered
        record.max_tokens = traits.max_tokens
        record.names_session = traits.session is not None and not traits.strict

    def let_in(self, tokenized: TokenizedRequest, now_s: float) -> None:
        """Takes the prompt from its tenant's quota, once. Raises RequestError if that has too little left."""
        if self._taken_tokens is not None:
            return
        dispatcher, tenant = self._dispatcher, self.caller.tenant
        self.describe(tokenized)
        if tenant:
            try:
                dispatcher.tenants.quotas.take(tenant, tokenized.tokens, now_s)
            except RequestError as error:
                self.record.rate_limited = True
                error.headers = dispatcher.tenants.limit_headers(tenant, now_s) | error.headers
                raise
        self._taken_tokens = tokenized.tokens
        self._route = dispatcher.workers.route(tokenized.traits.model)
        if self._route:
            self._route.open_requests += 1
            self._aborts = self._route.aborts

    def check_hold(self) -> None:
        """Raises AbortedError or HeldError. A stream that has begun must not go on with other weights."""
        route = self._route
        if self._is_aborted:
            raise AbortedError
        if route and route.weights.hold:
            raise AbortedError if any(attempt.has_output for attempt in self._attempts) else HeldError(route)

    def next(self, tokenized: TokenizedRequest, settle: Settle, now_s: float) -> None:
        """Calls `settle` once, now or from the queue: with an attempt whose load is reserved, or the final error."""
        dispatcher = self._dispatcher
        if not self._attempts:
            try:
                self.let_in(tokenized, now_s)
            except RequestError as error:
                settle(error)
                return
            dispatcher.retries.earn()
            if dispatcher.workers.prefillers(tokenized.traits.model):
                self._prepare_to_split()
        elif refusal := self._refuse_retry(tokenized, now_s):
            settle(refusal)
            return
        self.join_queue(tokenized, settle, now_s)

    def join_queue(self, tokenized: TokenizedRequest, settle: Settle, now_s: float) -> None:
        """As `next` does. Call it again after a HeldError."""
        self._entry = QueueEntry(
            tokenized,
            tokenized.traits.priority,
            partial(self._candidates, tokenized),
            partial(self._leave_queue, settle),
            self._route.split if self._route else None,
            may_pause=not (self._attempts or self._splitting),
            request_id=self.record.id,
            prefillers=partial(self._prefillers, tokenized) if self._splitting else None,
        )
        self._queued_s = now_s
        self._dispatcher.queue.submit(self._entry, now_s)

    def close(self, ending: Ending, now_s: float) -> None:
        dispatcher, record = self._dispatcher, self.record
        if self._entry:
            dispatcher.queue.withdraw(self._entry, now_s)
            self._note_wait(self._entry, now_s)
        last = self._attempts[-1] if self._attempts else None
        dispatcher.tenants.leave(self.caller.tenant)
        if last and last.facts is None:
            last.end(Facts(), now_s)
        was_denied_retry = self._retry_rule is not None and self._retry_rule.was_denied
        dispatcher.verdicts.judge_request(self._attempts, was_denied_retry, now_s)
        record.charge = charge = charge_of(self._attempts, ending.outcome)
        if self._route:
            self._route.open_requests -= 1
        if self.caller.tenant and self._taken_tokens is not None:
            owed_tokens = charge.prompt_tokens + charge.output_tokens - self._taken_tokens
            dispatcher.tenants.quotas.spend(self.caller.tenant, owed_tokens, now_s)
        record.own_fault = ending.own_fault
        record.outcome = ending.outcome
        record.status = ending.status
        record.resumed = ending.resumed
        if ending.outcome in UNSERVED:
            record.error = _error_of(ending, last)
        dispatcher.log.close(record, last.facts.usage if last and last.facts else None, now_s)
        self._attempts.clear()  # each refers to this list, and the collector is slow to find cycles

    @property
    def _is_aborted(self) -> bool:
        return self._route is not None and self._route.aborts != self._aborts

    def _leave_queue(self, settle: Settle, outcome: Placed | RequestError, now_s: float) -> None:
        assert self._entry is not None
        tokenized = self._entry.request
        self._note_wait(self._entry, now_s)
        if isinstance(outcome, RequestError):
            settle(outcome)
            return
        dispatcher, caller = self._dispatcher, self.caller
        limit_headers = dispatcher.tenants.limit_headers(caller.tenant, now_s) if caller.tenant else None
        attempt = Attempt(
            dispatcher, outcome, tokenized, caller, self.record, self._route, self._attempts, limit_headers
        )
        self._attempts.append(attempt)
        if attempt.prefill:
            self.record.split = "split"
        attempt.begin(now_s)
        settle(attempt)

    def _note_wait(self, entry: QueueEntry, now_s: float) -> None:
        self.record.held_s += now_s - self._queued_s
        self.record.paused_s += entry.paused_s
        self._entry = None

    def _refuse_retry(self, tokenized: TokenizedRequest, now_s: float) -> RequestError | None:
        """The final error, unless the request may go to another worker after its last attempt."""
        dispatcher, last = self._dispatcher, self._attempts[-1]
        assert last.facts is not None, "the last attempt must have ended"
        if self._is_aborted:
            return AbortedError()
        if last.falls_back and self._splitting:
            self._splitting.has_fallen_back = True
            self.record.split = "fallback"
            self.record.failed_on += [last.worker.id] * bool(last.problem)
            return None
        try:
            untried = self._untried(tokenized, now_s)
        except RequestError:
            untried = []
        self._retry_rule = self._retry_rule or RetryRule(dispatcher.retries, dispatcher.placer.breakers)
        may_retry = self._retry_rule.allows(last, untried, now_s)
        if may_retry or last.facts.breakage:
            self.record.failed_on.append(last.worker.id)
        if may_retry:
            return None
        statuses = {attempt.facts.status for attempt in self._attempts if attempt.facts}
        if tokenized.traits.stored.named and last.facts.status == 404 and statuses != {404}:
            return home_unready()  # a worker that did not answer may have it
        return _final_error(len(self._attempts), last.facts.breakage, tokenized)

    def _candidates(self, tokenized: TokenizedRequest, now_s: float) -> list[WorkerView]:
        """The queue asks for these each time that it considers the request."""
        self.check_hold()
        workers = self._untried(tokenized, now_s)
        if not workers:
            raise _final_error(len(self._attempts), None, tokenized)
        if rank := tokenized.traits.rank:
            workers = [each for each in workers if each.headers.get(RANK_HEADER, rank) == rank] or workers
        breakers = self._dispatcher.placer.breakers
        workers = breakers.admitted(workers, now_s)
        return breakers.least_failing(workers) if self._attempts else workers

    def _prepare_to_split(self) -> None:
        salted_path = self.restrictions.salted_path if self.restrictions else None
        breakers = self._dispatcher.placer.breakers
        self._splitting = Splitting(self.record.path, self._takes_two_legs, breakers, salted_path)
        self.record.split = "unsplit"

    def _prefillers(self, tokenized: TokenizedRequest, now_s: float) -> Prefillers:
        assert self._splitting is not None
        ready = self._dispatcher.workers.prefillers(tokenized.traits.model) or Prefillers([])
        return self._splitting.prefillers(ready, tokenized, [attempt.worker for attempt in self._attempts], now_s)

    def _untried(self, tokenized: TokenizedRequest, now_s: float) -> list[WorkerView]:
        fleet, route = self._dispatcher.workers, self._route
        workers = fleet.candidates(tokenized.traits.model)
        tried = [attempt.worker.id for attempt in self._attempts]  # one that has left and joined again has a new view
        if self._splitting and all(worker.id in tried for worker in workers):
            workers = self._splitting.last_resort(fleet.prefillers(tokenized.traits.model)) or workers
        if self.restrictions:
            workers = self.restrictions.allowed(workers, fleet.is_unready)
        if route and route.lengths_differ and not tokenized.traits.strict:
            workers = route.fitting(workers, tokenized)
        if self._splitting:
            workers = self._splitting.servers(workers, self._prefillers(tokenized, now_s), tokenized)
        if not self._attempts:
            return workers
        workers = [worker for worker in workers if worker.id not in tried]
        if begun := next((attempt for attempt in self._attempts if attempt.has_output), None):  # its stream is resumed
            workers = [worker for worker in workers if worker.weights_version == begun.legs[-1].weights_version]
        # What fails on a new pool is retried on the proven ones.
        if route and route.role_of(self._attempts[-1].worker) == "new":
            return [worker for worker in workers if route.role_of(worker) != "new"] or workers
        return workers


def _error_of(ending: Ending, last: Attempt | None) -> str:
    """A worker's own message is left out, since it may quote the prompt."""
    of_worker = None
    if last and last.facts and (last.problem or not ending.error):
        of_worker = f"{last.worker.id}: {(last.problem or f'HTTP {last.facts.status}')[:MAX_ERROR_CHARS]}"
    return "; ".join(filter(None, (ending.error, of_worker)))


def _final_error(workers: int, breakage: Breakage | None, tokenized: TokenizedRequest) -> NoRetryError:
    """A client is not told the workers' addresses."""
    message = f"the request failed on {workers} worker(s)"
    if breakage is None:
        return NoRetryError(message, status=502, code="worker_failed")
    if breakage.timed_out:
        error = NoRetryError(f"{message}; on the last, it timed out", status=504, code="worker_timeout")
    else:
        summary = "it was unreachable" if breakage.unreachable else "it broke off"
        error = NoRetryError(f"{message}; on the last, {summary}", status=502, code="worker_failed")
    if tokenized.traits.stored.starts_job:
        error.message += "; the job may have started, so it was not sent again"
    return error
