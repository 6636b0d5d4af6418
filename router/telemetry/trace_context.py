"""What a request's span needs to know of its arrival. It imports no OpenTelemetry, which is optional."""

from msgspec import Struct


class TraceContext(Struct, frozen=True):
    """The W3C trace context that the worker gets, and how the request came."""

    traceparent: str
    tracestate: str
    is_root: bool  # the client gave none, so `traceparent` names the router's own span
    method: str
    scheme: str
