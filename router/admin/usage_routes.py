"""`GET /usage`, and the metrics by tenant and model."""

from collections.abc import Iterator

from aiohttp import web
from msgspec import Struct
from msgspec.structs import asdict
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from worker.net.access import AdminRule
from worker.net.http import json_reply
from worker.protocol.errors import RequestError

from ..fleet.fleet import Fleet
from ..replication.usage_totals import UsageTotals
from ..scheduling.usage_counts import Counts
from ..telemetry.access_log import AccessLog
from ..telemetry.usage import UsageMeter
from .metrics import PREFIX, buckets_of

_FILTERS = ("tenant", "model")
_COUNTERS = {
    "requests": "Requests that reached a worker, or whose client left first.",
    "prompt_tokens": "Their prompt tokens.",
    "cached_tokens": "Those that workers had cached.",
    "output_tokens": "Tokens generated.",
    "estimated_requests": "Requests for which the engine gave no whole count.",
    "rate_limited_requests": "Requests that got 429 for a tenant's limit.",
}


class UsageRow(Counts, kw_only=True):
    """`estimated` is true if any of its requests was."""

    tenant: str | None
    model: str | None
    estimated: bool


class UsageReply(Struct):
    usage: list[UsageRow]


class UsageRoutes:
    def __init__(self, totals: UsageTotals) -> None:
        self._totals = totals

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [web.get("/usage", admin.guard(self._usage))]

    async def _usage(self, request: web.Request) -> web.Response:
        for name in request.query.keys() - set(_FILTERS):
            raise RequestError(f"this route has no parameter `{name[:100]}`; it takes tenant, model", param=name[:100])
        rows = [
            UsageRow(tenant=tenant or None, model=model or None, estimated=each.estimated_requests > 0, **asdict(each))
            for (tenant, model), each in sorted((await self._totals.totals()).items())
            if request.query.get("tenant", tenant) == tenant and request.query.get("model", model) == model
        ]
        return json_reply(UsageReply(rows))


class UsageMetrics(Collector):
    """This router's own counts. Prometheus adds up the replicas."""

    def __init__(self, meter: UsageMeter, fleet: Fleet, access_log: AccessLog | None) -> None:
        self._meter = meter
        self._fleet = fleet
        self._access_log = access_log

    def collect(self) -> Iterator[Metric]:
        for name, text in _COUNTERS.items():
            counter = CounterMetricFamily(f"{PREFIX}usage_{name}", text, labels=_FILTERS)
            for labels, counts in self._meter.by_label.items():
                counter.add_metric([_as_label(each) for each in labels], getattr(counts, name))
            yield counter
        for name, attribute, text in (
            ("time_to_first_token", "first_token", "From arrival to the first byte of a stream."),
            ("request_duration", "duration", "From arrival to the end."),
        ):
            family = HistogramMetricFamily(f"{PREFIX}model_{name}_seconds", text, labels=["model"])
            for model, times in self._meter.times.items():
                histogram = getattr(times, attribute)
                family.add_metric([model], buckets_of(histogram), histogram.total_s)
            yield family
        gauge = GaugeMetricFamily(PREFIX + "model_open_requests", "Those that wait or run.", labels=["model"])
        text = "1 if requests wait while it has no worker."
        may_rest = GaugeMetricFamily(PREFIX + "model_may_scale_to_zero", text, labels=["model"])
        for route in self._fleet.routes.values():
            gauge.add_metric([route.name], route.open_requests)
            may_rest.add_metric([route.name], route.plan.spec.wait_for_workers_s > 0)
        yield from (gauge, may_rest)
        if self._access_log:
            text = "Requests left out of the access log."
            yield CounterMetricFamily(PREFIX + "unlogged_requests", text, self._access_log.dropped)


def _as_label(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
