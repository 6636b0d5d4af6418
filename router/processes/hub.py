"""Keeps a router's spokes running, passes news among them, and books what they have done."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import time

from msgspec import Struct

from ..fleet.peers import Peers
from ..fleet.pin_store import PinStore
from ..gateway.services import Services
from ..gateway.vitals import Vitals, total
from ..placement.replicas import Report
from ..placement.sessions import Binding
from ..rollout.controller import Controller
from ..rollout.store import RolloutStore
from .link import Link, Message, News

log = logging.getLogger("warmroute.router")

INTERVAL_S = 0.05
RESTART_DELAY_S = 0.5
SILENCE_S = 30.0  # after which a spoke that was serving counts as hung
_RETIRED = ""


class SpokePlan(Struct):
    count: int
    command: list[str]
    variables: dict[str, str]


class Hub:
    def __init__(self, services: Services, controller: Controller, rollouts: RolloutStore, pins: PinStore) -> None:
        self.peers: Peers | None = None
        self._services = services
        self._controller = controller
        self._rollouts, self._pins = rollouts, pins
        self._links: dict[str, Link] = {}
        self._heard_s: dict[str, float] = {}
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._numbers = itertools.count(1)

    async def run(self, plan: SpokePlan, sock: socket.socket) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(plan.count):
                tasks.create_task(self._keep(plan, sock))
            tasks.create_task(self._brief())

    def reload(self) -> None:
        """The fleet file is good, and may have been read on a signal that only this process got."""
        self._broadcast(Message(reload=True))

    async def stop(self, sock: socket.socket) -> None:
        """Each spoke drains by the router's own rules."""
        sock.close()
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
        while self._processes:  # noqa: ASYNC110
            await asyncio.sleep(INTERVAL_S)

    def pass_on(self, heard: Report | Binding) -> None:
        """From another router."""
        self._broadcast(Message(News([heard]) if isinstance(heard, Report) else News([], [heard])))

    async def _keep(self, plan: SpokePlan, sock: socket.socket) -> None:
        while not self._services.stopping:
            spoke_id = f"{self._services.placer.replicas.id}/{next(self._numbers)}"
            ours, theirs = socket.socketpair()
            with theirs:
                process = self._processes[spoke_id] = await asyncio.create_subprocess_exec(
                    *plan.command,
                    f"--spoke={spoke_id},{sock.fileno()},{theirs.fileno()}",
                    pass_fds=(sock.fileno(), theirs.fileno()),
                    env=os.environ | plan.variables,
                    start_new_session=True,
                )
            try:
                if not self._services.stopping:
                    await self._serve(spoke_id, await Link.over(ours))
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
                del self._processes[spoke_id]
            if not self._services.stopping:
                log.warning("process %d ended with status %s; starting another", process.pid, process.returncode)
                self._services.replaced_processes += 1
                await asyncio.sleep(RESTART_DELAY_S)

    async def _serve(self, spoke_id: str, link: Link) -> None:
        services = self._services
        self._links[spoke_id] = link
        bindings = services.placer.sessions.live(time.monotonic())
        news, least = News([], bindings), services.tenants.least
        link.send(Message(news, state=self._rollouts.state, pins=self._pins.pins, least_proof=least))
        try:
            async for message in link.messages():
                self._take(spoke_id, message)
        finally:
            self._take(spoke_id, Message(News([Report(spoke_id, {}, complete=True)])))
            del self._links[spoke_id], self._heard_s[spoke_id]
            link.close()
            counts = services.spokes.pop(spoke_id, Vitals()).counts(), services.spokes.get(_RETIRED, Vitals())
            services.spokes[_RETIRED] = total(counts, services.placer.replicas.workers)

    def _take(self, spoke_id: str, message: Message) -> None:
        services, now_s = self._services, time.monotonic()
        self._heard_s[spoke_id] = now_s
        if (news := message.news) and (news.reports or news.bindings or news.sent):
            news.tell(services.placer, now_s)
            self._broadcast(Message(news), but=spoke_id)
            if self.peers:
                self.peers.pass_on(news.reports, news.bindings)
        for record, usage in message.records:
            services.journal.open(record)
            services.journal.book(record, usage)
        if message.vitals:
            services.spokes[spoke_id] = message.vitals
        if message.witness:
            self._controller.note_spoke(spoke_id, message.witness)

    async def _brief(self) -> None:
        state, pins = self._rollouts.state, dict(self._pins.pins)
        while True:
            await asyncio.sleep(INTERVAL_S)
            if state is not self._rollouts.state or pins != self._pins.pins:
                state, pins = self._rollouts.state, dict(self._pins.pins)
                self._broadcast(Message(state=state, pins=pins))
            self._services.placer.replicas.lapse(now_s := time.monotonic())
            for spoke_id, heard_s in self._heard_s.items():
                if now_s - heard_s > SILENCE_S:
                    with contextlib.suppress(ProcessLookupError):
                        self._processes[spoke_id].kill()

    def _broadcast(self, message: Message, but: str = "") -> None:
        for spoke_id, link in self._links.items():
            if spoke_id != but:
                link.send(message)
