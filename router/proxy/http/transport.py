"""The only code on the request path that opens sockets to workers."""

import asyncio
import math
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import cast

import httptools
from yarl import URL

from worker.net.shortage import is_own_shortage
from worker.net.timeouts import running_timeout

from ...config.limits import MAX_HEAD_BYTES, Limits
from ...fleet.control import KEEP_ALIVE_S, describe
from .headers import Headers, has_other_coding, head_bytes
from .memory import SLICE_BYTES, BodyMemory
from .reply import Reply, Sink, UpstreamError
from .socket_budget import SocketBudget

SWEEP_S = 0.25


class ShortageError(Exception):
    """The router itself lacks a file descriptor, a port or memory for a connection."""


class TooLateError(Exception):
    """The request was not sent, since its time had passed."""


class WorkerConnection(asyncio.Protocol):
    """One HTTP/1.1 connection to a worker, with one request at a time. httptools calls the `on_*` methods."""

    def __init__(self, owner: "Transport", url: str) -> None:
        self.url = url
        self.reply: Reply | None = None
        self.deadline_s = math.inf
        self.may_move = False  # its request may go to another worker, and has made no progress here
        self.transport: asyncio.Transport
        self._owner = owner
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._sink: Sink | None = None
        self._error: UpstreamError | None = None
        self._on_pause: Callable[[bool], None] | None = None
        self._is_head = False
        self._may_switch = False  # the request is a WebSocket's handshake
        self._has_switched = False
        self._reusable = False
        self._paused = False
        self._client_is_behind = False
        self._awaits_reader = False  # a slice of a reply has come, and nobody has called `pump`
        self._framing_bytes = 0  # received since the last piece of body; bounds endless headers and trailers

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

    def send(self, head: bytes, body: bytes, timeout_s: float, may_switch: bool) -> Reply:
        reply = self.reply = Reply(self, self._owner.memory)
        self._is_head = head.startswith(b"HEAD ")
        self._may_switch = may_switch
        self._framing_bytes = 0
        self.deadline_s = self._owner.now_s + timeout_s
        self.transport.writelines((head, body))
        return reply

    def wait(self, sink: Sink | None) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._sink = sink
        self._waiter = self._owner.loop.create_future()
        if self._awaits_reader:
            self._awaits_reader = False
            self._update_reading()
        return self._waiter

    def pause(self, paused: bool) -> None:
        self._client_is_behind = paused
        self._update_reading()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)
            self.note_progress()

    def follow_pauses(self, on_pause: Callable[[bool], None]) -> None:
        self._on_pause = on_pause

    def pause_writing(self) -> None:
        if self._on_pause:
            self._on_pause(True)

    def resume_writing(self) -> None:
        if self._on_pause:
            self._on_pause(False)

    def allow(self, timeout_s: float) -> None:
        if not self._paused:
            self.deadline_s = self._owner.now_s + timeout_s

    def note_progress(self) -> None:
        """A WebSocket may be silent while its user is, so it gets the longer timeout."""
        self.may_move = False
        limits = self._owner.limits
        self.allow(limits.reply_timeout_s if self._has_switched else limits.stall_timeout_s)

    def drop(self, reason: str, *, timed_out: bool = False, busy: bool = False) -> None:
        self._owner.forget(self)
        if self.reply and not self.reply.ended:
            self._error = UpstreamError(reason, timed_out=timed_out, busy=busy)
            if self._waiter and not self._waiter.done():
                self._waiter.set_exception(self._error)
        self.reply = self._sink = self._waiter = self._on_pause = None
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        reply = self.reply
        if reply is None:
            self.drop("it sent data without a request")
            return
        self._framing_bytes += len(data)
        if self._has_switched:
            reply.parts.append(data)
        elif problem := self._parse(reply, data):
            reply.ended = False
            self.drop(problem)
            return
        reply.size_bytes += len(data)
        if reply.parts:
            self._pass_on(reply)
        if reply.ended:
            self._wake()
            self._return_to_pool()

    def on_message_begin(self) -> None:
        if self.reply and self.reply.status:
            raise ValueError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.reply and not self.reply.status:
            self.reply.headers.add(name.decode("latin-1"), value.decode("latin-1"))

    def on_headers_complete(self) -> None:
        reply = self.reply
        status = self._parser.get_status_code()
        assert reply is not None
        headers = reply.headers
        if status == 101 and self._may_switch and self._parser.should_upgrade():
            reply.status = status
            reply.framed = False
            return
        if status < 100 or status == 101:
            raise ValueError(f"the status {status} is no answer to the request")
        if status < 200:
            headers.clear()
            return
        reply.status = status
        reply.ended = self._is_head or status in (204, 304)
        if reply.ended:  # a body that it sends all the same must not be taken for the next reply
            self._reusable = False
            return
        is_encoded = "transfer-encoding" in headers
        if is_encoded and has_other_coding(headers):
            raise ValueError("its Transfer-Encoding is not plain chunked")
        reply.content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        reply.framed = is_encoded or "content-length" in headers
        self._reusable = self._parser.should_keep_alive()

    def on_body(self, part: bytes) -> None:
        if self.reply and not self.reply.ended:
            self.reply.parts.append(part)
            self._framing_bytes = 0

    def on_message_complete(self) -> None:
        if self.reply and self.reply.status >= 200:
            self.reply.ended = True

    def _parse(self, reply: Reply, data: bytes) -> str | None:
        """Returns what is wrong with the reply, if that makes it useless."""
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._reusable = False
            if reply.status == 101:
                self._switch(reply, data[error.args[0] :])
            elif not reply.ended:
                return f"its reply is not valid HTTP: {error.__context__ or error}"
            elif "content-length" in reply.headers and not (self._is_head or reply.status in (204, 304)):
                return "its reply is longer than its Content-Length"
        if self._framing_bytes > MAX_HEAD_BYTES and not (reply.ended or self._has_switched):
            return f"its headers are over {MAX_HEAD_BYTES} bytes"
        return None

    def _switch(self, reply: Reply, rest: bytes) -> None:
        self._has_switched = True
        reply.parts.append(rest)

    def _update_reading(self) -> None:
        paused = self._client_is_behind or self._awaits_reader
        if paused == self._paused or self.transport.is_closing():
            return
        self._paused = paused
        if paused:
            self.deadline_s = math.inf
            self.transport.pause_reading()
        else:
            self.note_progress()
            self.transport.resume_reading()

    def _pass_on(self, reply: Reply) -> None:
        if self._sink is None:
            if reply.content_type != "text/event-stream":  # whether that is progress, only its reader can tell
                self.note_progress()
            is_large = reply.size_bytes > SLICE_BYTES and not reply.ended
            if reply.content_type != "application/json" or (is_large and not reply.reserve()):
                self._wake()
                self._awaits_reader = is_large
                self._update_reading()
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

    def __init__(self, limits: Limits, tls: ssl.SSLContext, memory: BodyMemory) -> None:
        self.limits = limits
        self.memory = memory
        self.loop = asyncio.get_running_loop()
        self.connections: set[WorkerConnection] = set()
        self.idle: dict[str, dict[WorkerConnection, None]] = {}
        self.now_s = SWEEP_S  # the next sweep, on a clock that stops while the event loop is stalled
        # The sweep before the last. A reply that is read now came after it, however long the router has stalled.
        self.unread_since_s = self._swept_s = time.monotonic()
        self._tls = tls
        self._connecting = 0
        self._addresses: dict[str, tuple[URL, str, str]] = {}  # with the Host header and the path's prefix

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(SWEEP_S)
                self.unread_since_s = self._swept_s
                self._swept_s = time.monotonic()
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

    def forget(self, connection: WorkerConnection) -> None:
        self.connections.discard(connection)
        if idle := self.idle.get(connection.url):
            idle.pop(connection, None)
        if not idle:
            self.idle.pop(connection.url, None)
            self._addresses.pop(connection.url, None)

    def abandon(self, url: str, paused: bool) -> None:
        """The worker is silent or `paused`, so its requests need not wait out their timeouts.

        A paused one keeps its jobs and the replies that have begun, which only it can finish.
        """
        for connection in [each for each in self.connections if each.url == url]:
            if not paused:
                connection.drop("it has gone silent", timed_out=True)
            elif connection.reply and connection.may_move:
                connection.drop("it is paused", busy=True)

    async def send(
        self,
        url: str,
        method: str,
        target: str,
        headers: Headers,
        body: bytes,
        timeout_s: float,
        *,
        once: bool = False,
        by_s: float = math.inf,
    ) -> Reply:
        """Raises UpstreamError or ShortageError. A request is sent again if its reused connection proves closed.

        With `once` it uses a new connection, so that the request is never sent twice. Only a request whose `headers`
        have `Upgrade` can get a 101. After the monotonic time `by_s`, it raises TooLateError instead of sending.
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
            if by_s < math.inf and time.monotonic() > by_s:
                connection.drop("it is not needed")
                raise TooLateError
            reply = connection.send(head, body, timeout_s, may_switch=method == "GET" and "Upgrade" in headers)
            connection.may_move = not once
            try:
                await connection.wait(None)
                return reply
            except UpstreamError as error:
                reply.close()
                # A worker may close an idle connection just as it is reused, which is no fault.
                if not reused or reply.size_bytes or error.timed_out or error.busy:
                    raise
                connection = None
            except asyncio.CancelledError:
                reply.close()
                raise

    def _address(self, url: str) -> tuple[URL, str, str]:
        address = URL(url)
        self._addresses[url] = address, address.raw_authority, address.raw_path.rstrip("/")
        return self._addresses[url]

    async def _connect(self, url: str, address: URL) -> WorkerConnection:
        tls = self._tls if address.scheme == "https" else None
        self._make_room()
        self._connecting += 1
        try:
            async with running_timeout(self.limits.connect_timeout_s):
                transport, connection = await self.loop.create_connection(
                    partial(WorkerConnection, self, url), address.raw_host or "", address.port or 80, ssl=tls
                )
        except (OSError, TimeoutError) as error:
            self._addresses.pop(url, None)
            if is_own_shortage(error):
                raise ShortageError(describe(error)) from error
            raise UpstreamError(f"cannot connect: {describe(error)}", unreachable=True) from error
        finally:
            self._connecting -= 1
        if transport.is_closing():
            raise UpstreamError("it closed the connection")
        return connection

    def _make_room(self) -> None:
        """For one more connection, if need be by closing an idle one. Raises ShortageError."""
        budget = SocketBudget.of_this_process()
        if len(self.connections) + self._connecting < budget.requests:
            return
        idle = next(filter(None, self.idle.values()), None)
        if not idle:
            raise ShortageError(budget.exhausted().message)
        next(iter(idle)).drop("its file descriptor is needed")
