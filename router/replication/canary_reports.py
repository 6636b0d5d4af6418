"""Shares each router's canary metrics during a rollout, so that the gates are judged on the whole fleet's traffic."""

import logging

import msgspec
from msgspec import Struct

from worker.net.redis_link import RedisLink, expiring
from worker.protocol.feed import MAX_COUNT

from ..scheduling.canary import CanaryMetrics

log = logging.getLogger("warmroute.rollout")

REPORTS_TTL_MS = 60_000
MAX_LOG_TTFT = 30.0


class CanaryStep(Struct):
    """One model's metrics in one rollout step, on the new pools and on the old."""

    step: int
    new: CanaryMetrics
    old: CanaryMetrics


class CanaryReport(Struct):
    """One router's canary metrics for the rollout of `revision`, at the Unix time `at`."""

    revision: int
    at: float
    models: dict[str, CanaryStep]


class CanaryReports:
    """A Redis hash with one report for each router. Without Redis, a router sees only its own."""

    def __init__(self, redis: RedisLink | None) -> None:
        self._redis = redis

    async def exchange(self, router_id: str, own: CanaryReport) -> dict[str, CanaryReport]:
        """Publishes `own`, and returns all reports on the same revision, by router. It deletes those on older ones."""
        if self._redis is None:
            return {router_id: own}
        key = self._redis.keys.witnesses
        publish = expiring(REPORTS_TTL_MS, "HSET", key, router_id, msgspec.json.encode(own))
        _, flat = await self._redis.batch([publish, ("HGETALL", key)])
        reports = {}
        outdated = []
        for field, encoded in zip(flat[::2], flat[1::2], strict=True):
            report = _decode(field, encoded)
            if report is None or report.revision < own.revision:
                outdated.append(field)
            elif report.revision == own.revision:
                reports[field.decode(errors="replace")] = report
        if outdated:
            await self._redis.call("HDEL", key, *outdated)
        return reports


def _decode(router_id: bytes, data: bytes) -> CanaryReport | None:
    try:
        report = msgspec.json.decode(data, type=CanaryReport)
        for step in report.models.values():
            _check_ranges(step.new)
            _check_ranges(step.old)
    except (ValueError, RecursionError) as error:
        log.warning("dropping the canary metrics of router %r: %s", router_id.decode(errors="replace"), error)
        return None
    return report


def _check_ranges(metrics: CanaryMetrics) -> None:
    """Raises ValueError for numbers that no requests add up to, and on which the gates could overflow."""
    counts = [metrics.samples, metrics.errors]
    for sums in metrics.kinds.values():
        counts += [sums.requests, sums.prompt_tokens, sums.cached_tokens, sums.uncounted]
        if abs(sums.log_ttft) > MAX_LOG_TTFT * sums.requests:
            raise ValueError("its times to first token are out of range")
    if not all(0 <= count <= MAX_COUNT for count in counts):
        raise ValueError("a count is out of range")
