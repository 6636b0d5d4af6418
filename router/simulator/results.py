"""The figures of a run, simulated or live."""

from collections import OrderedDict
from statistics import fmean
from typing import Any

from msgspec import Struct

from .trace import Trace


class Served(Struct):
    """One completed request. `ttft_s` and `latency_s` run from its arrival, so time held at a router counts."""

    arrival_s: float
    ttft_s: float
    latency_s: float
    prompt_tokens: int
    cached_tokens: int | None
    worker_id: str


def percentile(ordered: list[float], percent: int) -> float:
    return ordered[min(len(ordered) - 1, len(ordered) * percent // 100)]


def hit_rate(served: list[Served]) -> float | None:
    """Over the requests whose worker gave a count."""
    prompt_tokens = sum(each.prompt_tokens for each in served if each.cached_tokens is not None)
    return sum(each.cached_tokens or 0 for each in served) / prompt_tokens if prompt_tokens else None


def figures(served: list[Served], requests: int) -> dict[str, Any]:
    waits_s = sorted(each.ttft_s for each in served)
    return {
        "hit_rate": hit_rate(served),
        "ttft_mean_s": fmean(waits_s) if served else None,
        **{f"ttft_p{percent}_s": percentile(waits_s, percent) if served else None for percent in (50, 90, 99)},
        "latency_mean_s": fmean(each.latency_s for each in served) if served else None,
        "completed": len(served),
        "failed": requests - len(served),
    }


def pooled_hit_rate(trace: Trace, cache_tokens: int) -> float:
    """The hit rate of one LRU cache of that size, with no load to balance."""
    cache: OrderedDict[int, None] = OrderedDict()
    hit_blocks = 0
    for request in trace.requests:
        hit_blocks += next((n for n, block in enumerate(request.blocks) if block not in cache), len(request.blocks))
        for block in reversed(request.blocks):
            cache[block] = None
            cache.move_to_end(block)
        for _ in range(len(cache) - cache_tokens // trace.block_size):
            cache.popitem(last=False)
    return hit_blocks * trace.block_size / sum(request.prompt_tokens for request in trace.requests)
