"""The inference port's server: what its connections share, their clock, and the drain at the end."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial
from typing import Generic, Protocol, TypeVar

from worker.protocol.errors import RequestError, own_fault

from ...config.limits import Limits
from .connection import Connection, HttpRequest
from .pacing import Pacer

log = logging.getLogger("warmroute.gateway")

SWEEP_S = 0.25


Screened = TypeVar("Screened")


class Handler(Protocol[Screened]):
    """Answers the server's requests. The `Proxy` implements it."""

    def screen(self, request: HttpRequest) -> Screened:
        """Sees each request before its body, and may raise RequestError. `handle` gets what it returns."""

    async def handle(self, request: HttpRequest, screened: Screened) -> None:
        """Must finish the reply, or raise."""


class Server(Generic[Screened]):
    """Accepts connections, and runs a task for each request that has been read whole."""

    def __init__(self, handler: Handler[Screened], limits: Limits) -> None:
        self.handler = handler
        self.limits = limits
        self.connections: set[Connection] = set()
        self.refusals: Counter[str] = Counter()  # before a body was whole, by code
        self.held_bytes = 0
        self.pacer = Pacer()
        self.now_s = SWEEP_S  # the next sweep, on a clock that stops while the event loop is stalled
        self._running: dict[asyncio.Task[None], HttpRequest] = {}

    @property
    def requests(self) -> int:
        return len(self._running)

    @contextlib.asynccontextmanager
    async def serving(self, sock: socket.socket, tls: ssl.SSLContext | None, drain_s: float) -> AsyncIterator[None]:
        """Serves until the block ends, then lets running requests finish."""
        self._loop = asyncio.get_running_loop()
        listener = await self._loop.create_server(partial(Connection, self), sock=sock, ssl=tls, backlog=4096)
        sweeper = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            listener.close()
            await self._drain(drain_s)
            sweeper.cancel()

    def configure(self, limits: Limits) -> None:
        self.limits = limits

    def hold(self, size_bytes: int) -> None:
        if self.held_bytes + size_bytes > self.limits.max_held_bytes:
            message = f"the bodies in the router's memory are at their limit of {self.limits.max_held_bytes} bytes"
            raise RequestError(message, status=503, code="memory_limit", headers={"Retry-After": "1"})
        self.held_bytes += size_bytes

    def start(self, request: HttpRequest, screened: Screened) -> asyncio.Task[None]:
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

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            now_s = self.now_s
            self.now_s += SWEEP_S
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
