"""A router in the simulator: the dispatcher that ships, on the simulator's clock."""

import math
from collections.abc import Callable

from ...config.schema import SplitMode
from ...dispatch.dispatcher import Dispatcher
from ...scheduling.disaggregation import Prefillers
from ...scheduling.placer import Placer
from ...scheduling.replicas import Report
from ...scheduling.tenants import Tenants
from ...scheduling.worker_view import WorkerView
from ...telemetry.request_log import RequestLog
from .clock import Clock


class SimulatedRouter:
    """One router replica. It is also its dispatcher's `Workers`: one model, whose workers never fail.

    `share` takes its load reports to the other routers, if there are any.
    """

    def __init__(self, clock: Clock, placer: Placer, share: Callable[["SimulatedRouter", Report], None] | None) -> None:
        self.placer = placer
        self.views: dict[str, WorkerView] = {}
        self.drained: dict[str, WorkerView] = {}  # they finish what they have, and peers can copy from them
        self.prefill_pool: Prefillers | None = None
        self._candidates: list[WorkerView] = []
        self.dispatcher = Dispatcher(self, placer, Tenants(), RequestLog(placer, compares_prompts=False))
        self._queue = self.dispatcher.queue
        self._clock = clock
        self._share = share
        self._tick_s = math.inf

    def regroup(self, prefill_workers: int, mode: SplitMode) -> None:
        """After `views` has changed. The first of them only prefill."""
        views = list(self.views.values())
        self.placer.set_workers(views, list(self.drained.values()))
        self._candidates = views[prefill_workers:]
        self.prefill_pool = Prefillers(views[:prefill_workers], mode) if prefill_workers else None

    def candidates(self, model: str | None) -> list[WorkerView]:
        return self._candidates

    def prefillers(self, model: str | None) -> Prefillers | None:
        return self.prefill_pool

    def route(self, model: str | None) -> None:
        return None

    def known_name(self, model: str | None) -> None:
        return None

    def is_unready(self, worker_id: str) -> bool:
        return False

    def report_unreachable(self, worker: WorkerView, problem: str) -> None:
        raise AssertionError("a simulated worker is always reached")

    def report_ejected(self, worker: WorkerView, problem: str) -> None:
        """Nothing to do, since a simulation has no rollout."""

    def changed(self) -> None:
        """A worker may have room now."""
        if self._queue:
            self._queue.release(self._clock.now_s)
        self.settle()

    def settle(self) -> None:
        """Sets the queue's timer, and publishes the load to the other routers."""
        due_s = self._queue.next_release_s(self._clock.now_s)
        if self._queue and due_s < self._tick_s:
            self._tick_s = due_s
            self._clock.at(due_s, self._tick)
        if self._share:
            report = self.placer.replicas.report(self._clock.now_s)
            if report:
                self._share(self, report)

    def apply_report(self, report: Report) -> None:
        self.placer.replicas.apply(report, self._clock.now_s)
        self.changed()

    def _tick(self) -> None:
        if self._clock.now_s == self._tick_s:
            self._tick_s = math.inf
            self.changed()
