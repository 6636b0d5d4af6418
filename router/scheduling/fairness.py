"""Shares the workers between tenants, and between one tenant's priority classes, while requests are held."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from operator import attrgetter

from .queue_entry import QueueEntry
from .request import Priority
from .waiting import LaneKey, Waiting
from .worker_view import WorkerView

HIGHER_CLASS_TURNS = 3  # for each turn of a lower class, however long that one has waited
LONG_BEFORE_S = 5.0

_BY_DUE = attrgetter("due_s")


class Fairness:
    """Orders the held requests, and keeps the room that one waits for from those that must not pass it.

    `running` is a live count of each tenant's requests, held ones included.
    """

    def __init__(self, waiting: Waiting, running: Mapping[str, int]) -> None:
        self._waiting = waiting
        self._running = running
        self._lightest: dict[WorkerView, tuple[int, str]] = {}  # the lowest rank that waits for each, and its tenant
        self._highest_class: dict[tuple[WorkerView, str], Priority] = {}  # that waits for each, by tenant

    def rank_arrival(self, entry: QueueEntry) -> None:
        entry.tenant_rank = self._running.get(entry.tenant, 0)

    def in_order(self, entries: list[QueueEntry]) -> list[QueueEntry]:
        """The tenant with the fewest requests on workers goes next. Equal ones take turns."""
        tenants = self._waiting.tenants
        by_tenant: defaultdict[str, list[QueueEntry]] = defaultdict(list)
        for entry in sorted(entries, key=_BY_DUE):
            by_tenant[entry.tenant].append(entry)
        ordered = []
        for name, own in by_tenant.items():
            tenant = tenants[name]
            on_workers = max(0, self._running.get(name, 0) - tenant.count)
            turns = _by_class(own, tenant.higher_turns) if len(tenant.by_class) > 1 else own
            for rank, entry in enumerate(turns, on_workers + 1):
                entry.tenant_rank = rank
                ordered.append(entry)
        if len(by_tenant) > 1:
            ordered.sort(key=lambda entry: (entry.tenant_rank, max(entry.due_s, tenants[entry.tenant].served_s)))
        _mark_overtakers(ordered)
        return ordered

    def note_turn(self, entry: QueueEntry, now_s: float) -> None:
        """The request is being sent."""
        tenant = self._waiting.tenants.get(entry.tenant)
        if tenant is None:
            return
        tenant.served_s = now_s
        worker = entry.candidate.worker
        classes = [each for each in tenant.by_class if self._waiting.has_lane(LaneKey(worker, entry.tenant, each))]
        if any(each < entry.priority for each in classes):
            tenant.higher_turns = 0
        elif any(each > entry.priority for each in classes):
            tenant.higher_turns += 1

    def keep_room(self, entry: QueueEntry) -> None:
        """Until `clear`, busier tenants and this tenant's lower classes may not have the entry's worker."""
        worker = entry.candidate.worker
        lightest = self._lightest.get(worker)
        if lightest is None or entry.tenant_rank < lightest[0]:
            self._lightest[worker] = entry.tenant_rank, entry.tenant
        key = worker, entry.tenant
        if entry.priority <= self._highest_class.get(key, entry.priority):
            self._highest_class[key] = entry.priority

    def allows(self, entry: QueueEntry, worker: WorkerView) -> bool:
        lightest = self._lightest.get(worker)
        if lightest is None:
            return True
        rank, tenant = lightest
        if tenant != entry.tenant and rank < entry.tenant_rank:
            return False
        return entry.priority <= self._highest_class.get((worker, entry.tenant), entry.priority)

    def clear(self) -> None:
        self._lightest.clear()
        self._highest_class.clear()


def _by_class(entries: list[QueueEntry], higher_turns: int) -> Iterator[QueueEntry]:
    """`entries` are the most due first. A backlog in a low class ages, and must still not shut out a higher one."""
    lines = [deque(entry for entry in entries if entry.priority == priority) for priority in Priority]
    while lines := [line for line in lines if line]:
        line = min(lines, key=lambda each: each[0].due_s) if higher_turns >= HIGHER_CLASS_TURNS else lines[0]
        higher_turns = higher_turns + 1 if line is lines[0] else 0
        yield line.popleft()


def _mark_overtakers(ordered: list[QueueEntry]) -> None:
    earliest_due_s = math.inf
    for entry in reversed(ordered):
        entry.overtakes = entry.due_s - earliest_due_s > LONG_BEFORE_S
        if entry.due_s < earliest_due_s:
            earliest_due_s = entry.due_s
