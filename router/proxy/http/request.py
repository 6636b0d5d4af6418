"""One request of a client, and the writing of its reply."""

from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

from worker.net.http import REQUEST_ID, request_id
from worker.protocol.errors import RequestError

from .headers import Headers, head_bytes
from .memory import SLICE_BYTES

if TYPE_CHECKING:
    from .connection import Connection

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class HttpRequest:
    """A client's request, and the means to answer it. Nothing here blocks.

    Answer with one `respond`, or else with `begin` or `switch_protocols`, any number of `write`, and `end`.
    """

    def __init__(self, connection: "Connection", method: str, target: str, headers: Headers) -> None:
        self.method = method
        self.target = target
        self.path = target.partition("?")[0]
        self.headers = headers
        self.body = b""
        self.held_bytes = 0
        self.has_status = False  # whether a reply has begun
        self.is_websocket = False  # it is a WebSocket's handshake
        self._on_pause: Callable[[bool], None] | None = None
        self._edit_reply_headers: Callable[[Headers], None] | None = None
        self._connection = connection
        self._chunked = False

    @property
    def open(self) -> bool:
        return self._connection.request is self

    def follow_pauses(self, on_pause: Callable[[bool], None] | None) -> None:
        """`on_pause` is called when the client is behind in reading, and when it catches up."""
        self._on_pause = on_pause
        if on_pause and self._connection.is_behind:
            on_pause(True)

    def note_pause(self, paused: bool) -> None:
        if self._on_pause:
            self._on_pause(paused)

    def edit_reply_headers(self, edit: Callable[[Headers], None]) -> None:
        """`edit` gets those of whichever reply there will be, a refusal included."""
        self._edit_reply_headers = edit

    def hold(self, size_bytes: int) -> None:
        """Counts bytes against the server's limit on bodies in memory, until `drop_body`. Raises RequestError."""
        self._connection.server.memory.hold_request(size_bytes)
        self.held_bytes += size_bytes

    def drop_body(self) -> None:
        self._connection.server.memory.request_bytes -= self.held_bytes
        self.body = b""
        self.held_bytes = 0

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """Without a body, the reply to a HEAD keeps the length that `headers` give."""
        is_head = self.method == "HEAD"
        if status == 204:
            headers.popall("Content-Length", None)
        elif status != 304 and (body or not is_head):
            headers["Content-Length"] = str(len(body))
        self._connection.send(self._head(status, headers), b"" if is_head else body)
        self._connection.finish()

    def refuse(self, error: RequestError) -> None:
        headers = Headers({"Content-Type": "application/json"} | error.headers)
        if "Upgrade" in headers:
            headers["Connection"] = "upgrade"
        if self.path.startswith("/v1/messages"):  # where Anthropic's SDK looks for it
            headers["request-id"] = headers.get(REQUEST_ID) or request_id(self.headers)
        self.respond(error.status, headers, error.body(self.path))

    def begin(self, status: int, headers: Headers) -> None:
        """For a body that is written as it comes. The reply to a HEAD has none, and takes `respond`."""
        connection = self._connection
        headers.popall("Content-Length", None)
        if connection.version == "1.0":
            connection.keep_alive = False
        else:
            self._chunked = True
            headers["Transfer-Encoding"] = "chunked"
        connection.send(self._head(status, headers))

    def switch_protocols(self, headers: Headers, receive: Callable[[bytes], None]) -> None:
        """Accepts a WebSocket. From now on, `receive` gets the client's bytes, and `write` adds no framing."""
        headers.popall("Content-Length", None)
        headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
        self._connection.send(self._head(HTTPStatus.SWITCHING_PROTOCOLS.value, headers))
        self._connection.pass_input_to(receive)

    def pause_input(self, paused: bool) -> None:
        """For a WebSocket whose worker is behind in reading."""
        transport = self._connection.transport
        if transport.is_closing():
            return
        if paused:
            transport.pause_reading()
        else:
            transport.resume_reading()

    def write(self, data: bytes) -> None:
        if not data:
            return
        connection = self._connection
        framed = b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data
        if connection.is_behind or len(data) > SLICE_BYTES:
            connection.send(framed)
        elif not connection.transport.is_closing():
            connection.transport.write(framed)

    def end(self) -> None:
        if self._chunked:
            self._connection.send(b"0\r\n\r\n")
        self._connection.finish()

    def cut(self) -> None:
        """Ends a reply so that it cannot look whole."""
        connection = self._connection
        connection.keep_alive = False
        connection.finish()
        if connection.version == "1.0":  # without chunks, a plain close is how a whole reply ends
            connection.reset()

    def _head(self, status: int, headers: Headers) -> bytes:
        self.has_status = True
        connection = self._connection
        headers.setdefault("Date", connection.server.date)
        if self._edit_reply_headers:
            self._edit_reply_headers(headers)
        if not connection.keep_alive and status >= 200:
            headers.add("Connection", "close")
        elif connection.version == "1.0":
            headers.add("Connection", "keep-alive")
        return head_bytes(f"HTTP/1.1 {status} {_PHRASES.get(status, '')}", headers)
