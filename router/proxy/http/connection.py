"""One client's connection: reads its requests within the limits, and writes their replies."""

import asyncio
import math
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, cast

import httptools

from worker.net.http import REQUEST_ID, request_id, too_large
from worker.protocol.errors import RequestError

from ...config.limits import MAX_HEAD_BYTES
from .headers import Headers, head_bytes

if TYPE_CHECKING:
    from .server import Server

IDLE_S = 650.0  # longer than load balancers keep theirs, so that they are the ones to close
LINGER_S = 10.0  # after a refusal: closing on unread input would reset the connection before the client reads why
SLOWEST_UPLOAD_BYTES_PER_S = 4096
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class HttpRequest:
    """A client's request, and the means to answer it. Nothing here blocks.

    Answer with one `respond`, or else with `begin`, any number of `write`, and `end`.
    """

    def __init__(self, connection: "Connection", method: str, target: str, headers: Headers) -> None:
        self.method = method
        self.target = target
        self.path = target.partition("?")[0]
        self.headers = headers
        self.body = b""
        self.held_bytes = 0
        self.has_status = False  # whether a reply has begun
        self._on_pause: Callable[[bool], None] | None = None
        self._connection = connection
        self._chunked = False

    @property
    def open(self) -> bool:
        return self._connection.request is self

    def follow_pauses(self, on_pause: Callable[[bool], None] | None) -> None:
        """`on_pause` is called when the client falls behind in reading, and when it catches up."""
        self._on_pause = on_pause

    def note_pause(self, paused: bool) -> None:
        if self._on_pause:
            self._on_pause(paused)

    def hold(self, size_bytes: int) -> None:
        """Counts bytes against the server's limit on bodies in memory, until `drop_body`. Raises RequestError."""
        self._connection.server.hold(size_bytes)
        self.held_bytes += size_bytes

    def drop_body(self) -> None:
        self._connection.server.held_bytes -= self.held_bytes
        self.body = b""
        self.held_bytes = 0

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        if status not in (204, 304):
            headers["Content-Length"] = str(len(body))
        self._send(self._head(status, headers), b"" if self.method == "HEAD" else body)
        self._connection.finish()

    def refuse(self, error: RequestError) -> None:
        headers = Headers({"Content-Type": "application/json"} | error.headers)
        if self.path.startswith("/v1/messages"):  # where Anthropic's SDK looks for it
            headers["request-id"] = headers.get(REQUEST_ID) or request_id(self.headers)
        self.respond(error.status, headers, error.body(self.path))

    def begin(self, status: int, headers: Headers) -> None:
        connection = self._connection
        if connection.version == "1.0":
            connection.keep_alive = False
        else:
            self._chunked = True
            headers["Transfer-Encoding"] = "chunked"
        self._send(self._head(status, headers))

    def write(self, data: bytes) -> None:
        transport = self._connection.transport
        if data and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end(self) -> None:
        if self._chunked:
            self._send(b"0\r\n\r\n")
        self._connection.finish()

    def cut(self) -> None:
        """Ends a reply so that it cannot look whole."""
        self._connection.keep_alive = False
        self._connection.finish()

    def _send(self, *parts: bytes) -> None:
        if not self._connection.transport.is_closing():
            self._connection.transport.writelines(parts)

    def _head(self, status: int, headers: Headers) -> bytes:
        self.has_status = True
        connection = self._connection
        if not connection.keep_alive:
            headers["Connection"] = "close"
        elif connection.version == "1.0":
            headers["Connection"] = "keep-alive"
        return head_bytes(f"HTTP/1.1 {status} {_PHRASES.get(status, '')}", headers)


