"""The worker's Prometheus metrics, read from the engine at each scrape."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..engine.engine import Engine
from ..publisher.redis_writer import RedisWriter
from .peer_copies import OUTCOMES, PeerCopies

PREFIX = "warmroute_worker_"


class EngineMetrics(Collector):
    """The Prometheus collector for the `warmroute_worker_` metrics."""

    def __init__(self, engine: Engine, writer: RedisWriter | None, copies: PeerCopies) -> None:
        self._copies = copies
        self._engine = engine
        self._writer = writer

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        with self._engine.loop.scheduler() as scheduler:
            load = scheduler.load()
            preemptions = scheduler.preemptions
        counters = [
            ("miss_tokens", "Prompt tokens that were computed.", stats.miss_tokens),
            ("thrash_tokens", "Missed tokens whose blocks had been evicted.", stats.thrash_tokens),
            ("evicted_blocks", "Blocks dropped from the last tier to make room.", stats.evicted_blocks),
            ("preemptions", "Running requests sent back to wait for blocks.", preemptions),
            ("copied_tokens", "Prompt tokens copied from peers.", self._copies.copied_tokens),
        ]
        gauges = [
            ("requests_running", "Requests in the batch.", load.running),
            ("requests_waiting", "Requests waiting for the batch.", load.waiting),
            ("free_tokens", "Device KV that no running request or named pin holds.", load.free_tokens),
            ("cached_blocks", "Blocks cached on any tier.", stats.cached_blocks),
            ("pinned_blocks", "Blocks that pins hold.", stats.pinned_blocks),
            ("capacity_blocks", "Blocks that the device holds.", stats.capacity_blocks),
            ("thrashing", "1 while recent prompts miss on evicted blocks.", stats.thrashing),
        ]
        compute = self._engine.runner.compute
        gauges += [
            ("self_check_failures", "Faster paths given up at start-up.", len(compute.fallbacks)),
            ("failed", "1 once the step loop has died, or while a step hangs.", self._engine.failure is not None),
        ]
        if self._writer:
            gauges.append(("redis_up", "1 while the feed reaches Redis.", self._writer.problem is None))
        for name, text, value in counters:
            yield CounterMetricFamily(PREFIX + name, text, value)
        for name, text, value in gauges:
            yield GaugeMetricFamily(PREFIX + name, text, value)
        path = GaugeMetricFamily(PREFIX + "compute_info", "How the model runs.", labels=["device", "dtype", "path"])
        path.add_metric([compute.device, compute.dtype, compute.path], 1)
        yield path
        hits = CounterMetricFamily(PREFIX + "hit_tokens", "Prompt tokens served from the cache.", labels=["tier"])
        hits.add_metric(["device"], stats.hit_tokens - stats.host_hit_tokens)
        hits.add_metric(["host"], stats.host_hit_tokens)
        yield hits
        copies = CounterMetricFamily(PREFIX + "copies", "Copies from peers.", labels=["outcome"])
        for outcome in OUTCOMES:
            copies.add_metric([outcome], self._copies.outcomes[outcome])
        yield copies
        text = "The hit rate since start-up, had the cache been this many times larger."
        estimates = GaugeMetricFamily(PREFIX + "estimated_hit_ratio", text, labels=["cache"])
        for multiple, rate in stats.estimated_hit_rate.items():
            if rate is not None:
                estimates.add_metric([multiple], rate)
        yield estimates
