"""The router's Prometheus metrics. They are read at each scrape, so a departed worker leaves no series."""

import time
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..fleet.pins import PinKeeper
from ..gateway.services import Services
from ..gateway.vitals import Vitals
from ..placement.drift import CAUSES as DRIFT_CAUSES
from ..placement.ledger import CAUSES

PREFIX = "warmroute_"


class RouterMetrics(Collector):
    def __init__(self, services: Services, pins: PinKeeper) -> None:
        self._services = services
        self._pins = pins

    def collect(self) -> Iterator[Metric]:
        vitals = self._services.vitals()
        yield from self._requests(vitals)
        yield from self._tokens()
        yield from self._trials(vitals)
        yield from self._fleet(vitals)

    def _requests(self, vitals: Vitals) -> Iterable[Metric]:
        services, journal = self._services, self._services.journal
        return [
            _counters("requests", "Requests that have ended.", "outcome", journal.outcomes),
            _counters("placements", "Requests placed.", "reason", journal.reasons),
            _counters("unrendered_requests", "Requests matched on text alone.", "path", vitals.unrendered),
            CounterMetricFamily(PREFIX + "failed_attempts", "Attempts that failed before any byte.", journal.retries),
            CounterMetricFamily(PREFIX + "denied_retries", "Retries over the budget.", vitals.denied_retries),
            CounterMetricFamily(PREFIX + "resumed_streams", "Breaks that a stream survived.", journal.resumed),
            _counters("early_refusals", "Requests refused before their body.", "code", vitals.refusals),
            GaugeMetricFamily(PREFIX + "held_body_bytes", "Bodies in memory.", vitals.held_bytes),
            *journal.first_token.collect(),
            *journal.duration.collect(),
            *journal.held.collect(),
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
        yield _gauges("index_blocks", "Blocks in the index.", "worker", blocks)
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


def _counters(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _fill(CounterMetricFamily(PREFIX + name, text, labels=[label]), values)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _fill(GaugeMetricFamily(PREFIX + name, text, labels=[label]), values)


def _fill(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
