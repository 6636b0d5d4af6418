"""Checks one worker's health, and learns which models it serves and where its feed is."""

import asyncio
import logging
import time
from typing import Any, Protocol

import aiohttp
import msgspec
from msgspec import Struct

from worker.net.http import normalize_url
from worker.protocol.errors import SetupError
from worker.protocol.feed import Health

from .control import CONTROL_FAULTS, Control, RefusedError, describe
from .lifecycle import Event
from .member import Member, ModelCards
from .token_probes import probe_tokens

log = logging.getLogger("warmroute.fleet")

INTERVAL_S = 1.0
UNREADY_INTERVAL_S = 0.25
TIMEOUT_S = 3.0
SIDECAR_TIMEOUT_S = 1.0
TIMEOUTS_TO_FROZEN = 4  # a worker that refuses connections may be finishing its requests; a frozen one says nothing
MODELS_INTERVAL_S = 3.0
FIRST_INDEX_WAIT_S = 1.0
PROBE_AGAIN_S = 10.0


class HealthListener(Protocol):
    """What a health check needs of the rest of the fleet."""

    def member_changed(self, member: Member) -> None:
        """It has become ready, or has another id, other models or another tokenization profile."""

    def check_failed(self, member: Member, event: Event, problem: str) -> None: ...

    def member_frozen(self, member: Member) -> None:
        """Several checks in a row have timed out."""

    async def warm_up(self, member: Member) -> None:
        """Awaited before the member becomes ready."""


class _Models(Struct):
    data: list[dict[str, Any]]


class HealthCheck:
    """Polls one worker, and reports what it finds to the worker's `Member`. `lifecycle.py` decides what follows."""

    def __init__(self, member: Member, control: Control, listener: HealthListener) -> None:
        self._member = member
        self._control = control
        self._listener = listener
        self._last_check_failed = False
        self._timeouts = 0  # in a row
        self._models_due_s = 0.0
        self._probes_due_s = 0.0
        self._probed_setup: object = None  # the renderer, engine and epoch that the member's verdict holds for

    async def run(self) -> None:
        while True:
            try:
                await self._check()
            except (*CONTROL_FAULTS, RefusedError) as error:
                self._report_failure(error)
            else:
                self._last_check_failed = False
                self._timeouts = 0
            await asyncio.sleep(INTERVAL_S if self._member.state == "ready" else UNREADY_INTERVAL_S)

    def _report_failure(self, error: Exception) -> None:
        self._timeouts = self._timeouts + 1 if isinstance(error, TimeoutError) else 0
        if self._timeouts >= TIMEOUTS_TO_FROZEN:
            self._listener.member_frozen(self._member)
        if self._last_check_failed:
            event = Event.CHECK_FAILED_AGAIN
        elif isinstance(error, aiohttp.ClientConnectorError):
            event = Event.CHECK_REFUSED
        else:
            event = Event.CHECK_FAILED
        self._last_check_failed = True
        self._listener.check_failed(self._member, event, f"health check failed: {describe(error)}")

    async def _check(self) -> None:
        member = self._member
        before = self._identity()
        health = await self._ask_worker()
        if health and health.engine_url and member.url == member.address:
            member.note_sidecar(_engine_url(health.engine_url))
            health = await self._ask_worker()
        if member.feed_url:
            await self._ask_sidecar(member.feed_url)
        else:
            member.note_position(health.feed if health else None)
        is_new_epoch = len(member.positions) == 1
        may_have_restarted = is_new_epoch or member.state != "ready"
        if may_have_restarted:
            member.note_possible_restart()
        if not health or may_have_restarted or time.monotonic() >= self._models_due_s:
            self._models_due_s = time.monotonic() + MODELS_INTERVAL_S
            member.note_models(await self._ask_models())
        await self._probe_tokens()
        member.refresh_view()
        is_joining = member.state != "ready"
        if is_joining:
            await self._wait_for_index()
            member.note_answering()
            await self._listener.warm_up(member)
        member.note_check_passed()
        if is_joining or self._identity() != before:
            self._listener.member_changed(member)

    def _identity(self) -> object:
        """All that the fleet's routes and catalog take from a health check."""
        return self._member.view.id, self._member.models, self._member.tokenization

    async def _ask_worker(self) -> Health | None:
        """None from a server without the route. Its /v1/models then serves as the health check."""
        path = self._member.profile.health_path
        try:
            return _parse(await self._control.call("GET", self._member.url + path, timeout_s=TIMEOUT_S))
        except RefusedError as error:
            if error.status not in (401, 403, 404, 405):
                raise
            return None

    async def _ask_sidecar(self, feed_url: str) -> None:
        """A sidecar is not on the request path, so its faults do not count against the worker's health."""
        member = self._member
        try:
            health = _parse(await self._control.call("GET", f"{feed_url}/health", timeout_s=SIDECAR_TIMEOUT_S))
        except (*CONTROL_FAULTS, RefusedError) as error:
            member.note_sidecar_failure(f"cannot reach its sidecar at {feed_url}: {describe(error)}")
            return
        member.note_position(next((each for each in health.feeds if each.rank == member.rank), health.feed))

    async def _ask_models(self) -> ModelCards | None:
        """A worker that refuses to list its models may still name them in its feed."""
        member = self._member
        try:
            reply = await self._control.call("GET", f"{member.url}/v1/models", timeout_s=TIMEOUT_S)
            cards = msgspec.json.decode(reply, type=_Models).data
        except RefusedError as error:
            if error.status >= 500:
                raise
            names = member.announcement.models if member.announcement else ()
            return {name: {"id": name, "object": "model"} for name in names} or None
        except (ValueError, RecursionError):
            return None
        return {card["id"]: card for card in cards if isinstance(card.get("id"), str)} or None

    async def _probe_tokens(self) -> None:
        """Runs when the worker joins or returns, and when its process or the router's tokenizer may have changed."""
        member = self._member
        renderer = member.pool.renderer
        epoch = member.positions[-1].epoch if member.positions else None
        setup = (renderer, member.profile, epoch)
        if member.state == "ready" and (setup == self._probed_setup or time.monotonic() < self._probes_due_s):
            return
        if renderer:  # this may build the engine's own kind of tokenizer, which no request should wait for
            await asyncio.to_thread(renderer.chat_model, member.profile.chat)
        if not self._control.may_tokenize:
            self._probed_setup = setup
            return
        try:
            verdict = await probe_tokens(self._control, member)
        except (*CONTROL_FAULTS, RefusedError):
            self._probed_setup = None
            self._probes_due_s = time.monotonic() + PROBE_AGAIN_S
            return
        if verdict.unusable and verdict != member.verdict:
            log.warning("worker %s: %s, so its tokens cannot be checked", member.view.id, verdict.unusable)
        self._probed_setup = setup
        member.note_verdict(verdict)

    async def _wait_for_index(self) -> None:
        """Gives the feed a moment, so that a worker's first requests are already placed exactly."""
        until_s = time.monotonic() + FIRST_INDEX_WAIT_S
        while self._member.awaits_index and time.monotonic() <= until_s:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def _engine_url(advertised: str) -> str:
    try:
        return normalize_url(advertised)
    except SetupError as error:
        raise aiohttp.ClientError(f"its sidecar's --advertise-url: {error}") from None


def _parse(reply: bytes) -> Health:
    try:
        return msgspec.json.decode(reply, type=Health)
    except (ValueError, RecursionError):
        return Health()
