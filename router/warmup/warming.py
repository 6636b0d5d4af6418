"""Gives a worker the pins and the hottest shared prefixes before it gets clients' requests."""

import math
import time
from collections.abc import Callable

from worker.net.shortage import is_own_shortage
from worker.protocol.pins import NamedPin

from ..fleet.control import CONTROL_FAULTS, RefusedError, describe
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..fleet.route import Route
from .hot_prefixes import HotPrefixes
from .prefiller import Prefill, Prefiller

BUDGET_S = 120.0
CACHE_SHARE = 0.5  # the most of a cache that a warm-up fills
ATTEMPTS = 2


class Warmer:
    """Chooses the prefixes for a worker that joins or returns, within a budget of time and of cache."""

    def __init__(
        self, fleet: Fleet, prefiller: Prefiller, pins: Callable[[], list[NamedPin]], hot: HotPrefixes
    ) -> None:
        self._fleet = fleet
        self._prefiller = prefiller
        self._pins = pins
        self._hot = hot

    async def warm(self, member: Member) -> None:
        """A failure is reported and counted against a rollout. It does not keep the worker from serving."""
        until_s = time.monotonic() + BUDGET_S
        room_tokens = (CACHE_SHARE * member.view.kv_cache.capacity_tokens) or math.inf
        for route in self._fleet.routes_of(member):
            for prefill in self._prefills(route, member):
                if not route.candidates(None):  # clients have no other worker, so they cannot wait for this one
                    break
                if room_tokens <= 0 or time.monotonic() > until_s or member.weights.is_held:
                    break
                member.note_warmup_started()
                try:
                    room_tokens -= await self._send(member, prefill, until_s)
                except (*CONTROL_FAULTS, RefusedError) as error:
                    if is_own_shortage(error):
                        return
                    problem = f"its warm-up failed: {describe(error)}"
                    member.note_warmup_failure(problem)
                    self._fleet.note_fault(member, problem)
                    return

    def _prefills(self, route: Route, member: Member) -> list[Prefill]:
        """The pins first, and then the shared prefixes, hottest first."""
        prefills = []
        for pin in self._pins():
            if self._fleet.route(pin.model) in (route, None) and member.serves(pin.model):
                prefills.append(Prefill.of_pin(pin, route.name or member.first_model))
        hottest = self._hot.hottest(route.name, time.monotonic())
        return prefills + [Prefill(prefix.path, prefix.body) for prefix in hottest]

    async def _send(self, member: Member, prefill: Prefill, until_s: float) -> int:
        """Returns the tokens that it added to the worker's cache. A prefix that is cached already is not sent."""
        request = await self._prefiller.render_for(member, prefill)
        if request is None:
            return 0
        kv_cache = member.view.kv_cache
        match = kv_cache.match(request, time.monotonic())
        never_hit_tokens = kv_cache.block_size * (1 + kv_cache.usable.dropped_blocks)
        if request.tokens - match.confirmed_tokens <= never_hit_tokens:
            return 0
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                await self._prefiller.send(member, prefill, request, max(1.0, until_s - time.monotonic()))
                break
            except (*CONTROL_FAULTS, RefusedError) as error:
                if isinstance(error, RefusedError) and error.status < 500:  # a model or route that it does not have
                    return 0
                if not attempts_left:
                    raise
        return request.tokens - match.tokens
