"""Checks one worker's health, and learns which models it serves and where its feed is."""

import asyncio
import errno
import logging
import time
from typing import Protocol

import aiohttp

from worker.net.shortage import is_own_shortage
from worker.protocol.feed import Health

from .control import CONTROL_FAULTS, Control, RefusedError, describe
from .lifecycle import Event
from .member import Member
from .model_list import ask_models
from .pauses import PauseProbe
from .peering import ask_bootstrap_port
from .sidecar_check import SidecarCheck, engine_url_of, parse_health
from .token_probes import probe_tokens

log = logging.getLogger("warmroute.fleet")

INTERVAL_S = 1.0
UNREADY_INTERVAL_S = 0.25
TIMEOUT_S = 3.0
TIMEOUTS_TO_FROZEN = 4  # a worker that refuses connections may be finishing its requests; a frozen one says nothing
MODELS_INTERVAL_S = 3.0
FIRST_INDEX_WAIT_S = 1.0
PROBE_AGAIN_S = 10.0
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)


class HealthListener(Protocol):
    """What a health check needs of the rest of the fleet."""

    def member_changed(self, member: Member) -> None:
        """It has become ready, or has another id, other models or another tokenization profile."""

    def check_failed(self, member: Member, event: Event, problem: str) -> None: ...

    def member_frozen(self, member: Member) -> None:
        """Its host has given no sign of life for several checks in a row."""

    def member_paused(self, member: Member) -> None:
        """Called at each check that finds it asleep or paused."""

    def has_worker_at(self, url: str) -> bool: ...

    async def warm_up(self, member: Member) -> None:
        """Awaited before the member becomes ready."""


