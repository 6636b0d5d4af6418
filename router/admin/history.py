"""Hit rate and time to first token over the last ten minutes, sampled from the request log, off the request path."""

from collections import deque

from msgspec import Struct

from ..telemetry.request_log import RequestLog

STEP_S = 2.0
SMOOTHED_STEPS = 10
KEPT_POINTS = 300


class Point(Struct):
    """Figures for the requests that ended in the 20 s before the Unix time `at`. One with no data is None."""

    at: float
    requests_per_s: float
    hit_rate: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None


class _Totals(Struct):
    now_s: float
    requests: int
    counted_tokens: int
    cached_tokens: int


class History:
    """The time series behind the status page's charts: one point every `STEP_S`."""

    def __init__(self, log: RequestLog, now_s: float) -> None:
        self.points: deque[Point] = deque(maxlen=KEPT_POINTS)
        self._log = log
        self._totals = deque([self._read(now_s)], maxlen=SMOOTHED_STEPS + 1)
        self._ttfts_s: deque[list[float]] = deque(maxlen=SMOOTHED_STEPS)

    def sample(self, now_s: float, at: float) -> None:
        self._totals.append(self._read(now_s))
        self._ttfts_s.append(sorted(self._log.first_tokens_s))
        self._log.first_tokens_s.clear()
        first, last = self._totals[0], self._totals[-1]
        counted_tokens = last.counted_tokens - first.counted_tokens
        cached_tokens = last.cached_tokens - first.cached_tokens
        ttfts_s = sorted(ttft_s for step in self._ttfts_s for ttft_s in step)
        point = Point(
            at=round(at, 1),
            requests_per_s=round((last.requests - first.requests) / (last.now_s - first.now_s), 2),
            hit_rate=round(cached_tokens / counted_tokens, 4) if counted_tokens else None,
            ttft_p50_s=round(ttfts_s[len(ttfts_s) // 2], 4) if ttfts_s else None,
            ttft_p90_s=round(ttfts_s[len(ttfts_s) * 9 // 10], 4) if ttfts_s else None,
        )
        self.points.append(point)

    def _read(self, now_s: float) -> _Totals:
        total = self._log.misses.total
        counted_tokens = total.prompt_tokens - total.missed_tokens.unknown
        return _Totals(now_s, self._log.outcomes.total(), counted_tokens, total.cached_tokens)
