"""Relays a WebSocket between a client and a worker, byte for byte, and tells how the worker ended it."""

from urllib.parse import parse_qsl

from worker.protocol.errors import RequestError

from .http.headers import Headers
from .http.reply import Reply, UpstreamError
from .http.request import HttpRequest
from .routes import REALTIME

_CLOSE_OPCODE = 0x8
_NO_CODE = 1005
_INTERNAL_ERROR = 1011
_LENGTH_BYTES = {126: 2, 127: 8}  # RFC 6455, 5.2: these two lengths say how many bytes hold the real one
_LONGEST_START_BYTES = 12  # of a server's frame: its header, and a close frame's code


def check_upgrade(request: HttpRequest) -> None:
    """Raises RequestError unless the route and the handshake go together. On 426, a client may fall back."""
    is_realtime = request.path.rstrip("/") == REALTIME and request.method != "OPTIONS"
    if is_realtime and not request.is_websocket:
        raise RequestError(f"{REALTIME} is a WebSocket", status=426, headers={"Upgrade": "websocket"})
    if request.is_websocket and not is_realtime:
        message = f"only {REALTIME} is served as a WebSocket: use plain HTTP here"
        raise RequestError(message, status=426, headers={"Upgrade": "HTTP/1.1"})


def model_in_query(target: str) -> str | None:
    return dict(parse_qsl(target.partition("?")[2])).get("model")


async def relay_frames(request: HttpRequest, reply: Reply, headers: Headers) -> None:
    """Until the worker hangs up. Raises UpstreamError if it failed, which its client can tell from the frames."""
    frames = FrameScanner()

    def to_client(data: bytes) -> bool:
        frames.feed(data)
        request.write(data)
        if frames.close_code == _INTERNAL_ERROR:  # before the client hangs up, which would count as served
            reply.close()
        return True

    reply.follow_pauses(request.pause_input)
    request.switch_protocols(headers, reply.write)
    request.follow_pauses(reply.pause)
    try:
        await reply.pump(to_client)
    except UpstreamError:
        if frames.close_code is None:
            raise
    if frames.close_code is None:
        raise UpstreamError("it dropped a WebSocket without closing it")
    if frames.close_code == _INTERNAL_ERROR:
        raise UpstreamError("it closed a WebSocket for an error of its own")


class FrameScanner:
    """Skips from one of a server's frames to the next, to find the one that closes. It keeps no payload."""

    def __init__(self) -> None:
        self.close_code: int | None = None
        self._start = b""  # of a frame whose header has not come whole
        self._left_bytes = 0  # of the present frame

    def feed(self, data: bytes) -> None:
        data = self._start + data
        self._start = b""
        position = self._left_bytes
        while position < len(data) and self.close_code is None:
            start = data[position : position + _LONGEST_START_BYTES]
            size_bytes = self._read_start(start)
            if size_bytes is None:
                self._start = start
                position = len(data)
            else:
                position += size_bytes
        self._left_bytes = max(0, position - len(data))

    def _read_start(self, start: bytes) -> int | None:
        """The frame's size, or None if more of it is needed."""
        if len(start) < 2:
            return None
        length = start[1] & 0x7F
        header_bytes = 2 + _LENGTH_BYTES.get(length, 0)
        if len(start) < header_bytes:
            return None
        if header_bytes > 2:
            length = int.from_bytes(start[2:header_bytes])
        if start[0] & 0x0F == _CLOSE_OPCODE:
            code = start[header_bytes : header_bytes + 2]
            if length >= 2 and len(code) < 2:
                return None
            self.close_code = int.from_bytes(code) if length >= 2 else _NO_CODE
        return header_bytes + length
