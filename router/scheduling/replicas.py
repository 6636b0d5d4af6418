"""What routers tell each other of their load. Whoever carries the reports owns the I/O."""

import math
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from worker.protocol.feed import MAX_COUNT, Count

from .pause_clocks import PauseClocks, PauseReport
from .peer_load import Share
from .quotas import TokenQuotas
from .request_pins import RequestPinReport, SharedRequestPins
from .residents import ResidentReport, Residents
from .warmings import WarmingReport, Warmings, WarmKey
from .worker_view import WorkerView

REPLICAS_VERSION = 1
HEARTBEAT_S = 1.0
LAPSE_S = 3.5

SpentTokens = Annotated[int, Meta(ge=-MAX_COUNT, le=MAX_COUNT)]


class Paused(Struct, array_like=True, frozen=True):
    """The conversations that one router keeps from one worker, and the cache that they would need."""

    conversations: Count = 0
    tokens: Count = 0


class Report(Struct):
    """One router's load on the workers."""

    router_id: str
    shares: dict[str, Share]  # by worker id
    complete: bool  # whether the workers that it leaves out have none of this router's load
    version: int = REPLICAS_VERSION
    sources: list[int] = []  # in a complete one: digests of where the router finds its workers
    warmed: list[WarmingReport] = []  # the pins that it has sent to stock engines since its last report
    warming: list[WarmKey] = []  # in a complete one: those that it is sending now
    residents: list[ResidentReport] | None = None  # changes since its last report; None from a router without admission
    pauses: list[PauseReport] = []
    paused: dict[str, Paused] = {}  # by worker id
    spent: dict[str, SpentTokens] = {}  # by each tenant that has a quota, since its last report
    quota_levels: dict[str, Count] = {}  # in a complete one: what each tenant's bucket lacks
    request_pins: list[RequestPinReport] = []  # in a complete one: those that it keeps warm
    unpinned: list[str] = []  # the request pins that an operator has removed there since its last report
    settled_holds: list[str] = []  # the holds for new weights under which it has nothing running


