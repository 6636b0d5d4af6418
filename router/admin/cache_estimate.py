"""What a larger cache would buy a fleet that thrashes, by its workers' own estimates."""

import asyncio
import operator
import time
from collections import deque

import msgspec
from msgspec import Struct

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError
from ..fleet.fleet import Fleet
from ..telemetry.miss_attribution import MissAttribution

CHECK_S = 1.0
REST_S = 5.0
TIMEOUT_S = 2.0
ASKED_WORKERS = 16
KEPT_READINGS = 60
MULTIPLES = ("1.5x", "2x", "4x")

Reading = tuple[float, ...]  # a worker's tokens since its start: prompt, hit, and hit at each of `MULTIPLES`


class CacheEstimate(Struct):
    hit_rate: float
    estimated_hit_rate: dict[str, float]


class _Stats(Struct):
    hit_tokens: int
    miss_tokens: int
    estimated_hit_rate: dict[str, float]


def estimate(readings: list[deque[Reading]]) -> CacheEstimate | None:
    """Over what each worker has served between its readings, or since its start until there is any of that."""
    lately = [tuple(map(operator.sub, each[-1], each[0])) for each in readings if each[-1][0] > each[0][0]]
    totals = [sum(column) for column in zip(*lately or [each[-1] for each in readings], strict=True)]
    if not totals or totals[0] <= 0:
        return None
    hit_rate, *larger = (tokens / totals[0] for tokens in totals[1:])
    return CacheEstimate(hit_rate, dict(zip(MULTIPLES, larger, strict=True)))


class Estimator:
    def __init__(self, fleet: Fleet, misses: MissAttribution, control: Control) -> None:
        self.latest: CacheEstimate | None = None
        self._fleet = fleet
        self._misses = misses
        self._control = control

    async def run(self) -> None:
        """Workers are asked only while the fleet thrashes."""
        readings: dict[str, deque[Reading]] = {}
        while True:
            thrashing = self._misses.thrashing(time.monotonic())
            urls, earlier, readings = self._sample() if thrashing else [], readings, {}
            for url, reading in zip(urls, await asyncio.gather(*map(self._read, urls)), strict=True):
                if reading:
                    goes_on = url in earlier and earlier[url][-1][0] <= reading[0]  # or else it has restarted
                    readings[url] = earlier[url] if goes_on else deque(maxlen=KEPT_READINGS)
                    readings[url].append(reading)
            self.latest = estimate(list(readings.values()))
            await asyncio.sleep(REST_S if thrashing else CHECK_S)

    def _sample(self) -> list[str]:
        members = self._fleet.ready()
        urls = list(dict.fromkeys(member.feed_url or member.url for member in members if member.announcement))
        return urls[:: max(1, len(urls) // ASKED_WORKERS)][:ASKED_WORKERS]

    async def _read(self, url: str) -> Reading | None:
        """None also from a worker that has served nothing, whose estimates are null."""
        control = self._control
        try:
            reply = await control.call("GET", f"{url}/cache/stats", timeout_s=TIMEOUT_S, headers=control.admin_headers)
            stats = msgspec.json.decode(reply, type=_Stats)
            tokens = float(stats.hit_tokens + stats.miss_tokens)
            return tokens, float(stats.hit_tokens), *(tokens * stats.estimated_hit_rate[key] for key in MULTIPLES)
        except (*CONTROL_FAULTS, RefusedError, ValueError, KeyError, OverflowError, RecursionError):
            return None
