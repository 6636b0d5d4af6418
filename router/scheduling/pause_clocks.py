"""When each paused turn was first paused, so that a client that gives up and retries keeps its place, on any router."""

from collections import OrderedDict
from collections.abc import Callable

from msgspec import Struct

from worker.protocol.feed import Seconds

KEPT_CLOCKS = 16_384
KEPT_S = 600.0


class PauseReport(Struct, array_like=True):
    """A turn has been paused for `paused_s`, or with None has been sent."""

    key: int
    paused_s: Seconds | None = None


class PauseClocks:
    """`on_change` is called when there is an update for the other routers."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.is_shared = False
        self._on_change = on_change
        self._since_s: OrderedDict[int, float] = OrderedDict()
        self._unpublished: dict[int, float | None] = {}

    def since_s(self, key: int, arrival_s: float) -> float:
        """When the pause began, for a request that has arrived at `arrival_s`."""
        since_s = self._since_s.get(key, arrival_s)
        return since_s if arrival_s - since_s < KEPT_S else arrival_s

    def start(self, key: int, since_s: float) -> None:
        if self._since_s.get(key) != since_s:
            self._keep(key, since_s)
            self._publish(key, since_s)

    def stop(self, key: int) -> None:
        if self._since_s.pop(key, None) is not None:
            self._publish(key, None)

    def take_reports(self, now_s: float) -> list[PauseReport]:
        reports = [
            PauseReport(key, None if since_s is None else max(0.0, now_s - since_s))
            for key, since_s in self._unpublished.items()
        ]
        self._unpublished.clear()
        return reports

    def apply(self, report: PauseReport, now_s: float) -> None:
        if report.paused_s is None:
            self._since_s.pop(report.key, None)
        else:
            self._keep(report.key, now_s - report.paused_s)

    def _keep(self, key: int, since_s: float) -> None:
        self._since_s[key] = since_s
        if len(self._since_s) > KEPT_CLOCKS:
            self._since_s.popitem(last=False)

    def _publish(self, key: int, since_s: float | None) -> None:
        if self.is_shared:
            self._unpublished[key] = since_s
            self._on_change()
