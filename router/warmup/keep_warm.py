"""Pins on an engine that has none: a one-token request now and then, and a measure of how well that works."""

import time

from msgspec import Struct

from ..fleet.member import Member
from ..fleet.pool import TokenizationProfile
from ..scheduling.request import TokenizedRequest
from .pin_copies import PinCopy
from .pin_holder import PIN_FAULTS, PIN_TIMEOUT_S
from .prefiller import Prefill, Prefiller

REFRESH_S = 20.0  # each request also moves the prefix to the back of the engine's eviction order
REWARM_S = 2.0  # the least time between two requests
CHECKS_AVERAGED = 300


class _WarmPrefix(Struct):
    """Implements `HeldPin`."""

    prefill: Prefill
    request: TokenizedRequest | None = None
    rendered_for: TokenizationProfile | None = None
    tokens: int = 0  # by the engine's count
    sent_s: float = 0.0
    residency: float | None = None
    checks: int = 0

    def note_check(self, cached_share: float) -> None:
        self.checks = min(self.checks + 1, CHECKS_AVERAGED)
        mean = self.residency or 0.0
        self.residency = mean + (min(1.0, cached_share) - mean) / self.checks


class KeptWarm:
    """Implements `PinHolder`. It sends each prefix every 20 s, and sooner if the worker's feed shows it evicted."""

    best_effort = True

    def __init__(self, member: Member, prefiller: Prefiller) -> None:
        self.held: dict[str, _WarmPrefix] = {}
        self._member = member
        self._kv_cache = member.view.kv_cache
        self._prefiller = prefiller

    async def refresh(self) -> None:
        """The engine knows nothing of pins, so there is nothing to ask it."""

    def is_due(self, copy: PinCopy) -> bool:
        """Where the feed lists the prefix's blocks, each call is also one check of its residency."""
        prefix = self.held.get(copy.label)
        if prefix is None:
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

    async def pin(self, copy: PinCopy) -> None:
        member = self._member
        is_renewal = copy.label in self.held
        prefix = self.held[copy.label] if is_renewal else _WarmPrefix(Prefill.of_pin(copy.pin, member.first_model))
        if prefix.rendered_for != member.tokenization:
            prefix.rendered_for = member.tokenization
            prefix.request = await self._prefiller.render_for(member, prefix.prefill)
        try:
            usage = await self._prefiller.send(member, prefix.prefill, prefix.request, PIN_TIMEOUT_S)
        except PIN_FAULTS:
            self.held.pop(copy.label, None)
            raise
        if is_renewal and self._kv_cache.quality != "exact" and usage.cached_tokens is not None:
            prefix.note_check(usage.cached_tokens / (usage.prompt_tokens or 1))
        prefix.sent_s = time.monotonic()
        prefix.tokens = usage.prompt_tokens or prefix.tokens
        self.held[copy.label] = prefix

    async def unpin(self, label: str) -> None:
        self.held.pop(label, None)

    def _hittable_tokens(self, request: TokenizedRequest) -> int:
        """The most of the prefix that the feed can show as a hit. It shows nothing from the first image on."""
        size = self._kv_cache.block_size
        blocks = min(request.chains(size)[0].hittable, (request.true_tokens - 1) // size)
        return size * max(0, blocks - self._kv_cache.usable.dropped_blocks)
