"""Which router has last sent each pin to each engine that cannot pin, so that the fleet sends it about once."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from worker.protocol.feed import Count, Seconds

KEPT_S = 60.0
TIE_S = 1.5  # of two routers that sent a prefix this close together, the lower id counts as the last

WarmKey = tuple[str, str]  # a worker's id, and the label of a pin's copy


class Warming(Struct, frozen=True):
    """One answered request that keeps a prefix warm."""

    router_id: str
    sent_s: float
    tokens: int  # by the engine's count
    residency: float | None  # as that router has measured it


class WarmingReport(Struct, array_like=True):
    """A `Warming` as other routers get it."""

    key: WarmKey
    age_s: Seconds
    tokens: Count
    residency: Annotated[float, Meta(ge=0, le=1)] | None


class Warmings:
    """The fleet's latest warmings, and those under way. `on_change` is called when there is one to report."""

    def __init__(self, router_id: str, on_change: Callable[[], None]) -> None:
        self.latest: OrderedDict[WarmKey, Warming] = OrderedDict()
        self.running: set[WarmKey] = set()  # this router's
        self._router_id = router_id
        self._on_change = on_change
        self._unreported: set[WarmKey] = set()
        self._running_elsewhere: dict[str, set[WarmKey]] = {}  # by router

    def is_running_elsewhere(self, key: WarmKey) -> bool:
        return any(key in keys for keys in self._running_elsewhere.values())

    def note_sent(self, key: WarmKey, tokens: int, residency: float | None, now_s: float) -> None:
        self._keep(key, Warming(self._router_id, now_s, tokens, residency), now_s)
        self._unreported.add(key)
        self._on_change()

    def report_all_again(self) -> None:
        """For a router that has just appeared."""
        self._unreported.update(self.latest)

    def take_reports(self, now_s: float) -> list[WarmingReport]:
        reports = []
        for key in sorted(self._unreported):
            warming = self.latest[key]
            if warming.router_id == self._router_id:
                reports.append(WarmingReport(key, now_s - warming.sent_s, warming.tokens, warming.residency))
        self._unreported.clear()
        return reports

    def apply(self, router_id: str, report: WarmingReport, now_s: float) -> None:
        theirs = Warming(router_id, now_s - max(0.0, report.age_s), report.tokens, report.residency)
        known = self.latest.get(report.key)
        later_by_s = theirs.sent_s - known.sent_s if known else math.inf
        is_tie = known and known.router_id != router_id and abs(later_by_s) < TIE_S
        is_latest = router_id < known.router_id if known and is_tie else later_by_s > 0
        if is_latest:
            self._keep(report.key, theirs, now_s)

    def note_running_at(self, router_id: str, keys: list[WarmKey]) -> None:
        if keys:
            self._running_elsewhere[router_id] = set(keys)
        else:
            self._running_elsewhere.pop(router_id, None)

    def _keep(self, key: WarmKey, warming: Warming, now_s: float) -> None:
        self.latest[key] = warming
        self.latest.move_to_end(key)
        while self.latest and now_s - next(iter(self.latest.values())).sent_s > KEPT_S:
            oldest, _ = self.latest.popitem(last=False)
            self._unreported.discard(oldest)
