"""The router's Prometheus metrics. They are read at each scrape, so a departed worker leaves no series."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ..fleet.pins import PinKeeper
from ..gateway.journal import Histogram
from ..gateway.services import Services
from ..gateway.vitals import Vitals
from ..placement.drift import CAUSES as DRIFT_CAUSES
from ..placement.ledger import CAUSES
from ..rollout.controller import Controller
from .explanation import REASONS

PREFIX = "warmroute_"
OUTCOMES = ("served", "refused", "failed", "broken", "cancelled")


class RouterMetrics(Collector):
    def __init__(self, services: Services, pins: PinKeeper, controller: Controller) -> None:
        self._controller = controller
        self._services = services
        self._pins = pins

    def collect(self) -> Iterator[Metric]:
        vitals = self._services.vitals()
        yield from self._requests(vitals)
        yield from self._tokens()
        yield from self._trials(vitals)
        yield from self._fleet(vitals)
        yield from self._rollout()

    def _requests(self, vitals: Vitals) -> Iterable[Metric]:
        services, journal = self._services, self._services.journal
        return [
            _counters("requests", "Requests that have ended.", "outcome", {k: journal.outcomes[k] for k in OUTCOMES}),
            _counters("placements", "Requests placed.", "reason", {k: journal.reasons[k] for k in REASONS}),
            _counters("unrendered_requests", "Requests matched on text alone.", "path", vitals.unrendered),
            CounterMetricFamily(PREFIX + "failed_attempts", "Attempts that failed before any byte.", journal.retries),
            CounterMetricFamily(PREFIX + "denied_retries", "Retries over the budget.", vitals.denied_retries),
            CounterMetricFamily(PREFIX + "resumed_streams", "Breaks that a stream survived.", journal.resumed),
            _counters("early_refusals", "Requests refused before their body.", "code", vitals.refusals),
            GaugeMetricFamily(PREFIX + "held_body_bytes", "Bodies in memory.", vitals.held_bytes),
            _seconds("time_to_first_token", "From arrival to the first byte of a stream.", journal.first_token),
            _seconds("time_per_output_token", "A stream's mean time for each later token.", journal.output_token),
            _seconds("request_duration", "From arrival to the end.", journal.duration),
            _seconds("queue_wait", "Time held at the router.", journal.held),
            CounterMetricFamily(PREFIX + "output_tokens", "Tokens generated.", journal.output_tokens),
            GaugeMetricFamily(PREFIX + "queue_length", "Requests held now.", vitals.queue_length),
            GaugeMetricFamily(PREFIX + "sessions", "Named sessions remembered.", len(services.placer.sessions)),
            GaugeMetricFamily(
                PREFIX + "routers", "Routers that share load, this one too.", services.placer.replicas.routers
            ),
            CounterMetricFamily(PREFIX + "replaced_processes", "Those that crashed.", services.replaced_processes),
        ]

    def _trials(self, vitals: Vitals) -> Iterator[Metric]:
        if vitals.observed:
            text = "Prompt tokens that cache_aware would have hit."
            yield CounterMetricFamily(PREFIX + "observed_cache_aware_tokens", text, vitals.observed.cache_aware_tokens)
        if self._services.recorder:
            yield CounterMetricFamily(
                PREFIX + "unrecorded_requests", "Requests left out of the trace.", vitals.unrecorded
            )

    def _tokens(self) -> Iterable[Metric]:
        ledger = self._services.journal.ledger
        misses = {cause: getattr(ledger.total.missed_tokens, cause) for cause in CAUSES}
        return [
            CounterMetricFamily(PREFIX + "prompt_tokens", "Prompt tokens served.", ledger.total.prompt_tokens),
            CounterMetricFamily(PREFIX + "cached_tokens", "Those that workers had cached.", ledger.total.cached_tokens),
            CounterMetricFamily(PREFIX + "predicted_tokens", "Those expected to be cached.", ledger.predicted_tokens),
            _counters("missed_tokens", "The other prompt tokens.", "cause", misses),
            GaugeMetricFamily(PREFIX + "thrashing", "1 while the fleet thrashes.", ledger.thrashing(time.monotonic())),
        ]

    def _fleet(self, vitals: Vitals) -> Iterator[Metric]:
        fleet = self._services.fleet
        own, in_flight = vitals.workers, self._services.placer.replicas.in_flight
        members = {member.view.id: member for member in fleet.members.values() if member.view.id in own}
        views = {worker_id: member.view for worker_id, member in members.items()}
        ready = {worker_id: member.usable for worker_id, member in members.items()}
        exact = {
            worker_id: view.holdings.quality == "exact" and not own[worker_id].drift_cause
            for worker_id, view in views.items()
        }
        blocks = {worker_id: view.holdings.cached_blocks for worker_id, view in views.items()}
        yield _gauges("ready", "1 while the worker takes requests.", "worker", ready)
        aside = {worker_id: each.set_aside is not None for worker_id, each in own.items()}
        yield _gauges("breaker_open", "1 while the worker is set aside.", "worker", aside)
        yield _gauges("index_exact", "1 while the index follows the worker's feed.", "worker", exact)
        asked = {k: member.tokens.source == "engine" or bool(own[k].asked_because) for k, member in members.items()}
        yield _gauges("engine_tokenizes", "1 while the router asks the worker for tokens.", "worker", asked)
        yield _gauges("index_blocks", "Blocks in the index.", "worker", blocks)
        sizes = {worker_id: view.holdings for worker_id, view in views.items() if view.holdings.capacity_tokens}
        capacities = {k: (v.capacity_tokens + v.host_capacity_tokens) // v.block_size for k, v in sizes.items()}
        yield _gauges("capacity_blocks", "Blocks that the worker's tiers can hold.", "worker", capacities)
        stale = {
            worker_id: bool(member.feed_problem or (member.view.holdings.index and not member.view.holdings.current))
            for worker_id, member in members.items()
        }
        yield _gauges("feed_stale", "1 while the worker has a feed that the router cannot follow.", "worker", stale)
        drifting = {worker_id: each.drift_cause is not None for worker_id, each in own.items()}
        yield _gauges("drifting", "1 while the worker's replies contradict its index.", "worker", drifting)
        yield _gauges("in_flight", "Requests in flight.", "worker", {k: in_flight(view) for k, view in views.items()})
        checked = {worker_id: each.checked for worker_id, each in own.items()}
        yield _counters("checked_predictions", "Replies compared with the index.", "worker", checked)
        drifted = CounterMetricFamily(PREFIX + "prediction_drift", "Those that disagreed.", labels=["worker", "cause"])
        for worker_id, each in own.items():
            for cause in DRIFT_CAUSES:
                drifted.add_metric([worker_id, cause], each.drifted.get(cause, 0))
        yield drifted
        pins = self._pins.statuses()
        yield _gauges("pin_replicas_wanted", "Workers that should hold it.", "pin", {p.name: p.replicas for p in pins})
        yield _gauges("pin_replicas_actual", "Workers that hold it.", "pin", {p.name: p.actual for p in pins})
        residencies = {pin.name: pin.residency for pin in pins if pin.residency is not None}
        yield _gauges("pin_residency_ratio", "The cached share of a pin that is only kept warm.", "pin", residencies)
        if fleet.leases:
            yield GaugeMetricFamily(PREFIX + "redis_up", "1 while Redis answers.", fleet.leases.problem is None)

    def _rollout(self) -> Iterator[Metric]:
        report = self._controller.report()
        failed_at = next((entry.ended_at for entry in report["history"][-1:] if entry.failed), 0)
        for name, text, value in (
            ("revision", "The revision that the fleet is at; 0 without a fleet file.", report["revision"] or 0),
            ("rollout_running", "1 while a revision rolls out.", report["target"] is not None),
            ("rollout_moved_ratio", "How far it has moved its slowest model.", (report["percent"] or 0) / 100),
            ("rollout_failure_timestamp_seconds", "When the latest revision failed; 0 if it did not.", failed_at),
        ):
            yield GaugeMetricFamily(PREFIX + name, text, value)


def _seconds(name: str, text: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in histogram.bounds_s), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"{PREFIX}{name}_seconds", text, buckets, histogram.total_s)


def _counters(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _fill(CounterMetricFamily(PREFIX + name, text, labels=[label]), values)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _fill(GaugeMetricFamily(PREFIX + name, text, labels=[label]), values)


def _fill(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
