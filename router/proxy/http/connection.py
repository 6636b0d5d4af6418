"""One client's connection: reads its requests within the limits, and writes their replies."""

import asyncio
import contextlib
import math
import socket
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import httptools

from worker.net.http import too_large
from worker.protocol.errors import RequestError

from ...config.limits import MAX_HEAD_BYTES
from .headers import Headers, head_bytes
from .memory import SLICE_BYTES, Outbox
from .request import HttpRequest
from .request_head import asks_for_websocket, check_head, head_too_large, origin_form

if TYPE_CHECKING:
    from .server import Server

IDLE_S = 650.0  # longer than load balancers keep theirs, so that they are the ones to close
LINGER_S = 10.0  # after a refusal: closing on unread input would reset the connection before the client reads why
SLOWEST_UPLOAD_BYTES_PER_S = 4096
_VIA = {"1.1": "1.1 warmroute", "1.0": "1.0 warmroute"}
_NO_LINGER = struct.pack("ii", 1, 0)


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
        self.is_behind = False  # in reading its reply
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
        self._backlog_bytes = 0  # in the transport, when the client last made progress in reading
        self._outbox: Outbox | None = None  # has parts only while the client is behind
        self._closes_when_sent = False
        self._receive: Callable[[bytes], None] | None = None  # takes the input after a WebSocket's handshake

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.admit(self)

    def connection_lost(self, _: Exception | None) -> None:
        self.server.forget(self)
        if self._outbox:
            self._outbox.discard()
        if self._task:
            self._task.cancel()
        elif self.request:
            self.request.drop_body()
        self.request = self._receive = None
        self._parts = []
        del self._parser  # it refers back to this, and would keep the buffers until a collection

    def data_received(self, data: bytes) -> None:
        if self._discards_input:
            return
        if self._receive:
            self._receive(data)
            return
        self._framing_bytes += len(data)
        after_offer = None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            after_offer = data[upgrade.args[0] :]
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, RequestError):
                raise
            self._refuse(error.__context__)
        except httptools.HttpParserError as error:
            self._refuse(RequestError(f"the request is not valid HTTP/1.1: {error}"))
        if after_offer is not None:  # not in the handler above, whose exception would replace a refusal's context
            self._take_upgrade(after_offer)
        if self._framing_bytes > MAX_HEAD_BYTES:
            self._refuse(head_too_large())

    def on_message_begin(self) -> None:
        if self._task or self.is_behind:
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
        method = parser.get_method().decode()
        self.version = version = parser.get_http_version()
        is_websocket = parser.should_upgrade() and "upgrade" in headers
        if is_websocket and not asks_for_websocket(method, version, headers):
            return
        self.keep_alive = parser.should_keep_alive() and not is_websocket
        self.request = HttpRequest(self, method, origin_form(self._target.decode("latin-1")), headers)
        self.request.is_websocket = is_websocket
        if self._head_bytes + len(self._target) > MAX_HEAD_BYTES:
            raise head_too_large()
        check_head(method, version, headers)
        headers.add("Via", _VIA[version])
        self._screened = self.server.handler.screen(self.request)
        if int(headers.get("content-length", "").lstrip("0") or 0) > limits.max_body_bytes:
            raise too_large(limits.max_body_bytes)
        if headers.get("expect", "").lower() == "100-continue" and version == "1.1":
            self.send(b"HTTP/1.1 100 Continue\r\n\r\n")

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
            self._task = self.server.start(self, request, self._screened)

    def pause_writing(self) -> None:
        self.is_behind = True
        self._note_backlog()
        if self.request:
            self.request.note_pause(True)

    def resume_writing(self) -> None:
        self.is_behind = False
        if self.request:
            self.deadline_s = math.inf
        elif not self._discards_input:
            self.deadline_s = self.server.now_s + IDLE_S
        self._send_waiting()
        if self.request and not self.is_behind:
            self.request.note_pause(False)

    def send(self, head: bytes, body: bytes = b"") -> None:
        """Much goes a slice at a time, so that what a slow client has yet to read is counted."""
        if self.transport.is_closing():
            return
        if not self.is_behind and len(head) + len(body) <= SLICE_BYTES:
            self.transport.writelines((head, body))
            return
        self._outbox = self._outbox or Outbox(self.server.memory)
        self._outbox.add(head)
        if body:
            self._outbox.add(body)
        self._send_waiting()

    def pass_input_to(self, receive: Callable[[bytes], None]) -> None:
        early = b"".join(self._parts)
        self._parts = []
        self._receive = receive
        if early:
            receive(early)

    def finish(self) -> None:
        """The reply has been written. Its task may run on, and the client can no longer cancel it."""
        self.request = self._task = self._receive = None
        if self.transport.is_closing():
            return
        self.server.idle[self] = None
        if self._lingers:
            self.deadline_s = self.server.now_s + LINGER_S
        elif not self.keep_alive or self._discards_input:
            self._close()
        elif not self.is_behind:
            self.deadline_s = self.server.now_s + IDLE_S

    def close_when_idle(self) -> None:
        self.keep_alive = False
        if not (self.request or self._reading or self._closes_when_sent):
            self._close()

    def shed(self, error: RequestError) -> None:
        """Gives up its file descriptor now. A client that may be sending its request is told why."""
        if self._reading or not self._target:
            self._refuse(error)
        self._discards_input = True
        self._backlog_bytes = 0
        self.deadline_s = 0.0
        if self.is_behind:
            self.reset()
        else:
            self.transport.close()

    def reset(self) -> None:
        """Closes so that the client gets an error, and not an end."""
        if sock := self.transport.get_extra_info("socket"):
            with contextlib.suppress(OSError):  # it has closed already
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.transport.abort()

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
        elif self.is_behind:
            self.reset()
        else:
            self.transport.abort()

    def _send_waiting(self) -> None:
        outbox = self._outbox
        while outbox and outbox.parts and not (self.is_behind or self.transport.is_closing()):
            self.transport.write(outbox.take_slice())
        if self._closes_when_sent and not (outbox and outbox.parts):
            self.transport.close()

    def _close(self) -> None:
        """Once the client has all that was sent, or has stopped reading for too long."""
        self._discards_input = self._closes_when_sent = True
        self._note_backlog()
        self._send_waiting()

    def _note_backlog(self) -> None:
        self._backlog_bytes = self.transport.get_write_buffer_size()
        self.deadline_s = self.server.now_s + self.server.limits.client_timeout_s

    def _take_upgrade(self, rest: bytes) -> None:
        """The parser stops at an offer of another protocol."""
        if self.request and self.request.is_websocket:
            self._receive = self._keep_early_frames
            self._keep_early_frames(rest)
        else:
            self._decline_upgrade(rest)

    def _keep_early_frames(self, data: bytes) -> None:
        """A client should wait for the answer to its handshake."""
        self._parts = [b"".join((*self._parts, data))]
        if len(self._parts[0]) > MAX_HEAD_BYTES:
            self.transport.abort()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on every call. A new parser gets the head without that offer."""
        first_line = f"{self._parser.get_method().decode()} {self._target.decode('latin-1')} HTTP/{self.version}"
        del self._headers["upgrade"]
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
        if self.is_behind:
            self._close()
            return
        self.server.refusals[error.code or "bad_request"] += 1
        self._lingers = True
        request = self.request or HttpRequest(self, "", "", Headers())
        request.drop_body()
        request.refuse(error)
        if self.transport.can_write_eof() and not (self.is_behind or self.transport.is_closing()):
            self.transport.write_eof()
