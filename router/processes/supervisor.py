"""Keeps a router's serving processes running, and keeps their settings and catalog current."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from worker.net.tls import server_context
from worker.rendering.renderer import Renderer

from ..dispatch.live import LiveDispatcher
from ..fleet.catalog import Catalog
from ..fleet.pools import RendererSource
from ..proxy.front_end import FleetStatus, ProxySettings, ProxyStats
from .messages import Abandon, Configure, NewCatalog, ToServing
from .served_link import ServedLink
from .tokenizations import Tokenizations

log = logging.getLogger("warmroute.router")

INTERVAL_S = 0.02
RESTART_DELAY_S = 0.5
SILENCE_S = 30.0  # after which a process that was serving counts as hung
START_S = 30.0  # to begin serving. It doubles after each miss, in case the machine is only slow
LAST_START_S = 1.0  # what is left of that once the router is stopping: a process that never served has nothing to drain


class Supervisor:
    """Implements `FrontEnd` with `count` processes. `command` starts one, given its two sockets as a last argument."""

    def __init__(
        self,
        count: int,
        command: list[str],
        settings: ProxySettings,
        dispatcher: LiveDispatcher,
        status: FleetStatus,
        catalog: Callable[[], Catalog],
        source_of: Callable[[Renderer], RendererSource | None],
    ) -> None:
        self._count = count
        self._command = command
        self._dispatcher = dispatcher
        self._status = status
        self._catalog = catalog
        self._source_of = source_of
        self._tokenizations = Tokenizations()
        self._links: dict[ServedLink, asyncio.subprocess.Process] = {}
        self._told_catalog: Catalog | None = None
        self._packed_catalog: NewCatalog | None = None
        self._retired = ProxyStats()  # the counts of processes that have ended, so that no counter falls
        self._start_deadlines_s: dict[asyncio.subprocess.Process, float] = {}  # of every process that is alive
        self._stopping = False
        self.configure(settings)

    def configure(self, settings: ProxySettings) -> None:
        """Each process holds its share of the bodies, though at least the largest one."""
        limits = settings.rules.limits
        share_bytes = max(limits.max_body_bytes, limits.max_held_bytes // self._count)
        rules = replace(settings.rules, limits=replace(limits, max_held_bytes=share_bytes))
        self._configure = Configure(replace(settings, rules=rules))
        self._broadcast(self._configure)
        server_context(settings.tls_cert, settings.tls_key)

    def abandon(self, url: str, paused: bool) -> None:
        self._broadcast(Abandon(url, paused))

    def stats(self) -> ProxyStats:
        refusals = sum((Counter(link.stats.refusals) for link in self._links), Counter(self._retired.refusals))
        held_bytes = sum(link.stats.held_bytes for link in self._links)
        return ProxyStats(dict(refusals), held_bytes, self._retired.replaced_processes)

    def kill(self) -> None:
        """Ends every process without a drain."""
        for process in self._start_deadlines_s:
            _send_signal(process, signal.SIGKILL)

    @contextlib.asynccontextmanager
    async def serving(self, sock: socket.socket) -> AsyncIterator[None]:
        """At the end each process drains, while this one goes on dispatching for it."""
        async with asyncio.TaskGroup() as tasks:
            keepers = [tasks.create_task(self._keep(sock)) for _ in range(self._count)]
            watch = tasks.create_task(self._watch())
            yield
            self._stopping = True
            sock.close()
            for process in self._links.values():
                _send_signal(process, signal.SIGTERM)
                self._start_deadlines_s[process] = time.monotonic() + LAST_START_S
            await asyncio.wait(keepers)
            watch.cancel()

    async def _keep(self, sock: socket.socket) -> None:
        start_s = START_S
        while not self._stopping:
            process, was_too_slow = await self._run_one(sock, start_s)
            if self._stopping:
                return
            if was_too_slow:
                log.warning("process %d did not begin to serve within %g s; starting another", process.pid, start_s)
                start_s *= 2
            else:
                log.warning("process %d ended with status %s; starting another", process.pid, process.returncode)
            self._retired.replaced_processes += 1
            await asyncio.sleep(RESTART_DELAY_S)

    async def _run_one(self, sock: socket.socket, start_s: float) -> tuple[asyncio.subprocess.Process, bool]:
        """Returns once the process has ended, with whether that was for not starting within `start_s`."""
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = sock.fileno(), theirs.fileno()
            process = await asyncio.create_subprocess_exec(
                *self._command, ",".join(map(str, descriptors)), pass_fds=descriptors, start_new_session=True
            )
        self._start_deadlines_s[process] = time.monotonic() + start_s
        link = ServedLink(self._dispatcher, self._status, self._tokenizations)
        try:
            await link.connect(ours)
            self._tell_catalog()
            assert self._packed_catalog is not None
            link.send(self._configure)
            link.send(self._packed_catalog)
            self._links[link] = process
            if not self._stopping:
                await link.wait_lost()
        finally:
            self._links.pop(link, None)
            self._retired.refusals = dict(Counter(self._retired.refusals) + Counter(link.stats.refusals))
            link.close()
            _send_signal(process, signal.SIGKILL)
            deadline_s = self._start_deadlines_s.pop(process)
            await process.wait()
        return process, link.heard_s is None and time.monotonic() > deadline_s

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            self._tell_catalog()
            for link, process in self._links.items():
                deadline_s = self._start_deadlines_s[process] if link.heard_s is None else link.heard_s + SILENCE_S
                if time.monotonic() > deadline_s:
                    _send_signal(process, signal.SIGKILL)

    def _tell_catalog(self) -> None:
        catalog = self._catalog()
        if catalog is self._told_catalog:
            return
        self._told_catalog = catalog
        packed = self._tokenizations.pack_catalog(catalog, self._source_of)
        if packed != self._packed_catalog:
            self._packed_catalog = packed
            self._broadcast(packed)

    def _broadcast(self, message: ToServing) -> None:
        for link in self._links:
            link.send(message)


def _send_signal(process: asyncio.subprocess.Process, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.send_signal(number)
