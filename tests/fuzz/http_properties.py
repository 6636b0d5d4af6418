"""What must hold for any bytes that a client or a worker sends. h11 is the second opinion on what they mean."""

import asyncio
import contextlib
import functools
import math
import random
import ssl
import zlib

import h11

from router.config.limits import Limits
from router.proxy.http.connection import Connection
from router.proxy.http.headers import Headers, end_to_end, head_bytes
from router.proxy.http.memory import BodyMemory
from router.proxy.http.reply import UpstreamError
from router.proxy.http.server import Server
from router.proxy.http.transport import Transport
from worker.protocol.errors import RequestError

LIMITS = Limits(max_body_bytes=500, max_held_bytes=2000)
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
ODD_LINES = [
    *b"Content-Length: 0|Content-Length: 3|Content-Length: 0003|Content-Length: 99999999999999999999".split(b"|"),
    *b"Transfer-Encoding: chunked|Transfer-Encoding: gzip, chunked|Transfer-Encoding: |Host: a|Host: \xff".split(b"|"),
    *b"Connection: close|Connection: keep-alive|Connection: upgrade|Upgrade: websocket|Upgrade: h2c|Upgrade:".split(
        b"|"
    ),
    *b"Expect: 100-continue|Content-Type: application/json| folded|0|1;a=b|ffffffff||".split(b"|"),
    *b"HEAD / HTTP/1.1|GET http://a HTTP/1.0|CONNECT a:1 HTTP/1.1|OPTIONS * HTTP/1.1|PRI * HTTP/2.0|GET /".split(b"|"),
    *b"HTTP/1.1 100 Go|HTTP/1.1 101 Go|HTTP/1.1 204 No|HTTP/1.1 304 No|HTTP/1.0 200|HTTP/1.1 000 No".split(b"|"),
]


def mutate(data, rng):
    lines = data.split(b"\r\n")
    at = rng.randrange(len(lines))
    lines[at : at + rng.randrange(2)] = [rng.choice(rng.choice([ODD_LINES, ODD_LINES, lines]))][: rng.randrange(4)]
    return b"\r\n".join(lines)


class Wire(asyncio.Transport):
    """A socket in memory."""

    def __init__(self, protocol):
        super().__init__()
        self.written = b""
        self.is_read = True
        self._protocol = protocol
        self._closing = False
        self._half_closed = False
        protocol.connection_made(self)

    async def deliver(self, data, in_pieces):
        rng = random.Random(zlib.crc32(data))
        while data and not self._closing:
            size = rng.choice([1, 2, 17, 60, 200]) if in_pieces else len(data)
            self._protocol.data_received(data[:size])
            data = data[size:]
            await asyncio.sleep(0)
        await settle()

    def write(self, data):
        assert not (self._half_closed or self._closing)
        self.written += data

    def close(self):
        if not self._closing:
            self._closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    abort = close

    def is_closing(self):
        return self._closing

    def can_write_eof(self):
        return True

    def write_eof(self):
        self._half_closed = True

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        self.is_read = False

    def resume_reading(self):
        self.is_read = True


async def settle():
    for _ in range(4):
        await asyncio.sleep(0)


@functools.cache
def _runner():
    return asyncio.Runner()


def _run(work):
    """An exception in a callback would otherwise only be logged."""
    faults = []
    loop = _runner().get_loop()
    loop.set_exception_handler(lambda _, context: faults.append(context))
    result = loop.run_until_complete(work)
    assert not faults, faults
    return result


def _first_message(peer, data):
    """As h11 reads it: its head, its body and the bytes that follow. None if h11 finds no whole one."""
    peer.receive_data(data)
    peer.receive_data(b"")
    head, body = None, b""
    with contextlib.suppress(h11.RemoteProtocolError):
        while (event := peer.next_event()) not in (h11.NEED_DATA, h11.PAUSED, h11.ConnectionClosed()):
            if isinstance(event, h11.EndOfMessage):
                return head, body, peer.trailing_data[0]
            if isinstance(event, h11.Data):
                body += event.data
            else:
                head = event
    return None


