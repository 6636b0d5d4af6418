"""The hit rate that a thrashing fleet would have with larger caches, by its workers' own estimates."""

import asyncio
import time
from collections import deque

import msgspec
from msgspec import Struct

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError
from ..fleet.fleet import Fleet
from ..telemetry.miss_attribution import MissAttribution

IDLE_INTERVAL_S = 1.0
POLL_INTERVAL_S = 5.0
TIMEOUT_S = 2.0
ASKED_WORKERS = 16
KEPT_READINGS = 60
STEADY_READINGS = 13  # a minute's. An estimate from fewer swings widely
MULTIPLES = ("1.5x", "2x", "4x")

Reading = tuple[float, ...]  # a worker's tokens since its start: prompt, hit, and hit at each of `MULTIPLES`


class CacheEstimate(Struct):
    """The present hit rate, and the one expected at each of `MULTIPLES` of the cache's size."""

    hit_rate: float
    estimated_hit_rate: dict[str, float]
    period_s: float | None = None  # of the traffic that both cover. None: since the workers started


class _Stats(Struct):
    hit_tokens: int
    miss_tokens: int
    estimated_hit_rate: dict[str, float]


def estimate(readings: list[deque[Reading]]) -> CacheEstimate | None:
    """Covers the tokens served between each worker's first and last reading. Until those are enough, it covers all."""
    recent = []
    for of_worker in readings:
        first, last = of_worker[0], of_worker[-1]
        if last[0] > first[0] and len(of_worker) >= STEADY_READINGS:
            recent.append(tuple(after - before for before, after in zip(first, last, strict=True)))
    rows = recent or [of_worker[-1] for of_worker in readings]
    totals = [sum(column) for column in zip(*rows, strict=True)]
    if not totals or totals[0] <= 0:
        return None
    hit_rate, *larger = (tokens / totals[0] for tokens in totals[1:])
    period_s = POLL_INTERVAL_S * (max(map(len, readings)) - 1) if recent else None
    return CacheEstimate(hit_rate, dict(zip(MULTIPLES, larger, strict=True)), period_s)


class Estimator:
    """Polls `/cache/stats` on a sample of the workers while the fleet thrashes, and keeps the result in `latest`."""

    def __init__(self, fleet: Fleet, misses: MissAttribution, control: Control) -> None:
        self.latest: CacheEstimate | None = None
        self._fleet = fleet
        self._misses = misses
        self._control = control

    async def run(self) -> None:
        readings: dict[str, deque[Reading]] = {}
        while True:
            thrashing = self._misses.thrashing(time.monotonic())
            readings = await self._poll(readings) if thrashing else {}
            self.latest = estimate(list(readings.values()))
            await asyncio.sleep(POLL_INTERVAL_S if thrashing else IDLE_INTERVAL_S)

    async def _poll(self, earlier: dict[str, deque[Reading]]) -> dict[str, deque[Reading]]:
        """Adds a reading for each sampled worker, by URL. Workers that give none are dropped."""
        urls = self._sample()
        readings = {}
        for url, reading in zip(urls, await asyncio.gather(*map(self._read, urls)), strict=True):
            if reading is None:
                continue
            of_worker = earlier.get(url)
            if of_worker is None or reading[0] < of_worker[-1][0]:  # a count that fell shows a restart
                of_worker = deque(maxlen=KEPT_READINGS)
            of_worker.append(reading)
            readings[url] = of_worker
        return readings

    def _sample(self) -> list[str]:
        members = self._fleet.ready()
        urls = list(dict.fromkeys(member.feed_url or member.url for member in members if member.announcement))
        return urls[:: max(1, len(urls) // ASKED_WORKERS)][:ASKED_WORKERS]

    async def _read(self, url: str) -> Reading | None:
        """None if the call fails, or if the worker has served nothing, so that its estimates are null."""
        control = self._control
        try:
            reply = await control.call("GET", f"{url}/cache/stats", timeout_s=TIMEOUT_S, headers=control.admin_headers)
            stats = msgspec.json.decode(reply, type=_Stats)
            tokens = float(stats.hit_tokens + stats.miss_tokens)
            return tokens, float(stats.hit_tokens), *(tokens * stats.estimated_hit_rate[key] for key in MULTIPLES)
        except (*CONTROL_FAULTS, RefusedError, ValueError, KeyError, OverflowError, RecursionError):
            return None