class HealthCheck:
    """Polls one worker, and reports what it finds to the worker's `Member`. `lifecycle.py` decides what follows."""

    def __init__(self, member: Member, control: Control, listener: HealthListener) -> None:
        self._member = member
        self._control = control
        self._listener = listener
        self._sidecar = SidecarCheck(member, control, listener.has_worker_at)
        self._pause = PauseProbe(member, control)
        self._last_check_failed = False
        self._silent_s = 0.0  # how long checks have met silence
        self._health_refusal: int | None = None  # the status, if the last check found no health route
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
                self._silent_s = 0.0
            await asyncio.sleep(INTERVAL_S if self._member.state == "ready" else UNREADY_INTERVAL_S)

    async def watch_departed(self) -> None:
        """Takes over from `run` once the worker has left the fleet, until its last request ends."""
        while self._member.view.in_flight:
            try:
                await self._ask_worker()
            except (*CONTROL_FAULTS, RefusedError) as error:
                self._note_silence(error)
            else:
                self._silent_s = 0.0
                if await self._pause.reason():
                    self._listener.member_paused(self._member)
            await asyncio.sleep(UNREADY_INTERVAL_S)

    def _note_silence(self, error: Exception) -> None:
        """A dead node's address times out until the network drops its route, and then fails at once."""
        if isinstance(error, TimeoutError):
            self._silent_s += TIMEOUT_S
        elif isinstance(error, OSError) and error.errno in _NO_ROUTE:
            self._silent_s += UNREADY_INTERVAL_S
        else:
            self._silent_s = 0.0
        if self._silent_s >= TIMEOUTS_TO_FROZEN * TIMEOUT_S:
            self._listener.member_frozen(self._member)

    def _report_failure(self, error: Exception) -> None:
        if is_own_shortage(error):
            problem = f"the router lacks the means to check it: {describe(error)}"
            self._listener.check_failed(self._member, Event.CHECK_SKIPPED, problem)
            return
        self._note_silence(error)
        if self._may_be_pause(error):
            problem = f"its {self._member.profile.health_path} answers 503: it is paused, stopping or unhealthy"
            self._listener.check_failed(self._member, Event.CHECK_PAUSED, problem)
            if not self._member.is_leaving:  # then it is stopping, and will finish its requests
                self._listener.member_paused(self._member)
            return
        if self._last_check_failed:
            event = Event.CHECK_FAILED_AGAIN
        elif isinstance(error, aiohttp.ClientConnectorError):
            event = Event.CHECK_REFUSED
        else:
            event = Event.CHECK_FAILED
        self._last_check_failed = True
        self._listener.check_failed(self._member, event, f"health check failed: {describe(error)}")

    def _may_be_pause(self, error: Exception) -> bool:
        """Such an engine also answers 503 until it has started, and its other health route would hang."""
        member = self._member
        is_refusal = isinstance(error, RefusedError) and error.status == 503
        return is_refusal and member.profile.pause_fails_health and member.state in ("ready", "paused")

    async def _check(self) -> None:
        member = self._member
        before = self._identity()
        health = await self._ask_worker_and_sidecar()
        is_new_epoch = len(member.positions) == 1
        may_have_restarted = is_new_epoch or member.state != "ready"
        if may_have_restarted:
            member.note_possible_restart()
        if not health or may_have_restarted or time.monotonic() >= self._models_due_s:
            self._models_due_s = time.monotonic() + MODELS_INTERVAL_S
            announced = member.announcement.models if member.announcement else ()
            member.note_models(await ask_models(self._control, member.url, announced, TIMEOUT_S))
        if may_have_restarted and member.pool.spec.role == "prefill" and member.profile.info_path:
            info_url = member.url + member.profile.info_path
            member.note_bootstrap_port(await ask_bootstrap_port(self._control, info_url, TIMEOUT_S))
        member.note_refusals(_refusal_problem(self._health_refusal, member.listed.refusal))
        if reason := await self._pause.reason():
            member.refresh_view()
            self._listener.check_failed(member, Event.CHECK_PAUSED, reason)
            self._listener.member_paused(member)
            if self._identity() != before:
                self._listener.member_changed(member)
            return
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
        member = self._member
        listed = member.listed  # not its cards, in which vLLM puts the time and a random id
        models = (tuple(listed.cards or ()), listed.adapters, listed.context_tokens)
        return member.view.id, models, member.tokenization, member.is_sound, member.view.peering

    async def _ask_worker_and_sidecar(self) -> Health | None:
        """Returns the worker's answer. A sidecar that the member was found by comes first, as it names the worker."""
        member = self._member
        sidecar_is_first = member.is_found_by_sidecar
        if sidecar_is_first:
            await self._sidecar.ask(member.feed_url or member.address)
        health = await self._ask_worker()
        engine_url = engine_url_of(health) if health and not member.is_found_by_sidecar else None
        if engine_url:
            member.note_engine(engine_url)
            health = await self._ask_worker()
        elif health and health.feed and not member.positions:
            member.note_own_feed()
        if not member.feed_url:
            member.note_position(health.feed if health else None)
        elif not sidecar_is_first:
            await self._sidecar.ask(member.feed_url)
        if member.positions:
            member.lag.note_head(member.positions[-1].epoch, member.positions[-1].seq, time.monotonic())
        return health

    async def _ask_worker(self) -> Health | None:
        """None from a server without the route. Its /v1/models then serves as the health check."""
        path = self._member.profile.health_path
        self._health_refusal = None
        try:
            return parse_health(await self._control.call("GET", self._member.url + path, timeout_s=TIMEOUT_S))
        except RefusedError as error:
            if error.status not in (401, 403, 404, 405):
                raise
            self._health_refusal = error.status
            return None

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


def _refusal_problem(health_status: int | None, models_status: int | None) -> str | None:
    """A server that has no health route and wants a key for its models is an ordinary keyed engine."""
    if health_status is None or models_status is None:
        return None
    if health_status in (404, 405) and models_status in (401, 403):
        return None
    remedy = "check its URL" if models_status == 404 else "check --worker-api-key"
    return (
        f"it answers {health_status} to its health check and {models_status} to /v1/models, so it gets requests only "
        f"if no other worker can take them: {remedy}, and any mesh or ingress before it"
    )