class Connection(asyncio.Protocol):
    """A client's HTTP/1.1 connection. httptools calls the `on_*` methods as it parses.

    It serves one request at a time. A pipelined one is not read: the connection closes, so the client sends it again.
    """

    def __init__(self, server: "Server[Any]") -> None:
        self.server = server
        self._screened: object = None  # what the handler made of the request's head
        self.transport: asyncio.Transport
        self.request: HttpRequest | None = None
        self.keep_alive = True
        self.version = "1.1"
        self.deadline_s = server.now_s + server.limits.client_timeout_s
        self._parser = httptools.HttpRequestParser(self)
        self._task: asyncio.Task[None] | None = None
        self._reading = False  # in the middle of a request
        self._discards_input = False  # after a refusal, or once it is closing
        self._lingers = False  # see LINGER_S
        self._target = b""
        self._headers = Headers()
        self._parts: list[bytes] = []
        self._head_bytes = 0
        self._framing_bytes = 0  # received since the last complete head or piece of body; bounds endless headers
        self._backlog_bytes = 0  # while the client is behind in reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.connections.add(self)
        self.server.pacer.note_connection()

    def connection_lost(self, _: Exception | None) -> None:
        self.server.connections.discard(self)
        if self._task:
            self._task.cancel()
        elif self.request:
            self.request.drop_body()
        self.request = None
        self._parts = []
        del self._parser  # it refers back to this, and would keep the buffers until a collection

    def data_received(self, data: bytes) -> None:
        if self._discards_input:
            return
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, RequestError):
                raise
            self._refuse(error.__context__)
        except httptools.HttpParserError as error:
            self._refuse(RequestError(f"the request is not valid HTTP/1.1: {error}"))
        if self._framing_bytes > MAX_HEAD_BYTES:
            self._refuse(_head_too_large())

    def on_message_begin(self) -> None:
        if self._task or self._backlog_bytes:
            raise RequestError("pipelining is not supported")
        self._reading = True
        self._target = b""
        self._headers = Headers()
        self._head_bytes = 0
        self.deadline_s = self.server.now_s + self.server.limits.client_timeout_s

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.request is None:  # later ones are trailers, which are ignored
            self._head_bytes += len(name) + len(value) + 4
            self._headers.add(name.decode("latin-1"), value.decode("latin-1").rstrip(" \t"))

    def on_headers_complete(self) -> None:
        parser = self._parser
        headers = self._headers
        limits = self.server.limits
        self._framing_bytes = 0
        if parser.should_upgrade() and "upgrade" in headers:
            return
        self.version = parser.get_http_version()
        self.keep_alive = parser.should_keep_alive()
        self.request = HttpRequest(self, parser.get_method().decode(), self._target.decode("latin-1"), headers)
        if self._head_bytes + len(self._target) > MAX_HEAD_BYTES:
            raise _head_too_large()
        self._screened = self.server.handler.screen(self.request)
        if int(headers.get("content-length", "").lstrip("0") or 0) > limits.max_body_bytes:
            raise too_large(limits.max_body_bytes)
        if headers.get("expect", "").lower() == "100-continue":
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        request = self.request
        server = self.server
        assert request is not None
        if request.held_bytes + len(part) > server.limits.max_body_bytes:
            raise too_large(server.limits.max_body_bytes)
        request.hold(len(part))
        if self._parts and len(self._parts[-1]) + len(part) < 1024:  # tiny chunks would each cost an object
            part = self._parts.pop() + part
        else:
            earned_s = self.deadline_s + max(1024, len(part)) / SLOWEST_UPLOAD_BYTES_PER_S
            self.deadline_s = min(earned_s, server.now_s + server.limits.client_timeout_s)
        self._parts.append(part)
        self._framing_bytes = 0

    def on_message_complete(self) -> None:
        if request := self.request:
            request.body = b"".join(self._parts)
            self._parts = []
            self._reading = False
            self._framing_bytes = 0
            self.deadline_s = math.inf
            self._task = self.server.start(request, self._screened)

    def pause_writing(self) -> None:
        self._note_backlog()
        if self.request:
            self.request.note_pause(True)

    def resume_writing(self) -> None:
        self._backlog_bytes = 0
        self.deadline_s = math.inf if self.request else self.server.now_s + IDLE_S
        if self.request:
            self.request.note_pause(False)

    def finish(self) -> None:
        """The reply has been written. Its task may run on, and the client can no longer cancel it."""
        self.request = self._task = None
        if self._lingers:
            self.deadline_s = self.server.now_s + LINGER_S
        elif not self.keep_alive or self._discards_input:
            self._discards_input = True
            self._note_backlog()
            self.transport.close()
        elif not self._backlog_bytes:
            self.deadline_s = self.server.now_s + IDLE_S

    def close_when_idle(self) -> None:
        self.keep_alive = False
        if not (self.request or self._reading):
            self.transport.close()

    def expire(self) -> None:
        """Called when `deadline_s` has passed: the client is idle, or too slow in sending or in reading."""
        if self._reading and not self._discards_input:
            timeout_s = self.server.limits.client_timeout_s
            message = (
                f"the request paused for over {timeout_s:g} s, or came slower than {SLOWEST_UPLOAD_BYTES_PER_S} B/s"
            )
            self._refuse(RequestError(message, status=408, code="request_timeout"))
        elif 0 < self.transport.get_write_buffer_size() < self._backlog_bytes:
            self._note_backlog()
        else:
            self.transport.abort()

    def _note_backlog(self) -> None:
        self._backlog_bytes = self.transport.get_write_buffer_size()
        self.deadline_s = self.server.now_s + self.server.limits.client_timeout_s

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on every call. The parser stops at that offer, so it gets the head without it."""
        first_line = f"{self._parser.get_method().decode()} {self._target.decode('latin-1')} HTTP/1.1"
        if not self._headers.popall("upgrade", None):
            self._refuse(RequestError("tunnels are not supported"))
            return
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(head_bytes(first_line, self._headers) + rest)

    def _refuse(self, error: RequestError) -> None:
        """Reads no more. A request that is being served still gets its reply."""
        if self._discards_input:
            return
        self._discards_input = True
        self.keep_alive = False
        self._parts = []
        if self._task:
            return
        if self._backlog_bytes:
            self.transport.close()
            return
        self.server.refusals[error.code or "bad_request"] += 1
        self._lingers = True
        request = self.request or HttpRequest(self, "", "", Headers())
        request.drop_body()
        request.refuse(error)
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()


def _head_too_large() -> RequestError:
    message = f"the request's URL and headers are over the limit of {MAX_HEAD_BYTES} bytes"
    return RequestError(message, status=431, code="headers_too_large")
