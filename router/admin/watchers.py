"""Decides who is told of each finished request. By default, nobody is."""

import contextlib
import logging
from collections.abc import Iterator

from worker.protocol.errors import SetupError
from worker.protocol.http import normalize_url

from ..gateway.journal import Journal
from .request_log import log, log_request


@contextlib.contextmanager
def watching(journal: Journal, otlp_endpoint: str | None) -> Iterator[None]:
    if log.isEnabledFor(logging.DEBUG):
        journal.watchers.append(log_request)
    if not otlp_endpoint:
        yield
        return
    try:
        from .tracing import Tracing
    except ImportError:
        raise SetupError('traces need OpenTelemetry: in the checkout, run pip install ".[tracing]"') from None
    with contextlib.closing(Tracing(normalize_url(otlp_endpoint))) as tracing:
        journal.watchers.append(tracing.trace)
        yield
