"""The load that a sidecar publishes for one rank. No I/O."""

import math

from ..protocol.feed import Load
from .engine_report import Prefills, RankReport

FRESH_S = 1.5  # three polls


class LoadGauge:
    """Turns the engine's latest metrics into a `Load`.

    Routers take free tokens with an empty queue as room for more. So it reports no free tokens unless the engine's
    queue length was read within the last 1.5 s.
    """

    def __init__(self) -> None:
        self._report = RankReport()
        self._read_s = -math.inf
        self._prefills = Prefills()

    def note(self, report: RankReport, now_s: float) -> None:
        self._report = report
        self._read_s = now_s
        # An engine may count a long prompt's tokens chunk by chunk, ahead of its time.
        if report.prefills.count != self._prefills.count:
            self._prefills = report.prefills

    def expire(self) -> None:
        """The engine's metrics could not be read."""
        self._read_s = -math.inf

    def load(self, now_s: float) -> Load:
        report = self._report
        prefills = self._prefills
        fresh = report.waiting is not None and now_s - self._read_s <= FRESH_S
        return Load(
            waiting=report.waiting or 0,
            running=report.running,
            free_tokens=round(report.capacity_tokens * (1 - min(1.0, report.usage))) if fresh else 0,
            prefills=prefills.count,
            prefill_tokens=prefills.tokens,
            prefill_s=prefills.time_s,
        )
