"""The dispatcher's core. It is synchronous and is told the time, so the simulator runs the life cycle that ships."""

from collections.abc import Callable, Sequence
from typing import Protocol

from worker.protocol.errors import RequestError

from ..config.access import Access
from ..config.limits import QueueLimits, SessionRules
from ..fleet.route import Route
from ..scheduling.disaggregation import Prefillers
from ..scheduling.placer import Decision, Placer
from ..scheduling.queue import HoldQueue
from ..scheduling.request import TokenizedRequest
from ..scheduling.retries import RetryBudget
from ..scheduling.tenants import Tenants
from ..scheduling.worker_view import WorkerView
from ..telemetry.request_log import Record, RequestLog
from .attempt import Observer
from .contract import Arrival, Ending
from .request import Request
from .restrictions import Restrictions
from .splitting import Splitting
from .verdicts import FaultReports, Verdicts


class Workers(FaultReports, Protocol):
    """The fleet, as far as the dispatcher needs it: a live one, or the simulator's."""

    def candidates(self, model: str | None) -> list[WorkerView]:
        """Those that may take a request for `model`. Raises RequestError if there are none."""

    def prefillers(self, model: str | None) -> Prefillers | None:
        """The ready prefill workers. None unless the model has prefill pools."""

    def route(self, model: str | None) -> Route | None: ...

    def known_name(self, model: str | None) -> str | None:
        """The name under which a request for `model` is counted, if the fleet serves that."""

    def is_unready(self, worker_id: str) -> bool:
        """Whether it belongs to the fleet, and takes no requests now."""


class Dispatcher:
    """Opens requests. Each `Request` then gives its attempts, and is closed once."""

    def __init__(
        self,
        workers: Workers,
        placer: Placer,
        tenants: Tenants,
        log: RequestLog,
        observers: Sequence[Observer] = (),
        alias_of: Callable[[str], str] = str,
        worker_admin_token: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`alias_of` gives the name by which tenants know a worker. The token signs orders to copy."""
        self.queue = HoldQueue(placer, QueueLimits(), tenants.running)
        self.retries = RetryBudget()
        self.workers = workers
        self.placer = placer
        self.tenants = tenants
        self.log = log
        self.observers = observers
        self.alias_of = alias_of
        self.worker_admin_token = worker_admin_token
        self.verdicts = Verdicts(placer, workers)

    def configure(self, access: Access, max_requests: int, queue: QueueLimits, sessions: SessionRules) -> None:
        self.tenants.configure(access, max_requests)
        self.queue.configure(queue)
        self.placer.sessions.configure(sessions)

    def open(self, arrival: Arrival, now_s: float) -> Request:
        """Raises RequestError for a request that is over a limit, and has then logged it."""
        tenant = arrival.caller.tenant
        record = Record(arrival.id, arrival.path, None, arrival.arrival_s, tenant, arrival.trace)
        self.log.open(record)
        try:
            self.tenants.enter(tenant, now_s)
        except RequestError as error:
            ending = Ending.of_error(error)
            record.outcome, record.status, record.error = ending.outcome, ending.status, ending.error
            record.rate_limited = error.status == 429
            self.log.close(record, None, now_s)
            raise
        request = Request(self, arrival.caller, record, arrival.takes_two_legs)
        if arrival.endpoints is not None:
            request.restrictions = Restrictions(endpoints=arrival.endpoints)
        return request

    def explain(self, tokenized: TokenizedRequest, path: str, only_id: str | None, now_s: float) -> Decision:
        """Where a request would go now, with every worker scored. It reserves nothing."""
        model = tokenized.traits.model
        workers = self.workers.candidates(model)
        route = self.workers.route(model)
        prefillers = self.workers.prefillers(model)
        if only_id is not None:
            workers = [
                worker for worker in (*workers, *(prefillers.workers if prefillers else ())) if worker.id == only_id
            ]
            if not workers:
                raise RequestError(f"no ready worker for this model has the id {only_id!r}", status=404, param="worker")
            return self.placer.decide(
                tokenized, workers[:1], now_s, split=route.split if route else None, score_all=True
            )
        if route and route.lengths_differ:
            workers = route.fitting(workers, tokenized)
        if prefillers:
            splitting = Splitting(path, True, self.placer.breakers)
            prefillers = splitting.prefillers(prefillers, tokenized, (), now_s)
            workers = splitting.servers(workers, prefillers, tokenized)
        workers = self.placer.breakers.admitted(workers, now_s)
        split = route.split if route else None
        return self.placer.decide(tokenized, workers, now_s, split=split, prefillers=prefillers, score_all=True)
