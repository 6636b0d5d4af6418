"""The router's Prometheus metrics. They are read at each scrape, so a departed worker leaves no series."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ..dispatch.dispatcher import Dispatcher
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..fleet.readiness import Readiness
from ..proxy.front_end import FrontEnd
from ..replication.revisions import last_applied
from ..rollout.controller import Controller
from ..scheduling.drift import CAUSES as DRIFT_CAUSES
from ..scheduling.shadow import Shadow
from ..telemetry.miss_attribution import CAUSES
from ..telemetry.recorder import Recorder
from ..telemetry.request_log import Histogram
from ..warmup.adapters import AdapterKeeper
from ..warmup.pins import PinKeeper
from .conversations import count_conversations
from .explanation import REASONS

PREFIX = "warmroute_"
OUTCOMES = ("served", "refused", "failed", "broken", "cancelled")
SPLITS = ("split", "unsplit", "fallback")


def _capacity_blocks(member: Member) -> int | None:
    cache = member.view.kv_cache
    return (cache.capacity_tokens + cache.host_capacity_tokens) // cache.block_size if cache.capacity_tokens else None


def _is_stale(member: Member) -> bool:
    cache = member.view.kv_cache
    return bool(member.feed_problem or (cache.index and not cache.current))


# Each with its name, its help, and its value for a worker, if that has one.
_WORKER_GAUGES: tuple[tuple[str, str, Callable[[Member], float | None]], ...] = (
    ("ready", "1 while the worker takes requests.", lambda each: each.usable),
    ("breaker_open", "1 while the worker is ejected.", lambda each: each.view.ejected is not None),
    ("index_exact", "1 while the index follows the worker's feed.", lambda each: each.view.kv_cache.quality == "exact"),
    ("engine_tokenizes", "1 while the router asks the worker for tokens.", lambda each: each.tokens.source == "engine"),
    ("index_blocks", "Blocks in the index.", lambda each: each.view.kv_cache.cached_blocks),
    ("capacity_blocks", "Blocks that the worker's tiers can hold.", _capacity_blocks),
    ("feed_stale", "1 while the worker has a feed that the router cannot follow.", _is_stale),
    ("feed_lag_seconds", "The age of the oldest change that the index lacks.", lambda each: each.feed_lag_s),
    (
        "drifting",
        "1 while the worker's replies contradict its index.",
        lambda each: bool(each.view.kv_cache.drift.cause),
    ),
    ("in_flight", "Requests in flight.", lambda each: each.view.in_flight),
)


class RouterMetrics(Collector):
    """The collector behind `/metrics`. docs/monitoring.md lists every metric."""

    def __init__(
        self,
        fleet: Fleet,
        dispatcher: Dispatcher,
        front: FrontEnd,
        readiness: Readiness,
        pins: PinKeeper,
        adapters: AdapterKeeper,
        controller: Controller,
        shadow: Shadow | None,
        recorder: Recorder | None,
    ) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._front = front
        self._readiness = readiness
        self._pins = pins
        self._adapters = adapters
        self._controller = controller
        self._shadow = shadow
        self._recorder = recorder

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._tokens()
        yield from self._conversations()
        yield from self._observing_and_recording()
        yield from self._workers()
        yield from self._pins_and_redis()
        yield from self._adapter_replicas()
        yield from self._rollout()

    def _requests(self) -> Iterable[Metric]:
        dispatcher = self._dispatcher
        log = dispatcher.log
        front = self._front.stats()
        placer = dispatcher.placer
        reasons = dict.fromkeys(REASONS, 0) | log.reasons
        policy_faults = dict.fromkeys(placer.policies.users, 0) | placer.policies.faults
        return [
            _counters("requests", "Requests that have ended.", "outcome", {k: log.outcomes[k] for k in OUTCOMES}),
            _counters("placements", "Requests placed.", "reason", reasons),
            _counters(
                "splits", "Prompts for a model with prefill pools.", "result", {k: log.splits[k] for k in SPLITS}
            ),
            _counters("policy_faults", "Requests on which a user's policy failed.", "policy", policy_faults),
            _counters("unrendered_requests", "Requests matched on text alone.", "path", log.unrendered),
            CounterMetricFamily(PREFIX + "failed_attempts", "Attempts that failed before any byte.", log.retries),
            CounterMetricFamily(PREFIX + "denied_retries", "Retries over the budget.", dispatcher.retries.denied),
            CounterMetricFamily(PREFIX + "router_faults", "Requests that met a bug in the router.", log.own_faults),
            CounterMetricFamily(PREFIX + "resumed_streams", "Breaks that a stream survived.", log.resumed),
            _counters("early_refusals", "Requests refused before their body.", "code", front.refusals),
            GaugeMetricFamily(PREFIX + "held_body_bytes", "Bodies in memory.", front.held_bytes),
            _seconds("time_to_first_token", "From arrival to the first byte of a stream.", log.first_token),
            _seconds("time_per_output_token", "A stream's mean time for each later token.", log.output_token),
            _seconds("request_duration", "From arrival to the end.", log.duration),
            _seconds("queue_wait", "Time held at the router.", log.held),
            CounterMetricFamily(PREFIX + "output_tokens", "Tokens generated.", log.output_tokens),
            GaugeMetricFamily(PREFIX + "queue_length", "Requests held now.", len(dispatcher.queue)),
            GaugeMetricFamily(PREFIX + "sessions", "Named sessions remembered.", len(placer.sessions)),
            GaugeMetricFamily(PREFIX + "routers", "Routers that share load, this one too.", len(placer.replicas)),
            CounterMetricFamily(PREFIX + "replaced_processes", "Those that crashed.", front.replaced_processes),
        ]

    def _conversations(self) -> Iterable[Metric]:
        dispatcher = self._dispatcher
        counts = count_conversations(self._fleet.members.values(), dispatcher.placer.replicas, time.monotonic())
        resident = {model: each.resident for model, each in counts.items()}
        paused = {model: each.paused for model, each in counts.items()}
        ratios = {model: each.cache_demand_ratio for model, each in counts.items()}
        known_ratios = {model: ratio for model, ratio in ratios.items() if ratio is not None}
        return [
            _gauges("resident_conversations", "Those in a turn, or likely to return soon.", "model", resident),
            _gauges("paused_conversations", "Those that wait for room in a cache.", "model", paused),
            _gauges("cache_demand_ratio", "The cache that both need, over what there is.", "model", known_ratios),
            CounterMetricFamily(PREFIX + "pauses", "Requests that were paused.", dispatcher.queue.admission.pauses),
        ]

    def _observing_and_recording(self) -> Iterator[Metric]:
        if self._shadow:
            text = "Prompt tokens that cache_aware would have hit."
            tokens = self._shadow.total.cache_aware_tokens
            yield CounterMetricFamily(PREFIX + "observed_cache_aware_tokens", text, tokens)
        if self._recorder:
            text = "Requests left out of the trace."
            yield CounterMetricFamily(PREFIX + "unrecorded_requests", text, self._recorder.dropped)

    def _tokens(self) -> Iterable[Metric]:
        totals = self._dispatcher.log.misses
        misses = {cause: getattr(totals.total.missed_tokens, cause) for cause in CAUSES}
        return [
            CounterMetricFamily(PREFIX + "prompt_tokens", "Prompt tokens served.", totals.total.prompt_tokens),
            CounterMetricFamily(PREFIX + "cached_tokens", "Those that workers had cached.", totals.total.cached_tokens),
            CounterMetricFamily(PREFIX + "predicted_tokens", "Those expected to be cached.", totals.predicted_tokens),
            _counters("missed_tokens", "The other prompt tokens.", "cause", misses),
            GaugeMetricFamily(PREFIX + "thrashing", "1 while the fleet thrashes.", totals.thrashing(time.monotonic())),
        ]

    def _workers(self) -> Iterator[Metric]:
        members = {member.view.id: member for member in self._fleet.members.values()}
        for name, text, read in _WORKER_GAUGES:
            values = {worker_id: read(member) for worker_id, member in members.items()}
            yield _gauges(name, text, "worker", {key: value for key, value in values.items() if value is not None})
        drifts = {worker_id: member.view.kv_cache.drift for worker_id, member in members.items()}
        checked = {worker_id: drift.checked for worker_id, drift in drifts.items()}
        yield _counters("checked_predictions", "Replies compared with the index.", "worker", checked)
        drifted = CounterMetricFamily(PREFIX + "prediction_drift", "Those that disagreed.", labels=["worker", "cause"])
        for worker_id, drift in drifts.items():
            for cause in DRIFT_CAUSES:
                drifted.add_metric([worker_id, cause], drift.counts.get(cause, 0))
        yield drifted

    def _pins_and_redis(self) -> Iterator[Metric]:
        pins = self._pins.statuses()
        yield _gauges("pin_replicas_wanted", "Workers that should hold it.", "pin", {p.name: p.replicas for p in pins})
        yield _gauges("pin_replicas_actual", "Workers that hold it.", "pin", {p.name: p.actual for p in pins})
        residencies = {pin.name: pin.residency for pin in pins if pin.residency is not None}
        yield _gauges("pin_residency_ratio", "The cached share of a pin that is only kept warm.", "pin", residencies)
        if self._readiness.redis != "off":
            yield GaugeMetricFamily(PREFIX + "redis_up", "1 while Redis answers.", self._readiness.redis == "ok")

    def _adapter_replicas(self) -> Iterator[Metric]:
        adapters = self._adapters.statuses()
        wanted = {each.name: each.replicas for each in adapters}
        actual = {each.name: len(each.workers) for each in adapters}
        yield _gauges("adapter_replicas_wanted", "Workers that should have it loaded.", "adapter", wanted)
        yield _gauges("adapter_replicas_actual", "Workers that have it loaded.", "adapter", actual)

    def _rollout(self) -> Iterator[Metric]:
        held = {name: route.weights.hold is not None for name, route in self._fleet.routes.items()}
        yield _gauges("weights_held", "1 while the model is held for new weights.", "model", held)
        report = self._controller.report()
        entry = None if report["target"] else last_applied(report["history"])
        failed_at = entry.ended_at if entry and entry.failed else 0
        for name, text, value in (
            ("revision", "The revision that the fleet is at; 0 without a fleet file.", report["revision"] or 0),
            ("rollout_running", "1 while a revision rolls out.", report["target"] is not None),
            ("rollout_moved_ratio", "How far it has moved its slowest model.", (report["percent"] or 0) / 100),
            ("rollout_failure_timestamp_seconds", "When the latest revision failed; 0 if it did not.", failed_at),
        ):
            yield GaugeMetricFamily(PREFIX + name, text, value)


def buckets_of(histogram: Histogram) -> list[tuple[str, float]]:
    bounds = [*(str(float(bound)) for bound in histogram.bounds_s), "+Inf"]
    return list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))


def _seconds(name: str, text: str, histogram: Histogram) -> Metric:
    return HistogramMetricFamily(f"{PREFIX}{name}_seconds", text, buckets_of(histogram), histogram.total_s)


def _counters(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _fill(CounterMetricFamily(PREFIX + name, text, labels=[label]), values)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _fill(GaugeMetricFamily(PREFIX + name, text, labels=[label]), values)


def _fill(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
