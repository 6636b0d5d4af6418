"""Pins on engines that have none: a one-token request now and then, and a measure of how well that works."""

import time
from typing import Any

from worker.protocol.errors import RequestError
from worker.protocol.hashing import chain_root
from worker.protocol.pins import NamedPin, PinReport
from worker.protocol.stream_events import Usage

from ..fleet.control import Control
from ..fleet.member import Member
from ..scheduling.request import TokenizedRequest

REFRESH_S = 20.0  # each request also moves the prefix to the back of the engine's eviction order
REWARM_S = 2.0  # the least time between two requests
CHECKS_AVERAGED = 300


class Warmth:
    """One pin on one engine."""

    def __init__(self, pin: NamedPin, member: Member) -> None:
        self.residency: float | None = None  # the share of it that was cached, over the latest checks
        self._member = member
        self._path, self._body = warming_request(pin.prefix_body(), pin.model or next(iter(member.models or ()), None))
        self._request = self._render(pin)
        self._tokens = 0
        self._checks = 0
        self._warmed_s = 0.0

    def is_due(self) -> bool:
        """Where there is a feed, each call is one check."""
        age_s, view = time.monotonic() - self._warmed_s, self._member.view
        if self._request and view.kv_cache.quality == "exact" and age_s >= REWARM_S / 2:
            size = view.kv_cache.block_size
            whole_tokens = size * max(0, self._request.chains(size)[0].hittable - view.kv_cache.usable.dropped_blocks)
            cached_tokens = view.match(self._request, time.monotonic()).confirmed_tokens
            self._note(cached_tokens / whole_tokens if whole_tokens else 0.0)
            return age_s >= (REWARM_S if cached_tokens < whole_tokens else REFRESH_S)
        return age_s >= REFRESH_S

    async def warm(self, control: Control, timeout_s: float) -> PinReport:
        member, usage = self._member, Usage()
        url, headers = member.url + self._path, member.view.headers
        usage.read(await control.call("POST", url, timeout_s=timeout_s, body=self._body, headers=headers))
        if self._warmed_s and member.view.kv_cache.quality != "exact" and usage.cached_tokens is not None:
            self._note(usage.cached_tokens / (usage.prompt_tokens or 1))
        self._warmed_s, self._tokens = time.monotonic(), usage.prompt_tokens or self._tokens
        if self._request and member.view.kv_cache.quality != "exact":
            member.view.kv_cache.note_sent(self._request)
        return PinReport("", True, self._tokens, self._tokens // member.view.kv_cache.block_size, "", None)

    def _note(self, share: float) -> None:
        self._checks = min(self._checks + 1, CHECKS_AVERAGED)
        self.residency = (self.residency or 0.0) + (min(1.0, share) - (self.residency or 0.0)) / self._checks

    def _render(self, pin: NamedPin) -> TokenizedRequest | None:
        renderer, engine, _ = self._member.tokenization
        try:
            prompts = renderer.prompts(self._path, self._body, engine.chat) if renderer else None
        except RequestError:
            return None
        adapter = pin.model if pin.model in self._member.adapters else None
        return TokenizedRequest([prompts[0].tokens], chain_root(pin.cache_salt, adapter)) if prompts else None


def warming_request(prefix: dict[str, Any], model: str | None) -> tuple[str, dict[str, Any]]:
    """The path and body that make any OpenAI server compute a prefix."""
    path = "/v1/chat/completions" if "messages" in prefix else "/v1/completions"
    return path, prefix | {"max_tokens": 1, "temperature": 0} | ({"model": model} if model else {})
