"""Sets up the optional consumers of finished requests: the debug log and OpenTelemetry. Both are off by default."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

from multidict import CIMultiDict

from worker.net.http import normalize_url
from worker.protocol.errors import SetupError

from .debug_log import log, log_request
from .request_log import Record
from .trace_context import TraceContext

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_NOT_INSTALLED = 'traces need OpenTelemetry: in the checkout, run pip install ".[tracing]"'


def is_tracing(otlp_endpoint: str | None) -> bool:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    return bool(otlp_endpoint) or (_variables_name_collector() and not _obstacle())


def trace_starter() -> Callable[[CIMultiDict[str], str, str], TraceContext]:
    """Only where `is_tracing`."""
    from .tracing import TraceStarter  # OpenTelemetry is an optional dependency

    return TraceStarter().start


@contextlib.contextmanager
def watching(otlp_endpoint: str | None) -> Iterator[list[Callable[[Record], None]]]:
    watchers: list[Callable[[Record], None]] = [log_request] if log.isEnabledFor(logging.DEBUG) else []
    if not is_tracing(otlp_endpoint):
        # A platform may set these variables for every program, so they never stop the start.
        if _variables_name_collector() and (obstacle := _obstacle()):
            log.warning("the OTEL_EXPORTER_OTLP_* variables name a collector, but it gets no spans, since %s", obstacle)
        yield watchers
        return
    try:
        from .tracing import Tracing
    except ImportError:
        raise SetupError(_NOT_INSTALLED) from None
    with contextlib.closing(Tracing(normalize_url(otlp_endpoint) if otlp_endpoint else None)) as tracing:
        yield [*watchers, tracing.trace]


def _variables_name_collector() -> bool:
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")
    return "otlp" in map(str.strip, exporters) and bool(_first_set(_ENDPOINT_VARIABLES))


def _obstacle() -> str | None:
    """Why the collector that the variables name cannot be used."""
    if _first_set(_PROTOCOL_VARIABLES).lower() == "grpc":
        return "they ask for gRPC: give --otlp-endpoint its OTLP/HTTP address"
    try:
        from . import tracing  # noqa: F401
    except ImportError:
        return _NOT_INSTALLED
    return None


def _first_set(variables: tuple[str, ...]) -> str:
    values = (os.environ.get(name, "").strip() for name in variables)
    return next(filter(None, values), "")
