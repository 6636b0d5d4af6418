"""Sets up the optional consumers of finished requests: the debug log and OpenTelemetry. Both are off by default."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from worker.net.http import normalize_url
from worker.protocol.errors import SetupError

from .debug_log import log, log_request
from .request_log import Record


@contextlib.contextmanager
def watching(otlp_endpoint: str | None) -> Iterator[list[Callable[[Record], None]]]:
    watchers: list[Callable[[Record], None]] = [log_request] if log.isEnabledFor(logging.DEBUG) else []
    if not otlp_endpoint:
        yield watchers
        return
    try:
        from .tracing import Tracing  # OpenTelemetry is an optional dependency
    except ImportError:
        raise SetupError('traces need OpenTelemetry: in the checkout, run pip install ".[tracing]"') from None
    with contextlib.closing(Tracing(normalize_url(otlp_endpoint))) as tracing:
        yield [*watchers, tracing.trace]
