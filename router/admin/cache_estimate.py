"""What a larger cache would buy a fleet that thrashes, by its workers' own estimates."""

import asyncio
import time

import msgspec
from msgspec import Struct

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError
from ..gateway.services import Services

CHECK_S = 1.0
REST_S = 5.0
TIMEOUT_S = 2.0
ASKED_WORKERS = 16
MULTIPLES = ("1.5x", "2x", "4x")


class CacheEstimate(Struct):
    """Of the workers that answered, since they started, weighted by their prompt tokens."""

    workers: int
    hit_rate: float
    estimated_hit_rate: dict[str, float]


class _Stats(Struct):
    hit_tokens: int
    miss_tokens: int
    estimated_hit_rate: dict[str, float]


class Estimator:
    def __init__(self, services: Services, control: Control) -> None:
        self.latest: CacheEstimate | None = None
        self._services = services
        self._control = control

    async def run(self) -> None:
        """Workers are asked only while the fleet thrashes."""
        while True:
            thrashing = self._services.journal.ledger.thrashing(time.monotonic())
            self.latest = await self._estimate() if thrashing else None
            await asyncio.sleep(REST_S if thrashing else CHECK_S)

    async def _estimate(self) -> CacheEstimate | None:
        members = self._services.fleet.ready()
        urls = list(dict.fromkeys(member.feed_url or member.url for member in members if member.announcement))
        asked = urls[:: max(1, len(urls) // ASKED_WORKERS)][:ASKED_WORKERS]
        answers = [stats for stats in await asyncio.gather(*map(self._ask, asked)) if stats]
        weighted = [(stats.hit_tokens + stats.miss_tokens, stats.estimated_hit_rate) for stats in answers]
        if (prompt_tokens := sum(tokens for tokens, _ in weighted)) <= 0:
            return None
        rates = {key: sum(tokens * each[key] for tokens, each in weighted) / prompt_tokens for key in MULTIPLES}
        return CacheEstimate(len(answers), sum(stats.hit_tokens for stats in answers) / prompt_tokens, rates)

    async def _ask(self, url: str) -> _Stats | None:
        """None also from a worker that has served nothing, whose estimates are null."""
        control = self._control
        try:
            reply = await control.call("GET", f"{url}/cache/stats", timeout_s=TIMEOUT_S, headers=control.admin_headers)
            stats = msgspec.json.decode(reply, type=_Stats)
        except (*CONTROL_FAULTS, RefusedError, ValueError, RecursionError):
            return None
        return stats if stats.estimated_hit_rate.keys() >= set(MULTIPLES) else None