class Replicas:
    """This router's view of the others. `on_change` is called when it has something to tell them."""

    def __init__(self, router_id: str, on_change: Callable[[], None] = lambda: None) -> None:
        self.id = router_id
        self.replica_index = 0  # its place among the routers, in an order that they all agree on
        self.warmings = Warmings(router_id, on_change)
        self.residents = Residents(on_change)
        self.pause_clocks = PauseClocks(on_change)
        self.quotas = TokenQuotas(on_change)
        self.request_pins = SharedRequestPins(on_change)
        # By router, and then by worker id. A router without admission has no entry.
        self.paused: dict[str, dict[str, Paused]] = {router_id: {}}
        self._settled_holds: dict[str, list[str]] = {router_id: []}  # by router
        self._on_change = on_change
        self._changed: dict[WorkerView, None] = {}  # since the last report
        self.workers: dict[str, WorkerView] = {}
        self._reported_s: dict[str, float] = {}
        self._reserved_s: dict[WorkerView, float] = {}
        self._complete_due_s = 0.0
        self._listening_since_s = math.inf
        self._listened_s = math.inf  # without a break; for ever, where nothing carries reports

    def __len__(self) -> int:
        """The routers that share load, this one included."""
        return 1 + len(self._reported_s)

    def __contains__(self, router_id: str) -> bool:
        return router_id == self.id or router_id in self._reported_s

    @property
    def is_alone(self) -> bool | None:
        """None while other routers may be running unheard: silence counts only while reports can be received."""
        if self._reported_s:
            return False
        return True if self._listened_s >= LAPSE_S else None

    @property
    def knows_all_residents(self) -> bool:
        """A router that admits by what it alone has sent would only make its own clients wait."""
        return self.is_alone is not None and self._reported_s.keys() <= self.paused.keys()

    def note_listening(self, now_s: float) -> None:
        """The reports up to now have been applied."""
        self._listening_since_s = min(self._listening_since_s, now_s)
        self._listened_s = now_s - self._listening_since_s

    def note_not_listening(self) -> None:
        self._listening_since_s = math.inf
        self._listened_s = 0.0

    def set_workers(self, workers: list[WorkerView]) -> None:
        self.workers = {worker.id: worker for worker in workers}
        self.residents.set_workers(workers)
        self._changed = {worker: None for worker in workers if worker in self._changed}

    def note_change(self, worker: WorkerView) -> None:
        if self._reported_s:
            self._changed[worker] = None
        self._on_change()

    def count_paused(self, worker_id: str, conversations: int, tokens: int) -> None:
        """Adds to this router's counts, or with negative numbers takes from them."""
        own = self.paused[self.id]
        before = own.pop(worker_id, Paused())
        if left := before.conversations + conversations:
            own[worker_id] = Paused(left, before.tokens + tokens)

    def note_settled_holds(self, hold_ids: list[str]) -> None:
        if hold_ids != self._settled_holds[self.id]:
            self._settled_holds[self.id] = hold_ids
            self._complete_due_s = 0.0
            self._on_change()

    def unsettled_routers(self, hold_id: str) -> list[str]:
        return [each for each in (self.id, *self._reported_s) if hold_id not in self._settled_holds.get(each, ())]

    def note_reserved(self, reserved_s: dict[WorkerView, float]) -> None:
        for worker, _ in reserved_s.items() ^ self._reserved_s.items():
            self.note_change(worker)
        self._reserved_s = dict(reserved_s)

    def report(self, now_s: float) -> Report | None:
        """What has changed since the last report, and everything once a second."""
        self.lapse(now_s)
        complete = now_s >= self._complete_due_s
        if complete:
            self._complete_due_s = now_s + HEARTBEAT_S
        busy = (worker for worker in self.workers.values() if worker.in_flight or worker in self._reserved_s)
        shares = {worker.id: self._share(worker, now_s) for worker in (busy if complete else self._changed)}
        self._changed.clear()
        warmed = self.warmings.take_reports(now_s)
        residents = self.residents.take_reports()
        pauses = self.pause_clocks.take_reports(now_s)
        spent = self.quotas.take_spent()
        unpinned = self.request_pins.take_unpinned()
        if not (complete or shares or warmed or residents or pauses or spent or unpinned):
            return None
        return Report(
            self.id,
            shares,
            complete,
            warmed=warmed,
            warming=sorted(self.warmings.running if complete else ()),
            residents=residents,
            pauses=pauses,
            paused=dict(self.paused[self.id]),
            spent=spent,
            quota_levels=self.quotas.levels(now_s) if complete else {},
            request_pins=self.request_pins.reports(now_s) if complete else [],
            unpinned=unpinned,
            settled_holds=self._settled_holds[self.id],
        )

    def apply(self, report: Report, now_s: float) -> None:
        if report.router_id == self.id:
            return
        is_new = report.router_id not in self._reported_s
        self._reported_s[report.router_id] = now_s
        if is_new:
            self._complete_due_s = now_s  # so that it learns of this router at once
            self.warmings.report_all_again()
            self._note_index()
        self._settled_holds[report.router_id] = report.settled_holds
        if report.residents is not None:
            self.paused[report.router_id] = report.paused
        for resident in report.residents or ():
            self.residents.apply(resident, self.workers.get(resident.worker_id), now_s)
        for pause in report.pauses:
            self.pause_clocks.apply(pause, now_s)
        for warmed in report.warmed:
            self.warmings.apply(report.router_id, warmed, now_s)
        self.quotas.apply(report.spent, report.quota_levels, now_s)
        self.request_pins.drop(report.unpinned)
        if report.complete:
            self.warmings.note_running_at(report.router_id, report.warming)
            self.request_pins.of_peers[report.router_id] = report.request_pins
        for worker_id in self.workers if report.complete else report.shares:
            if worker := self.workers.get(worker_id):
                worker.note_peer(report.router_id, report.shares.get(worker_id), now_s)

    def _share(self, worker: WorkerView, now_s: float) -> Share:
        share = worker.share(now_s)
        share.overdue_s = now_s - self._reserved_s.get(worker, now_s)
        return share

    def lapse(self, now_s: float) -> None:
        for router_id in [each for each, reported_s in self._reported_s.items() if now_s - reported_s > LAPSE_S]:
            del self._reported_s[router_id]
            self.paused.pop(router_id, None)
            self._settled_holds.pop(router_id, None)
            self.request_pins.of_peers.pop(router_id, None)
            self.warmings.note_running_at(router_id, [])
            for worker in self.workers.values():
                worker.note_peer(router_id, None, now_s)
            self._note_index()

    def _note_index(self) -> None:
        for part in (self.residents, self.pause_clocks, self.quotas, self.request_pins):
            part.is_shared = bool(self._reported_s)
        self.replica_index = sum(router_id < self.id for router_id in self._reported_s)
