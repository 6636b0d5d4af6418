"""The sidecar's `/cache/stats` and its Prometheus metrics."""

import time
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..cache.history import CACHE_MULTIPLES
from ..cache.statistics import CacheStats
from ..protocol.feed import Coverage
from .sidecar import Sidecar

PREFIX = "warmroute_sidecar_"

_COUNTERS = {
    "batches": "Live batches of events received.",
    "replayed_batches": "Batches recovered from the replay socket.",
    "lost_batches": "Batches that could not be recovered.",
    "corrupt_batches": "Batches that could not be read.",
    "repeated_batches": "Batches that had been applied already.",
    "late_batches": "Batches from an engine process that had ended.",
    "unknown_events": "Events of an unknown type.",
    "unplaced_blocks": "Stored blocks whose parent or tokens were unknown.",
    "restarts": "Restarts of the engine.",
}


def cache_stats(sidecar: Sidecar) -> CacheStats:
    """Over all ranks, since the engine started."""
    ranks = sidecar.ranks
    metrics = sidecar.engine.metrics
    prompt_tokens = max(metrics.process.prompt_tokens or 0, metrics.hit_tokens)
    recoverable = [sum(each) for each in zip(*(rank.churn.counts.recoverable_tokens for rank in ranks), strict=True)]
    workers = [rank.announced for rank in ranks]

    def share(tokens: int) -> float | None:
        return min(1.0, tokens / prompt_tokens) if prompt_tokens else None

    return CacheStats(
        hit_tokens=metrics.hit_tokens,
        host_hit_tokens=metrics.host_hit_tokens,
        miss_tokens=prompt_tokens - metrics.hit_tokens,
        thrash_tokens=recoverable[-1],
        evicted_blocks=sum(rank.churn.counts.evicted_blocks for rank in ranks),
        cached_blocks=sum(len(rank.blocks) for rank in ranks),
        pinned_blocks=0,
        capacity_blocks=sum(worker.capacity_tokens // worker.block_size for worker in workers if worker.block_size),
        host_capacity_blocks=0,
        block_size=workers[0].block_size,
        thrashing=any(rank.churn.window.thrashing(time.monotonic()) for rank in ranks),
        hit_rate=share(metrics.hit_tokens),
        estimated_hit_rate={
            f"{multiple:g}x": share(metrics.hit_tokens + tokens)
            for multiple, tokens in zip(CACHE_MULTIPLES, recoverable, strict=True)
        },
    )


class SidecarMetrics(Collector):
    """The Prometheus collector. It reads the ranks at each scrape."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar

    def collect(self) -> Iterator[Metric]:
        sidecar = self._sidecar
        for name, text in _COUNTERS.items():
            counter = CounterMetricFamily(PREFIX + name, text, labels=["rank"])
            for rank in sidecar.ranks:
                counter.add_metric([str(rank.number)], rank.count(name))
            yield counter
        coverage = GaugeMetricFamily(PREFIX + "coverage", "1 for the rank's present state.", labels=["rank", "state"])
        for rank in sidecar.ranks:
            for state in Coverage:
                coverage.add_metric([str(rank.number), state], rank.coverage is state)
        yield coverage
        position = GaugeMetricFamily(PREFIX + "next_batch", "The engine's number for the batch due.", labels=["rank"])
        for rank in sidecar.ranks:
            position.add_metric([str(rank.number)], rank.sequencer.position.next_seq)
        yield position
        stats = cache_stats(sidecar)
        yield CounterMetricFamily(PREFIX + "evicted_blocks", "Blocks that left the last tier.", stats.evicted_blocks)
        yield CounterMetricFamily(PREFIX + "thrash_tokens", "Tokens stored again after eviction.", stats.thrash_tokens)
        yield GaugeMetricFamily(PREFIX + "cached_blocks", "Blocks published, on any tier.", stats.cached_blocks)
        yield GaugeMetricFamily(PREFIX + "thrashing", "1 while evicted blocks keep returning.", stats.thrashing)
        yield GaugeMetricFamily(PREFIX + "engine_up", "1 while the engine answers over HTTP.", sidecar.engine.up)
        if sidecar.redis != "off":
            yield GaugeMetricFamily(PREFIX + "redis_up", "1 while every feed reaches Redis.", sidecar.redis == "ok")
