"""Passes on what discovery sees, when it has changed."""

import logging
from collections.abc import Mapping

from worker.net.http import join_host_port, normalize_url

from .endpoints import Presence, Report

log = logging.getLogger("warmroute.fleet")


def server_url(scheme: str, host: str, port: int) -> str:
    """Normalized as a pool's `urls` are, so that one server has one URL."""
    return normalize_url(f"{scheme}://{join_host_port(host, port)}")


class ChangesOnly:
    """Wraps a `Report` to drop repeats. It never raises, so that a fault in the receiver cannot end a watch."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._workers: Mapping[str, Presence] | None = None
        self._problem: str | None = None

    def __call__(self, workers: Mapping[str, Presence] | None, problem: str | None) -> None:
        if problem == self._problem and workers in (None, self._workers):
            return
        try:
            self._report(workers, problem)
        except Exception:
            log.exception("could not apply a change of workers")
            return
        self._problem = problem
        if workers is not None:
            self._workers = dict(workers)
