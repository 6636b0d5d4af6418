"""Checks one worker's health, and learns which models it serves and where its feed is."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from worker.net.http import normalize_url
from worker.protocol.errors import SetupError
from worker.protocol.feed import Health

from .control import CONTROL_FAULTS, Control, RefusedError, describe
from .member import Member
from .token_probes import probe_tokens

log = logging.getLogger("warmroute.fleet")

INTERVAL_S = 1.0
UNREADY_INTERVAL_S = 0.25
TIMEOUT_S = 3.0
SIDECAR_TIMEOUT_S = 1.0
FAILURES_TO_DOWN = 2
SILENCES_TO_GIVE_UP = 4  # a worker that refuses may be finishing its requests; a frozen one says nothing
MODELS_INTERVAL_S = 3.0
FIRST_INDEX_WAIT_S = 1.0
PROBE_AGAIN_S = 10.0


class _Models(Struct):
    data: list[dict[str, Any]]


class HealthCheck:
    def __init__(
        self,
        member: Member,
        control: Control,
        on_change: Callable[[], None],
        warm: Callable[[Member], Awaitable[None]],
        mark_down: Callable[[Member, str], None],
        give_up: Callable[[Member], None],
    ) -> None:
        self._warm = warm
        self._mark_down = mark_down
        self._member = member
        self._control = control
        self._on_change = on_change
        self._give_up = give_up
        self._failures = self._silences = 0
        self._models_due_s = self._probes_due_s = 0.0
        self._probed: object = None  # what the member's verdict holds for

    async def run(self) -> None:
        member = self._member
        while True:
            member.view.kv_cache.drift.settle(time.monotonic())
            try:
                await self._check()
                self._failures = self._silences = 0
            except (*CONTROL_FAULTS, RefusedError) as error:
                self._failures += 1
                self._silences = self._silences + 1 if isinstance(error, TimeoutError) else 0
                if self._silences >= SILENCES_TO_GIVE_UP:
                    self._give_up(member)
                certain = isinstance(error, aiohttp.ClientConnectorError) or member.state != "ready"
                if certain or self._failures >= FAILURES_TO_DOWN:
                    self._mark_down(member, f"health check failed: {describe(error)}")
                    member.state = "down" if member.probed else member.state
            member.probed = True
            await asyncio.sleep(INTERVAL_S if member.state == "ready" else UNREADY_INTERVAL_S)

    async def _check(self) -> None:
        member = self._member
        before = member.view.id, member.models, member.tokenization
        health = await self._ask_worker()
        if health and health.engine_url and member.url == member.address:
            self._adopt_engine(health.engine_url)
            health = await self._ask_worker()
        if member.feed_url:
            await self._ask_sidecar(member.feed_url)
        else:
            member.note_position(health.feed if health else None)
        restarted = len(member.positions) == 1
        if restarted or member.state != "ready":  # it may be another release now
            member.view.obeys_salt.clear()
        if not health or restarted or member.state != "ready" or time.monotonic() >= self._models_due_s:
            await self._read_models()
        await self._probe_tokens()
        member.describe_view()
        if member.state != "ready":
            await self._wait_for_index()
            member.health_problem, member.view.counts_hits = None, False
            await self._warm(member)
            member.state, member.has_served = "ready", True
            log.info("worker %s is ready (%s index)", member.view.id, member.view.kv_cache.quality)
        elif before == (member.view.id, member.models, member.tokenization):
            return
        self._on_change()

    async def _ask_worker(self) -> Health | None:
        """None from a server without the route, whose model list then stands in."""
        path = self._member.profile.health_path
        try:
            return _parse(await self._control.call("GET", self._member.url + path, timeout_s=TIMEOUT_S))
        except RefusedError as error:
            if error.status not in (401, 403, 404, 405):
                raise
            return None

    def _adopt_engine(self, engine_url: str) -> None:
        """The address is a sidecar's."""
        try:
            self._member.view.url, self._member.feed_url = normalize_url(engine_url), self._member.address
        except SetupError as error:
            raise aiohttp.ClientError(f"its sidecar's --advertise-url: {error}") from None

    async def _ask_sidecar(self, feed_url: str) -> None:
        """A sidecar is not on the request path, so its faults cost the worker no health."""
        member = self._member
        try:
            health = _parse(await self._control.call("GET", f"{feed_url}/health", timeout_s=SIDECAR_TIMEOUT_S))
        except (*CONTROL_FAULTS, RefusedError) as error:
            member.positions.clear()
            if not member.view.kv_cache.current:
                member.feed_problem = f"cannot reach its sidecar at {feed_url}: {describe(error)}"
            return
        member.note_position(next((each for each in health.feeds if each.rank == member.rank), health.feed))

    async def _read_models(self) -> None:
        member, adapters = self._member, self._member.adapters
        self._models_due_s = time.monotonic() + MODELS_INTERVAL_S
        try:
            reply = await self._control.call("GET", f"{member.url}/v1/models", timeout_s=TIMEOUT_S)
            cards = msgspec.json.decode(reply, type=_Models).data
            member.models = {card["id"]: card for card in cards if isinstance(card.get("id"), str)} or None
        except RefusedError as error:
            if error.status >= 500:
                raise
            names = member.announcement.models if member.announcement else ()
            member.models = {name: {"id": name, "object": "model"} for name in names} or None
        except (ValueError, RecursionError):
            member.models = None
        if any(member.adapters.get(name, False) != weights for name, weights in adapters.items()):
            member.view.kv_cache.forget_sent()

    async def _probe_tokens(self) -> None:
        """When the worker joins or returns, and whenever its process or the router's tokenizer may have changed."""
        member = self._member
        epoch = member.positions[-1].epoch if member.positions else None
        subject = member.pool.renderer, member.profile, epoch
        is_due = member.state != "ready" or (subject != self._probed and time.monotonic() >= self._probes_due_s)
        if not is_due:
            return
        if member.pool.renderer:  # this may build the engine's own kind of tokenizer, which no request should wait for
            await asyncio.to_thread(member.pool.renderer.chat_model, member.profile.chat)
        if not self._control.may_tokenize:
            self._probed = subject
            return
        try:
            verdict = await probe_tokens(self._control, member)
        except (*CONTROL_FAULTS, RefusedError):
            self._probed, self._probes_due_s = None, time.monotonic() + PROBE_AGAIN_S
            return
        if verdict.unusable and verdict != member.verdict:
            log.warning("worker %s: %s, so its tokens cannot be checked", member.view.id, verdict.unusable)
        self._probed, member.verdict = subject, verdict

    async def _wait_for_index(self) -> None:
        """Gives the feed a moment, so that a worker's first requests are already placed exactly."""
        member, until_s = self._member, time.monotonic() + FIRST_INDEX_WAIT_S
        while member.positions and not (member.view.kv_cache.current or time.monotonic() > until_s):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def _parse(reply: bytes) -> Health:
    try:
        return msgspec.json.decode(reply, type=Health)
    except (ValueError, RecursionError):
        return Health()
