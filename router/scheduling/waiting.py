"""The held requests, indexed so that no operation has to visit them all."""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from .queue_entry import QueueEntry
from .request import Priority
from .worker_view import WorkerView


class LaneKey(NamedTuple):
    """What the requests of one lane have in common."""

    worker: WorkerView
    tenant: str
    priority: Priority
    stranded: bool = False


class _Filed(NamedTuple):
    """An entry as it was when it joined its lane. These sort by due time, and then by arrival."""

    due_s: float
    number: int
    work: float
    key: LaneKey
    entry: QueueEntry


class _Lane:
    """Requests between which fairness makes no difference, the most due first."""

    def __init__(self) -> None:
        self.filed: list[_Filed] = []
        self.work = 0.0


class Front(NamedTuple):
    """The start of one lane, and the prefill of the requests behind it."""

    key: LaneKey
    entries: list[QueueEntry]
    rest_work: float | None  # None if there are none


class WaitingTenant:
    """One tenant's held requests, and its turns. It exists for as long as the tenant has any."""

    def __init__(self) -> None:
        self.by_class: dict[Priority, OrderedDict[QueueEntry, None]] = {}  # in order of arrival
        self.count = 0
        self.served_s = float("-inf")  # when it last had a turn
        self.higher_turns = 0  # how often a higher class has gone first, since a lower one last did


class Waiting:
    """Keeps each held request three ways: by arrival, in its lane, and with its tenant."""

    def __init__(self) -> None:
        self.tenants: dict[str, WaitingTenant] = {}
        self._filed: OrderedDict[QueueEntry, _Filed] = OrderedDict()  # in order of arrival
        self._lanes: dict[LaneKey, _Lane] = {}
        self._tenants_by_count: dict[int, OrderedDict[WaitingTenant, None]] = {}
        self._largest_count = 0
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._filed)

    def __contains__(self, entry: QueueEntry) -> bool:
        return entry in self._filed

    def oldest(self) -> QueueEntry:
        return next(iter(self._filed))

    def first_to_drop(self) -> QueueEntry:
        """The newest request of the lowest class, of the tenant that has the most waiting."""
        tenant = next(reversed(self._tenants_by_count[self._largest_count]))
        return next(reversed(tenant.by_class[max(tenant.by_class)]))

    def count_workers(self) -> int:
        """How many have a request waiting for them."""
        return len({key.worker for key in self._lanes})

    def has_lane(self, key: LaneKey) -> bool:
        return key in self._lanes

    def is_in_lane(self, entry: QueueEntry, key: LaneKey) -> bool:
        return entry in self._filed and self._filed[entry].key == key

    def fronts(self, shown: Callable[[QueueEntry], int]) -> list[Front]:
        """`shown` gives the length of a front from its lane's first request."""
        fronts = []
        for key, lane in self._lanes.items():
            length = shown(lane.filed[0].entry)
            first = lane.filed[:length]
            rest_work = lane.work - sum(each.work for each in first) if len(lane.filed) > length else None
            fronts.append(Front(key, [each.entry for each in first], rest_work))
        return fronts

    def put(self, entry: QueueEntry) -> None:
        """Adds the entry, or moves it to where its worker and due time now put it."""
        if before := self._filed.get(entry):
            self._leave_lane(before)
        else:
            self._join_tenant(entry)
        key = LaneKey(entry.candidate.worker, entry.tenant, entry.priority, entry.stranded_s is not None)
        number = before.number if before else next(self._numbers)
        filed = self._filed[entry] = _Filed(entry.due_s, number, entry.candidate.match.work, key, entry)
        if key not in self._lanes:
            self._lanes[key] = _Lane()
        lane = self._lanes[key]
        insort(lane.filed, filed)
        lane.work += filed.work

    def discard(self, entry: QueueEntry) -> None:
        if filed := self._filed.pop(entry, None):
            self._leave_lane(filed)
            self._leave_tenant(entry)

    def _leave_lane(self, filed: _Filed) -> None:
        lane = self._lanes[filed.key]
        del lane.filed[bisect_left(lane.filed, filed)]
        lane.work -= filed.work
        if not lane.filed:
            del self._lanes[filed.key]

    def _join_tenant(self, entry: QueueEntry) -> None:
        if entry.tenant not in self.tenants:
            self.tenants[entry.tenant] = WaitingTenant()
        tenant = self.tenants[entry.tenant]
        tenant.by_class.setdefault(entry.priority, OrderedDict())[entry] = None
        self._recount(tenant, tenant.count + 1)

    def _leave_tenant(self, entry: QueueEntry) -> None:
        tenant = self.tenants[entry.tenant]
        del tenant.by_class[entry.priority][entry]
        if not tenant.by_class[entry.priority]:
            del tenant.by_class[entry.priority]
        self._recount(tenant, tenant.count - 1)
        if not tenant.count:
            del self.tenants[entry.tenant]

    def _recount(self, tenant: WaitingTenant, count: int) -> None:
        """A count changes by one, so the largest is either as it was or this one."""
        by_count = self._tenants_by_count
        if tenant.count:
            del by_count[tenant.count][tenant]
            if not by_count[tenant.count]:
                del by_count[tenant.count]
        tenant.count = count
        if count:
            by_count.setdefault(count, OrderedDict())[tenant] = None
        if count > self._largest_count or self._largest_count not in by_count:
            self._largest_count = count
