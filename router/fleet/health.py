"""Checks one worker's health, and learns which models it serves."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from .control import CONTROL_FAULTS, Control, RefusedError, describe
from .member import FeedPosition, Member

log = logging.getLogger("warmroute.fleet")

INTERVAL_S = 1.0
UNREADY_INTERVAL_S = 0.25
TIMEOUT_S = 3.0
FAILURES_TO_DOWN = 2
MODELS_INTERVAL_S = 10.0
FIRST_INDEX_WAIT_S = 1.0


class _Health(Struct):
    feed: FeedPosition | None = None


class _Models(Struct):
    data: list[dict[str, Any]]


def mark_down(member: Member, problem: str) -> None:
    if member.state == "ready":
        log.warning("worker %s is down: %s", member.view.id, problem)
        member.state = "down"
        if not member.positions:  # with no feed, nothing would tell of a restart
            member.view.holdings.forget()
    member.health_problem = problem


class HealthCheck:
    def __init__(self, member: Member, control: Control, on_ready: Callable[[], None]) -> None:
        self._member = member
        self._control = control
        self._on_ready = on_ready
        self._failures = 0
        self._models_due_s = 0.0

    async def run(self) -> None:
        member = self._member
        while True:
            try:
                await self._check()
                self._failures = 0
            except (*CONTROL_FAULTS, RefusedError) as error:
                self._failures += 1
                certain = isinstance(error, aiohttp.ClientConnectorError) or member.state != "ready"
                if certain or self._failures >= FAILURES_TO_DOWN:
                    mark_down(member, f"health check failed: {describe(error)}")
                    member.state = "down" if member.probed else member.state
            member.probed = True
            await asyncio.sleep(INTERVAL_S if member.state == "ready" else UNREADY_INTERVAL_S)

    async def _check(self) -> None:
        member = self._member
        has_route = True
        try:
            reply = await self._control.call("GET", f"{member.url}/health", timeout_s=TIMEOUT_S)
        except RefusedError as error:
            if error.status not in (401, 403, 404, 405):
                raise
            reply, has_route = b"", False  # a plain OpenAI server: its model list stands in
        member.note_position(_position(reply))
        restarted = len(member.positions) == 1
        if not has_route or restarted or member.state != "ready" or time.monotonic() >= self._models_due_s:
            await self._read_models()
        if member.state != "ready":
            await self._wait_for_index()
            member.state, member.health_problem = "ready", None
            log.info("worker %s is ready (%s index)", member.view.id, member.view.holdings.quality)
            self._on_ready()

    async def _read_models(self) -> None:
        self._models_due_s = time.monotonic() + MODELS_INTERVAL_S
        try:
            reply = await self._control.call("GET", f"{self._member.url}/v1/models", timeout_s=TIMEOUT_S)
            cards = msgspec.json.decode(reply, type=_Models).data
            self._member.models = {card["id"]: card for card in cards if isinstance(card.get("id"), str)} or None
        except RefusedError as error:
            if error.status >= 500:
                raise
        except (ValueError, RecursionError):
            self._member.models = None

    async def _wait_for_index(self) -> None:
        """Gives the feed a moment, so that a worker's first requests are already placed exactly."""
        member, until_s = self._member, time.monotonic() + FIRST_INDEX_WAIT_S
        while member.positions and not (member.view.holdings.current or time.monotonic() > until_s):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def _position(reply: bytes) -> FeedPosition | None:
    try:
        return msgspec.json.decode(reply, type=_Health).feed
    except (ValueError, RecursionError):
        return None
