"""Shares each router's canary metrics during a rollout, so that the gates are judged on the whole fleet's traffic."""

import msgspec
from msgspec import Struct

from worker.net.redis_link import RedisLink, expiring

from ..scheduling.canary import CanaryMetrics

REPORTS_TTL_MS = 60_000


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
            report = _decode(encoded)
            if report is None or report.revision < own.revision:
                outdated.append(field)
            elif report.revision == own.revision:
                reports[field.decode(errors="replace")] = report
        if outdated:
            await self._redis.call("HDEL", key, *outdated)
        return reports


def _decode(data: bytes) -> CanaryReport | None:
    try:
        return msgspec.json.decode(data, type=CanaryReport)
    except (ValueError, RecursionError):
        return None
