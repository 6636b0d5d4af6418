"""The only code on the request path that opens sockets to workers."""

import asyncio
import math
import ssl
from collections.abc import Callable
from functools import partial
from typing import cast

import httptools
from yarl import URL

from worker.net.shortage import is_own_shortage
from worker.net.timeouts import running_timeout

from ...config.limits import MAX_HEAD_BYTES, Limits
from ...fleet.control import KEEP_ALIVE_S, describe
from .headers import Headers, head_bytes

MAX_HELD_BYTES = 16 << 20
SWEEP_S = 0.25

Sink = Callable[[bytes], bool]


class UpstreamError(Exception):
    """The worker could not be reached, or broke off its reply."""

    def __init__(self, message: str, *, unreachable: bool = False, timed_out: bool = False) -> None:
        super().__init__(message)
        self.unreachable = unreachable
        self.timed_out = timed_out


class ShortageError(Exception):
    """The router itself lacks a file descriptor, a port or memory for a connection."""


class Reply:
    """A worker's reply. When `Transport.send` returns it, a JSON body is whole, and any other has its first bytes."""

    __slots__ = (
        "_connection",
        "content_type",
        "ended",
        "framed",
        "headers",
        "parts",
        "size_bytes",
        "status",
        "was_paused",
    )

    def __init__(self, connection: "_WorkerConnection") -> None:
        self.status = 0
        self.headers = Headers()
        self.content_type = ""
        self.parts: list[bytes] = []
        self.size_bytes = 0  # on the wire
        self.ended = False
        self.framed = True  # it has a length or chunks; without either, a worker's death looks like the end
        self.was_paused = False
        self._connection = connection

    def take(self) -> bytes:
        data = b"".join(self.parts)
        self.parts.clear()
        return data

    async def pump(self, sink: Sink) -> None:
        """Calls `sink` as bytes arrive, straight from the socket's callback, until the end.

        `sink` returns whether they were progress. A keep-alive is none, and does not put off the timeout.
        """
        if sink(self.take()) and self._connection.reply is self:
            self._connection.note_progress()
        if not self.ended:
            await self._connection.wait(sink)

    def pause(self, paused: bool) -> None:
        self.was_paused = True
        if self._connection.reply is self:
            self._connection.pause(paused)

    def close(self) -> None:
        """Before the end, this drops the connection, which is how a worker learns to stop."""
        if self._connection.reply is self:
            self._connection.drop("it was closed")


class _WorkerConnection(asyncio.Protocol):
    """One HTTP/1.1 connection to a worker, with one request at a time. httptools calls the `on_*` methods."""

    def __init__(self, owner: "Transport", url: str) -> None:
        self.url = url
        self.reply: Reply | None = None
        self.deadline_s = math.inf
        self.transport: asyncio.Transport
        self._owner = owner
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._sink: Sink | None = None
        self._error: UpstreamError | None = None
        self._bodiless = False  # the request is a HEAD
        self._reusable = False
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._owner.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        reply = self.reply
        if reply and reply.status and not reply.framed and error is None:
            reply.ended = True
            self._wake()
        self.drop(describe(error) if error else "it closed the connection")
        del self._parser

    def send(self, head: bytes, body: bytes, timeout_s: float) -> Reply:
        reply = self.reply = Reply(self)
        self._bodiless = head.startswith(b"HEAD ")
        self.deadline_s = self._owner.now_s + timeout_s
        self.transport.writelines((head, body))
        return reply

    def wait(self, sink: Sink | None) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._sink = sink
        self._waiter = self._owner.loop.create_future()
        return self._waiter

    def pause(self, paused: bool) -> None:
        self._paused = paused
        if paused:
            self.deadline_s = math.inf
            self.transport.pause_reading()
        else:
            self.deadline_s = self._owner.now_s + self._owner.limits.stall_timeout_s
            self.transport.resume_reading()

    def note_progress(self) -> None:
        if not self._paused:
            self.deadline_s = self._owner.now_s + self._owner.limits.stall_timeout_s

    def drop(self, reason: str, *, timed_out: bool = False) -> None:
        self._owner.forget(self)
        if self.reply and not self.reply.ended:
            self._error = UpstreamError(reason, timed_out=timed_out)
            if self._waiter and not self._waiter.done():
                self._waiter.set_exception(self._error)
        self.reply = self._sink = self._waiter = None
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        reply = self.reply
        if reply is None:
            self.drop("it sent data without a request")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.drop(f"its reply is not valid HTTP: {error}")
            return
        reply.size_bytes += len(data)
        if reply.parts:
            self._pass_on(reply)
        elif not reply.status and reply.size_bytes > MAX_HEAD_BYTES:
            self.drop(f"its headers are over {MAX_HEAD_BYTES} bytes")
        if reply.ended:
            self._wake()
            self._return_to_pool()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.reply and not self.reply.status:
            self.reply.headers.add(name.decode("latin-1"), value.decode("latin-1"))

    def on_headers_complete(self) -> None:
        reply = self.reply
        status = self._parser.get_status_code()
        assert reply is not None
        if reply.status:
            raise ValueError("a second reply to one request")
        if status < 200:
            reply.headers.clear()
            return
        headers = reply.headers
        reply.status = status
        reply.ended = self._bodiless
        reply.content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        reply.framed = "content-length" in headers or "transfer-encoding" in headers
        self._reusable = self._parser.should_keep_alive() and not self._bodiless

    def on_body(self, part: bytes) -> None:
        if self.reply:
            self.reply.parts.append(part)

    def on_message_complete(self) -> None:
        if self.reply and self.reply.status:
            self.reply.ended = True

    def _pass_on(self, reply: Reply) -> None:
        if self._sink is None:
            if reply.content_type != "text/event-stream":  # whether that is progress, only its reader can tell
                self.note_progress()
            if reply.content_type != "application/json" or reply.size_bytes > MAX_HELD_BYTES:
                self._wake()
            return
        try:
            if self._sink(reply.take()):
                self.note_progress()
        except Exception as error:  # in a socket's callback, it would look like the worker's dropping the connection
            self._sink = None
            if self._waiter and not self._waiter.done():
                self._waiter.set_exception(error)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _return_to_pool(self) -> None:
        self.reply = self._sink = self._waiter = None
        if self._reusable and not (self._paused or self.transport.get_write_buffer_size()):
            self.deadline_s = self._owner.now_s + KEEP_ALIVE_S - 2 * SWEEP_S
            self._owner.idle.setdefault(self.url, {})[self] = None
        else:
            self.drop("it has ended")


