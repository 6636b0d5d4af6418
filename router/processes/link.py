"""Carries messages over a pair of local sockets. Messages go in batches, since each write wakes a process."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import msgspec

MAX_BACKLOG_BYTES = 1 << 30
DELAY_S = 0.003
_SIZE_BYTES = 4

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Link(asyncio.Protocol, Generic[Sent, Received]):
    """`receive` gets each message in order. `lost` is set once either end has gone."""

    def __init__(self, received: Any, receive: Callable[[Received], None]) -> None:
        self.lost = asyncio.Event()
        self._decoder = msgspec.msgpack.Decoder(list[received])
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._outgoing: list[Sent] = []
        self._is_urgent = False
        self._timer: asyncio.TimerHandle | None = None
        self._incoming = bytearray()
        self._transport: asyncio.Transport

    async def connect(self, sock: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=sock)

    def send(self, message: Sent) -> None:
        """It goes at the end of this turn of the event loop. The message must not change afterwards."""
        self._outgoing.append(message)
        if not self._is_urgent:
            self._is_urgent = True
            self._loop.call_soon(self._flush)

    def send_soon(self, message: Sent) -> None:
        """For one that nobody waits for. It goes in its order, with the next that is sent or within `DELAY_S`."""
        self._outgoing.append(message)
        if self._timer is None:
            self._timer = self._loop.call_later(DELAY_S, self._flush_late)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set()

    def data_received(self, data: bytes) -> None:
        incoming = self._incoming
        incoming += data
        while len(incoming) >= _SIZE_BYTES:
            end = _SIZE_BYTES + int.from_bytes(incoming[:_SIZE_BYTES])
            if len(incoming) < end:
                return
            messages = self._decoder.decode(incoming[_SIZE_BYTES:end])
            del incoming[:end]
            for message in messages:
                self._receive(message)

    def _flush_late(self) -> None:
        self._timer = None
        self._flush()

    def _flush(self) -> None:
        """A peer that has stopped reading is cut off, and so replaced."""
        messages = self._outgoing
        self._outgoing = []
        self._is_urgent = False
        if self._transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            self._transport.abort()
        elif messages and not self._transport.is_closing():
            data = msgspec.msgpack.encode(messages)
            self._transport.writelines((len(data).to_bytes(_SIZE_BYTES), data))
