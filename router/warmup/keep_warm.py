"""Pins on an engine that has none: a one-token request now and then, and a measure of how well that works."""

import asyncio
import math
import time

from msgspec import Struct

from ..fleet.member import Member
from ..fleet.pool import TokenizationProfile
from ..scheduling.replicas import Replicas
from ..scheduling.request import TokenizedRequest
from ..scheduling.warmings import Warming, WarmKey
from .pin_copies import PinCopy
from .pin_holder import PIN_FAULTS, PIN_TIMEOUT_S, Turns
from .prefiller import Prefill, Prefiller

REFRESH_S = 20.0  # each request also moves the prefix to the back of the engine's eviction order
REWARM_S = 2.0  # the least time between two requests
CHECKS_AVERAGED = 300
STAND_BY_S = 3.0  # the first stand-by router's wait for the one in charge; the last one waits twice as long
PEER_POLL_S = 0.1


class _WarmPrefix(Struct):
    """Implements `HeldPin`."""

    prefill: Prefill
    request: TokenizedRequest | None = None
    rendered_for: TokenizationProfile | None = None
    tokens: int = 0  # by the engine's count
    sent_s: float = -math.inf  # by any router
    residency: float | None = None
    checks: int = 0

    def note_check(self, cached_share: float) -> None:
        self.checks = min(self.checks + 1, CHECKS_AVERAGED)
        mean = self.residency or 0.0
        self.residency = mean + (min(1.0, cached_share) - mean) / self.checks


class KeptWarm:
    """Implements `PinHolder`. It sends each prefix every 20 s, and sooner if the worker's feed shows it evicted.

    Routers report these requests to each other. The one that sent a prefix last is in charge of it. The others take its
    request for their own, and send only if it does not come.
    """

    best_effort = True

    def __init__(self, member: Member, prefiller: Prefiller, replicas: Replicas) -> None:
        self.held: dict[str, _WarmPrefix] = {}
        self._member = member
        self._kv_cache = member.view.kv_cache
        self._prefiller = prefiller
        self._replicas = replicas
        self._warmings = replicas.warmings
        self._turns = Turns()

    async def refresh(self) -> None:
        """The engine knows nothing of pins, so there is nothing to ask it."""

    def is_due(self, copy: PinCopy) -> bool:
        """Where the feed lists the prefix's blocks, each call is also one check of its residency."""
        prefix = self.held.get(copy.label)
        if prefix is None or self._peers_warming(self._key(copy), prefix):
            return True
        age_s = time.monotonic() - prefix.sent_s
        request = prefix.request
        if request and request.rendered and self._kv_cache.quality == "exact" and age_s >= REWARM_S / 2:
            hittable_tokens = self._hittable_tokens(request)
            cached_tokens = self._kv_cache.match(request, time.monotonic()).confirmed_tokens
            prefix.note_check(cached_tokens / hittable_tokens if hittable_tokens else 0.0)
            if cached_tokens < hittable_tokens:
                return age_s >= REWARM_S
        return age_s >= REFRESH_S

    async def pin(self, copy: PinCopy, at_once: bool) -> None:
        member = self._member
        key = self._key(copy)
        prefix = self.held.get(copy.label) or _WarmPrefix(Prefill.of_pin(copy.pin, member.first_model))
        tokenization = member.tokenization
        if prefix.rendered_for != tokenization:
            prefix.request = await self._prefiller.render_for(member, prefix.prefill)
            prefix.rendered_for = tokenization
        warming = None if at_once else await self._stand_by(key, prefix)
        if warming:
            self._adopt(warming, prefix)
        else:
            try:
                await self._send(key, prefix)
            except PIN_FAULTS:
                self.held.pop(copy.label, None)
                raise
        self.held[copy.label] = prefix

    async def unpin(self, label: str) -> None:
        self.held.pop(label, None)

    def _key(self, copy: PinCopy) -> WarmKey:
        return self._member.view.id, copy.label

    def _peers_warming(self, key: WarmKey, prefix: _WarmPrefix) -> Warming | None:
        """Another router's, if it is recent and this one has not adopted it yet."""
        latest = self._warmings.latest.get(key)
        if latest is None or latest.router_id == self._replicas.id:
            return None
        return latest if latest.sent_s > max(prefix.sent_s, time.monotonic() - REFRESH_S) else None

    async def _stand_by(self, key: WarmKey, prefix: _WarmPrefix) -> Warming | None:
        """Waits for another router to send the prefix. None once it is this router's turn."""
        replicas = self._replicas
        until_s = time.monotonic() + STAND_BY_S * (1 + replicas.replica_index / len(replicas))
        while not (warming := self._peers_warming(key, prefix)):
            is_our_turn = self._is_in_charge(key) or time.monotonic() >= until_s
            if is_our_turn and not self._warmings.is_running_elsewhere(key):
                return None
            await asyncio.sleep(PEER_POLL_S)
        return warming

    def _is_in_charge(self, key: WarmKey) -> bool:
        latest = self._warmings.latest.get(key)
        if latest and latest.router_id in self._replicas:
            return latest.router_id == self._replicas.id
        return self._replicas.replica_index == 0

    def _adopt(self, warming: Warming, prefix: _WarmPrefix) -> None:
        prefix.sent_s = warming.sent_s
        prefix.tokens = warming.tokens
        if self._kv_cache.quality != "exact":  # then only the replies show what is cached
            prefix.residency = warming.residency
            if prefix.request:
                self._member.note_prefill(prefix.request, time.monotonic())

    async def _send(self, key: WarmKey, prefix: _WarmPrefix) -> None:
        self._warmings.running.add(key)
        try:
            async with self._turns.take():
                usage = await self._prefiller.send(self._member, prefix.prefill, prefix.request, PIN_TIMEOUT_S)
        finally:
            self._warmings.running.discard(key)
        is_renewal = prefix.sent_s > -math.inf
        if is_renewal and self._kv_cache.quality != "exact" and usage.cached_tokens is not None:
            prefix.note_check(usage.cached_tokens / (usage.prompt_tokens or 1))
        prefix.sent_s = time.monotonic()
        prefix.tokens = usage.prompt_tokens or prefix.tokens
        self._warmings.note_sent(key, prefix.tokens, prefix.residency, prefix.sent_s)

    def _hittable_tokens(self, request: TokenizedRequest) -> int:
        """The most of the prefix that the feed can show as a hit. It shows nothing from the first image on."""
        size = self._kv_cache.block_size
        blocks = min(request.chains(size)[0].hittable, (request.true_tokens - 1) // size)
        return size * max(0, blocks - self._kv_cache.usable.dropped_blocks)
