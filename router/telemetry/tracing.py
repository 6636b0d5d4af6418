"""OpenTelemetry spans, made from the request log's finished records, so that no request waits for them."""

import time

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from worker.rendering.chat import MATCHED_PATHS

from .miss_attribution import CAUSES
from .request_log import Record

EXPORT_TIMEOUT_S = 3.0  # also how long a collector that is down can delay a stop

Attributes = dict[str, str | int | float | list[str] | None]


class Tracing:
    """Exports one span for each finished request to an OTLP/HTTP collector."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({SERVICE_NAME: "warmroute"}).merge(OTELResourceDetector().detect())
        exporter = OTLPSpanExporter(endpoint.removesuffix("/v1/traces") + "/v1/traces", timeout=EXPORT_TIMEOUT_S)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("warmroute")
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        self._provider.shutdown()

    def trace(self, record: Record) -> None:
        arrival_ns = time.time_ns() - _ns(time.monotonic() - record.arrival_s)
        name = f"route {record.path}" if record.path in MATCHED_PATHS else "route"
        parent = self._propagator.extract({"traceparent": record.traceparent})
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, start_time=arrival_ns)
        if not span.is_recording():
            return
        attributes = _request(record) | _placement(record)
        span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        if record.first_byte_s is not None:
            span.add_event("first byte", timestamp=arrival_ns + _ns(record.first_byte_s))
        if record.outcome in ("failed", "broken"):
            span.set_status(StatusCode.ERROR, record.outcome)
        span.end(arrival_ns + _ns(record.duration_s or 0))


def _request(record: Record) -> Attributes:
    attributes: Attributes = {
        "url.path": record.path,
        "http.response.status_code": record.status,
        "gen_ai.request.model": record.model,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "warmroute.request_id": record.id,
        "warmroute.tenant": record.tenant or None,
        "warmroute.outcome": record.outcome,
        "warmroute.failed_on": record.failed_on or None,
    }
    if breakdown := record.breakdown:
        attributes["gen_ai.usage.input_tokens"] = breakdown.prompt_tokens
        attributes["warmroute.cached_tokens"] = None if breakdown.missed_tokens.unknown else breakdown.cached_tokens
        for cause in CAUSES:
            attributes[f"warmroute.missed_tokens.{cause}"] = getattr(breakdown.missed_tokens, cause) or None
    return attributes


def _placement(record: Record) -> Attributes:
    placement = record.placement
    if placement is None:
        return {}
    attributes: Attributes = {
        "warmroute.worker": placement.chosen,
        "warmroute.reason": placement.reason,
        "warmroute.predicted_tokens": placement.prediction.predicted_tokens,
        "warmroute.best_tokens": placement.prediction.best_tokens,
        "warmroute.held_s": record.held_s,
    }
    for candidate in placement.workers:
        if candidate.id == placement.chosen:
            attributes |= {"warmroute.index": candidate.index, "warmroute.cost_s": candidate.cost_s}
            attributes |= {f"warmroute.terms_s.{term}": seconds for term, seconds in candidate.terms_s.items()}
    return attributes


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)