def _client_of(method):
    client = h11.Connection(h11.CLIENT)
    client.send(h11.Request(method=method, target="/", headers=[("Host", "a")]))
    client.send(h11.EndOfMessage())
    return client


class Echo:
    """Answers with the request's body: in chunks if the path says so."""

    def __init__(self):
        self.served = []

    def screen(self, request):
        if "refused" in request.path:
            raise RequestError("refused", status=404)

    async def handle(self, request, _):
        self.served.append((request.method, request.target, end_to_end(request.headers), request.body))
        if "stream" in request.path and request.method != "HEAD":
            request.begin(200, Headers())
            request.write(request.body)
            request.end()
        else:
            request.respond(200, Headers(), request.body)


async def _serve(data, in_pieces):
    handler = Echo()
    server = Server(handler, LIMITS, BodyMemory(LIMITS.max_held_bytes))
    connection = Connection(server)
    wire = Wire(connection)
    await wire.deliver(data, in_pieces)
    assert wire.is_closing() or connection.deadline_s < math.inf, "the connection would stay for ever"
    wire.close()
    await settle()
    assert (server.memory.held_bytes, server.requests, server.connections, server.idle) == (0, 0, set(), {})
    return handler.served, wire.written


def server(data):
    served, written = _run(_serve(data, in_pieces=False))
    served_in_pieces, _ = _run(_serve(data, in_pieces=True))
    assert served == served_in_pieces[:1], "how the bytes were cut has changed the first request"
    if not served:
        return
    [(method, _, _, body)] = served
    answer, echoed, rest = _first_message(_client_of(method), written)
    assert (answer.status_code, echoed, rest) == (200, b"" if method == "HEAD" else body, b"")
    if theirs := _first_message(h11.Connection(h11.SERVER), data):
        assert (theirs[0].method.decode(), theirs[1]) == (method, body)
    for method, target, headers, body in served_in_pieces:
        headers.update({"Host": "worker", "Content-Length": str(len(body))})
        forwarded = head_bytes(f"{method} {target} HTTP/1.1", headers) + body
        assert forwarded.count(b"\n", 0, len(forwarded) - len(body)) == len(headers) + 2
        if theirs := _first_message(h11.Connection(h11.SERVER), forwarded):
            assert theirs[1:] == (body, b""), "a worker would read other than one request"


async def _fetch(transport, method):
    reply = await transport.send("http://worker:1", method, "/", Headers(), b"", 1.0)
    parts = []
    with contextlib.closing(reply):
        await reply.pump(parts.append)
    return reply.status, b"".join(parts)


async def _call(data, method, in_pieces):
    """The status and the body, or None for a broken reply."""
    memory = BodyMemory(LIMITS.max_held_bytes)
    transport = Transport(LIMITS, TLS, memory)
    wires = []

    async def connect(make_protocol, *_, **__):
        protocol = make_protocol()
        wires.append(Wire(protocol))
        return wires[-1], protocol

    transport.loop.create_connection = connect
    call = asyncio.create_task(_fetch(transport, method))
    await settle()
    [wire] = wires
    await wire.deliver(data, in_pieces)
    is_timed = wire.is_read and any(each.deadline_s < math.inf for each in transport.connections)
    assert call.done() or is_timed, "no timeout would end the call"
    wire.close()
    await settle()
    assert call.done(), "the call has outlived its connection"
    assert (memory.held_bytes, transport.connections, transport.idle) == (0, set(), {})
    try:
        return call.result()
    except UpstreamError:
        return None


def client(data):
    for method, in_pieces in (("POST", False), ("POST", True), ("HEAD", True)):
        ours = _run(_call(data, method, in_pieces))
        theirs = _first_message(_client_of(method), data)
        assert ours is None or 200 <= ours[0] <= 999
        if ours and theirs:
            assert ours == (theirs[0].status_code, theirs[1])
