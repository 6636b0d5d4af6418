"""The inference port's server: what its connections share, their clock, and the drain at the end."""

import asyncio
import contextlib
import logging
import math
import socket
import ssl
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from email.utils import formatdate
from functools import partial
from typing import Generic, Protocol, TypeVar

from worker.protocol.errors import RequestError, own_fault

from ...config.limits import Limits
from .connection import Connection
from .memory import BodyMemory
from .pacing import Pacer
from .request import HttpRequest
from .socket_budget import SocketBudget

log = logging.getLogger("warmroute.gateway")

SWEEP_S = 0.25
TLS_HANDSHAKE_S = 10.0  # until then, a connection holds a file descriptor and cannot be shed
WARNING_INTERVAL_S = 60.0


Screened = TypeVar("Screened")


class Handler(Protocol[Screened]):
    """Answers the server's requests. The `Proxy` implements it."""

    def screen(self, request: HttpRequest) -> Screened:
        """Sees each request before its body, and may raise RequestError. `handle` gets what it returns."""

    async def handle(self, request: HttpRequest, screened: Screened) -> None:
        """Must finish the reply, or raise."""


class Server(Generic[Screened]):
    """Accepts connections, and runs a task for each request that has been read whole."""

    def __init__(self, handler: Handler[Screened], limits: Limits, memory: BodyMemory) -> None:
        self.handler = handler
        self.limits = limits
        self.connections: set[Connection] = set()
        self.refusals: Counter[str] = Counter()  # before a body was whole, by code
        self.idle: OrderedDict[Connection, None] = OrderedDict()  # those with no running request, the oldest first
        self.memory = memory
        self.budget = SocketBudget.of_this_process()
        self.date = formatdate(usegmt=True)
        self.pacer = Pacer()
        self.now_s = SWEEP_S  # the next sweep, on a clock that stops while the event loop is stalled
        self._running: dict[asyncio.Task[None], HttpRequest] = {}
        self._loop = asyncio.get_running_loop()
        self._warned_s = -math.inf

    @property
    def requests(self) -> int:
        return len(self._running)

    @contextlib.asynccontextmanager
    async def serving(self, sock: socket.socket, tls: ssl.SSLContext | None, drain_s: float) -> AsyncIterator[None]:
        """Serves until the block ends, then lets running requests finish."""
        listener = await self._loop.create_server(
            partial(Connection, self),
            sock=sock,
            ssl=tls,
            backlog=4096,
            ssl_handshake_timeout=TLS_HANDSHAKE_S if tls else None,
        )
        sweeper = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            listener.close()
            await self._drain(drain_s)
            sweeper.cancel()

    def configure(self, limits: Limits) -> None:
        self.limits = limits

    def admit(self, connection: Connection) -> None:
        """With too many, the one that has been idle longest goes, so that probes get through a flood."""
        self.connections.add(connection)
        self.idle[connection] = None
        self.pacer.note_connection()
        if len(self.connections) > self.budget.connections:
            self._shed(1)

    def forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self.idle.pop(connection, None)

    def note_exhaustion(self) -> RequestError:
        """Returns the error for a client that there is no file descriptor for."""
        error = self.budget.exhausted()
        if self.now_s > self._warned_s + WARNING_INTERVAL_S:
            self._warned_s = self.now_s
            log.warning("%s, and is shedding some: raise `ulimit -n`, or add processes or replicas", error.message)
        return error

    def start(self, connection: Connection, request: HttpRequest, screened: Screened) -> asyncio.Task[None]:
        self.idle.pop(connection, None)
        task = self._loop.create_task(self.handler.handle(request, screened))
        self._running[task] = request
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        request = self._running.pop(task)
        request.drop_body()
        request.follow_pauses(None)
        error = None if task.cancelled() else task.exception()
        if error:
            log.error("a request to %s met a fault in the router", request.path[:200], exc_info=error)
        if error and request.open and not request.has_status:
            request.refuse(own_fault())
        elif request.open:
            request.cut()

    def _shed(self, count: int) -> None:
        for _ in range(min(count, len(self.idle))):
            oldest = self.idle.popitem(last=False)[0]
            oldest.shed(self.note_exhaustion())

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            now_s = self.now_s
            self.now_s += SWEEP_S
            self.date = formatdate(usegmt=True)
            self.budget = SocketBudget.of_this_process()
            self._shed(len(self.connections) - self.budget.connections)
            expired = [connection for connection in self.connections if connection.deadline_s < now_s]
            for connection in expired:
                connection.expire()

    async def _drain(self, drain_s: float) -> None:
        until_s = time.monotonic() + drain_s
        while self.connections and time.monotonic() < until_s:
            for connection in list(self.connections):
                connection.close_when_idle()
            await asyncio.sleep(0.02)
        for connection in list(self.connections):
            connection.transport.abort()
        if self._running:
            await asyncio.wait(list(self._running))
