"""What a hub and its spokes tell each other, over a pair of local sockets."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct

from worker.protocol.hashing import unpack_hashes

from ..config.schema import Proof
from ..gateway.journal import Record
from ..gateway.usage import Usage
from ..gateway.vitals import Vitals
from ..placement.placer import Placer
from ..placement.replicas import Report
from ..placement.sessions import Binding
from ..replication.state_file import FleetPin
from ..rollout.state import State
from ..rollout.store import Witness

MAX_BACKLOG_BYTES = 64 << 20


class News(Struct):
    """What every process needs for placing. The hub passes it on."""

    reports: list[Report] = []
    bindings: list[Binding] = []
    sent: list[tuple[str, bytes]] = []  # packed hashes that went to a worker whose feed cannot speak for them

    def tell(self, placer: Placer, now_s: float) -> None:
        for report in self.reports:
            placer.replicas.hear(report, now_s)
        for binding in self.bindings:
            placer.sessions.merge(binding, now_s)
        for worker_id, packed in self.sent:
            if worker := placer.replicas.workers.get(worker_id):
                worker.holdings.add_sent(unpack_hashes(packed))


class Message(Struct):
    news: News | None = None
    records: list[tuple[Record, Usage]] = []  # these three go to the hub
    vitals: Vitals | None = None
    witness: Witness | None = None
    state: State | None = None  # and the rest come from it
    pins: dict[str, FleetPin] | None = None
    least_proof: Proof = Proof.NONE  # for a new process, which has not seen what the fleet file asked for before
    reload: bool = False


_decoder = msgspec.msgpack.Decoder(Message)


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, sock: socket.socket) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=sock))

    def send(self, message: Message) -> None:
        """Never waits. A peer that has stopped reading is cut off, and so replaced."""
        if self._writer.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            self._writer.transport.abort()
        elif not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.writelines((len(data).to_bytes(4), data))

    async def messages(self) -> AsyncIterator[Message]:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size_bytes = int.from_bytes(await self._reader.readexactly(4))
                yield _decoder.decode(await self._reader.readexactly(size_bytes))

    def close(self) -> None:
        self._writer.close()