class Transport:
    """Sends requests to workers, over connections that it keeps for reuse. `run` enforces their timeouts."""

    def __init__(self, limits: Limits, tls: ssl.SSLContext) -> None:
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.connections: set[_WorkerConnection] = set()
        self.idle: dict[str, dict[_WorkerConnection, None]] = {}
        self.now_s = SWEEP_S  # the next sweep, on a clock that stops while the event loop is stalled
        self._tls = tls
        self._addresses: dict[str, tuple[URL, str, str]] = {}  # with the Host header and the path's prefix

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(SWEEP_S)
                now_s = self.now_s
                self.now_s += SWEEP_S
                expired = [connection for connection in self.connections if connection.deadline_s < now_s]
                for connection in expired:
                    begun = connection.reply and connection.reply.status
                    connection.drop("its reply stalled" if begun else "it did not answer in time", timed_out=True)
        finally:
            for connection in list(self.connections):
                connection.drop("the router is stopping")

    def configure(self, limits: Limits) -> None:
        self.limits = limits

    def forget(self, connection: _WorkerConnection) -> None:
        self.connections.discard(connection)
        if idle := self.idle.get(connection.url):
            idle.pop(connection, None)
        if not idle:
            self.idle.pop(connection.url, None)
            self._addresses.pop(connection.url, None)

    def abandon(self, url: str) -> None:
        """The worker has gone silent, so its requests need not wait out their timeouts."""
        for connection in [each for each in self.connections if each.url == url]:
            connection.drop("it has gone silent", timed_out=True)

    async def send(
        self, url: str, method: str, target: str, headers: Headers, body: bytes, timeout_s: float, *, once: bool = False
    ) -> Reply:
        """Raises UpstreamError or ShortageError. A request is sent again if its reused connection proves closed.

        With `once` it uses a new connection, so that the request is never sent twice.
        """
        address, host, prefix = self._addresses.get(url) or self._address(url)
        headers["Host"] = host
        if body or method not in ("GET", "HEAD", "DELETE"):
            headers["Content-Length"] = str(len(body))
        head = head_bytes(f"{method} {prefix}{target} HTTP/1.1", headers)
        idle = None if once else self.idle.get(url)
        connection = idle.popitem()[0] if idle else None
        while True:
            reused = connection is not None and not connection.transport.is_closing()
            if connection is None or not reused:
                connection = await self._connect(url, address)
            reply = connection.send(head, body, timeout_s)
            try:
                await connection.wait(None)
                return reply
            except UpstreamError as error:
                # A worker may close an idle connection just as it is reused, which is no fault.
                if not reused or reply.size_bytes or error.timed_out:
                    raise
                connection = None
            except asyncio.CancelledError:
                reply.close()
                raise

    def _address(self, url: str) -> tuple[URL, str, str]:
        address = URL(url)
        self._addresses[url] = address, address.raw_authority, address.raw_path.rstrip("/")
        return self._addresses[url]

    async def _connect(self, url: str, address: URL) -> _WorkerConnection:
        tls = self._tls if address.scheme == "https" else None
        try:
            async with running_timeout(self.limits.connect_timeout_s):
                transport, connection = await self.loop.create_connection(
                    partial(_WorkerConnection, self, url), address.raw_host or "", address.port or 80, ssl=tls
                )
        except (OSError, TimeoutError) as error:
            self._addresses.pop(url, None)
            if is_own_shortage(error):
                raise ShortageError(describe(error)) from error
            raise UpstreamError(f"cannot connect: {describe(error)}", unreachable=True) from error
        if transport.is_closing():
            raise UpstreamError("it closed the connection")
        return connection
