"""What a rollout counts on its new pools and on its old ones, to compare them."""

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

TTFT_FLOOR_S = 0.05  # added to every time, so that jitter of milliseconds is no ratio
BASELINE_SAMPLES = 2000


class Sums(Struct, array_like=True):
    """Over the requests of one kind, such as first turns that are streamed."""

    requests: float = 0
    log_ttft: float = 0
    prompt_tokens: float = 0  # of the replies with a count of cached ones
    cached_tokens: float = 0
    uncounted: float = 0  # the requests that had none

    @property
    def counted(self) -> float:
        return self.requests - self.uncounted if self.prompt_tokens else 0


class CanaryMetrics(Struct):
    """Of one side of a rollout."""

    samples: float = 0
    errors: float = 0
    kinds: dict[str, Sums] = {}
    faults: list[str] = []  # what went wrong with whole workers
    overdue: int = 0  # streams whose first token is long overdue now, and which may yet be errors

    def count_error(self) -> None:
        self.samples += 1
        self.errors += 1

    def count(self, kind: str | None, ttft_s: float, prompt_tokens: int | None, cached_tokens: int | None) -> None:
        self.samples += 1
        if kind:
            sums = self.kinds.setdefault(kind, Sums())
            sums.requests += 1
            sums.log_ttft += math.log(ttft_s + TTFT_FLOOR_S)
            if prompt_tokens and cached_tokens is not None:
                sums.prompt_tokens += prompt_tokens
                sums.cached_tokens += cached_tokens
            else:
                sums.uncounted += 1

    def fade(self) -> None:
        """Keeps a baseline recent."""
        if self.samples > BASELINE_SAMPLES:
            self.samples, self.errors = self.samples / 2, self.errors / 2
            self.kinds = {kind: Sums(*(value / 2 for value in astuple(sums))) for kind, sums in self.kinds.items()}


def total(all_metrics: Iterable[CanaryMetrics]) -> CanaryMetrics:
    summed = CanaryMetrics()
    for each in all_metrics:
        summed.samples += each.samples
        summed.errors += each.errors
        summed.overdue += each.overdue
        summed.faults += each.faults
        for kind, sums in each.kinds.items():
            so_far = astuple(summed.kinds.get(kind, Sums()))
            summed.kinds[kind] = Sums(*(a + b for a, b in zip(so_far, astuple(sums), strict=True)))
    return summed


class PoolReadiness(Struct):
    ready: int  # workers of the new pools
    wanted: int
    bearable_percent: float
    old_ready: int
    old_absent_s: float = 0.0  # how long the old pools have had no ready worker
