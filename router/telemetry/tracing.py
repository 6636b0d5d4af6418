"""OpenTelemetry spans, made from the request log's finished records, so that no request waits for them."""

import time
from http import HTTPMethod

from multidict import CIMultiDict
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanKind, StatusCode, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from worker.rendering.chat import MATCHED_PATHS

from .miss_attribution import CAUSES
from .request_log import Record
from .trace_context import TraceContext

EXPORT_TIMEOUT_S = 3.0  # also how long a collector that is down can delay a stop
MAX_TRACEPARENT_CHARS = 128
MAX_TRACESTATE_CHARS = 2048  # a longer one still reaches the worker, and is left out of the router's span

Attributes = dict[str, str | int | float | list[str] | None]

_PROPAGATOR = TraceContextTextMapPropagator()


class TraceStarter:
    """Gives each arriving request its trace context, in the process that serves it."""

    def __init__(self) -> None:
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        self._ids = RandomIdGenerator()

    def start(self, headers: CIMultiDict[str], method: str, scheme: str) -> TraceContext:
        """Without a valid `traceparent` it starts a trace. Samplers decide by its id, so `Tracing` will agree."""
        method = method if method in HTTPMethod.__members__ else "_OTHER"
        traceparent = headers.get("traceparent", "")[:MAX_TRACEPARENT_CHARS]
        if get_current_span(_extract(traceparent)).get_span_context().is_valid:
            tracestate = ",".join(headers.getall("tracestate", ()))
            kept_state = tracestate if len(tracestate) <= MAX_TRACESTATE_CHARS else ""
            return TraceContext(traceparent, kept_state, False, method, scheme)
        trace_id = self._ids.generate_trace_id()
        is_sampled = self._sampler.should_sample(Context(), trace_id, "route").decision is Decision.RECORD_AND_SAMPLE
        traceparent = f"00-{trace_id:032x}-{self._ids.generate_span_id():016x}-{is_sampled:02x}"
        return TraceContext(traceparent, "", True, method, scheme)


class _AnnouncedIds(RandomIdGenerator):
    """Gives a root span the ids that its worker has already been sent."""

    announced = INVALID_SPAN_CONTEXT

    def generate_trace_id(self) -> int:
        return self.announced.trace_id or super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.announced.span_id or super().generate_span_id()


class Tracing:
    """Exports one span for each finished request to an OTLP/HTTP collector: `endpoint`, or the environment's."""

    def __init__(self, endpoint: str | None) -> None:
        resource = Resource.create({SERVICE_NAME: "warmroute"}).merge(OTELResourceDetector().detect())
        url = endpoint and endpoint.removesuffix("/v1/traces") + "/v1/traces"
        self._ids = _AnnouncedIds()
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False, id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=EXPORT_TIMEOUT_S)))
        self._tracer = self._provider.get_tracer("warmroute")

    def close(self) -> None:
        self._provider.shutdown()

    def trace(self, record: Record) -> None:
        arrival_ns = time.time_ns() - _ns(time.monotonic() - record.arrival_s)
        name = f"route {record.path}" if record.path in MATCHED_PATHS else "route"
        given = record.trace
        parent = _extract(given.traceparent, given.tracestate) if given else Context()
        self._ids.announced = INVALID_SPAN_CONTEXT
        if given and given.is_root:
            self._ids.announced = get_current_span(parent).get_span_context()
            parent = Context()
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, start_time=arrival_ns)
        if not span.is_recording():
            return
        attributes = _request(record) | _placement(record)
        span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        if record.first_byte_s is not None:
            span.add_event("first byte", timestamp=arrival_ns + _ns(record.first_byte_s))
        if _error_type(record):
            span.set_status(StatusCode.ERROR, record.outcome)
        span.end(arrival_ns + _ns(record.duration_s or 0))


def _extract(traceparent: str, tracestate: str = "") -> Context:
    return _PROPAGATOR.extract({"traceparent": traceparent, "tracestate": tracestate})


def _error_type(record: Record) -> str | None:
    """The status, as the HTTP conventions ask; or the outcome, where the status does not show the failure."""
    if record.outcome not in ("failed", "broken"):
        return None
    return str(record.status) if record.status and record.status >= 500 else record.outcome


def _request(record: Record) -> Attributes:
    attributes: Attributes = {
        "http.request.method": record.trace.method if record.trace else None,
        "http.route": record.path if record.path in MATCHED_PATHS else None,
        "url.scheme": record.trace.scheme if record.trace else None,
        "url.path": record.path,
        "error.type": _error_type(record),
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
