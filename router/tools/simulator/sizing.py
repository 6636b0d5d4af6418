"""Searches for the fewest workers that meet a target for the time to first token."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from .engine import Timing
from .results import COLUMNS, cell, percentile
from .trace import Trace

# Latency does not always fall with one more worker, so this many counts just below the answer must all miss.
MISSES_BELOW = 3

Figures = dict[str, Any]


class Sizing(Struct):
    """The outcome of a search."""

    target_s: float
    tried: dict[int, Figures]  # by the number of workers

    @property
    def workers(self) -> int | None:
        return min(filter(self.meets, self.tried), default=None)

    def meets(self, workers: int) -> bool:
        """A fleet that drops requests does not, however fast it serves the rest."""
        figures = self.tried[workers]
        return not figures["failed"] and figures["ttft_p90_s"] <= self.target_s

    def table(self) -> list[list[str]]:
        rows = [["workers", *COLUMNS.values(), "target"]]
        for workers, figures in sorted(self.tried.items()):
            verdict = "met" if self.meets(workers) else "missed"
            rows.append([str(workers), *(cell(key, figures[key]) for key in COLUMNS), verdict])
        return rows


def search(simulate: Callable[[int], Figures], target_s: float, max_workers: int) -> Sizing:
    """Doubles the count until it meets the target, bisects, and then checks the counts just below."""
    sizing = Sizing(target_s, {})

    def meets(workers: int) -> bool:
        if workers not in sizing.tried:
            sizing.tried[workers] = simulate(workers)
        return sizing.meets(workers)

    too_few = 0
    enough = 1
    while not meets(enough):
        if enough == max_workers:
            return sizing
        too_few = enough
        enough = min(2 * enough, max_workers)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if meets(middle):
            enough = middle
        else:
            too_few = middle
    workers = enough - 1
    while workers >= max(1, enough - MISSES_BELOW):
        if meets(workers):
            enough = workers
        workers -= 1
    return sizing


def floor_p90_s(trace: Trace, timing: Timing) -> float:
    """The p90 with no queue and no eviction, which is about the best that any number of workers can reach."""
    seen: set[int] = set()
    times_s = []
    for request in trace.requests:
        cached_blocks = next((n for n, block in enumerate(request.blocks) if block not in seen), len(request.blocks))
        cached_tokens = min(cached_blocks * trace.block_size, request.prompt_tokens - 1)
        times_s.append(timing.step_s + timing.prefill_s(cached_tokens, request.prompt_tokens))
        seen.update(request.blocks)
    return percentile(sorted(times_s), 90)
