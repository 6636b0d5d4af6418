"""A process that serves inference for its hub, and leaves the books and the decisions to it."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

from worker.protocol.hashing import pack_hashes

from ..fleet.pin_store import PinStore
from ..gateway.journal import Record
from ..gateway.services import Services
from ..gateway.usage import Usage
from ..gateway.vitals import own_vitals
from ..placement.view import Flight
from ..rollout.state import State
from ..rollout.store import RolloutStore, Witness
from .link import Link, Message, News

GATHER_S = 0.005  # between two messages
VITALS_S = 0.25


class _HubsStore(RolloutStore):
    """The hub makes every change, and leads in its spokes' name."""

    def __init__(self) -> None:
        super().__init__(None)
        self.witness: Witness | None = None

    async def change(self, step: Callable[[State], State], *, must_last: bool = False) -> None:
        pass

    async def witnesses(self, router_id: str, own: Witness) -> dict[str, Witness]:
        self.witness = own
        return {router_id: own}


class Spoke:
    def __init__(
        self, router_id: str, sock: socket.socket, on_orphaned: Callable[[], None], on_reload: Callable[[], None]
    ) -> None:
        self.router_id = router_id
        self.rollouts, self.pins = _HubsStore(), PinStore(None)
        self.briefed = asyncio.Event()
        self._sock = sock
        self._on_orphaned, self._on_reload = on_orphaned, on_reload
        self._records: list[tuple[Record, Usage]] = []
        self._sent: list[tuple[str, bytes]] = []
        self._changed = asyncio.Event()
        self._vitals_due_s = 0.0

    async def run(self, services: Services) -> None:
        link = await Link.over(self._sock)
        services.placer.replicas.on_change = self._changed.set
        services.journal.forward, services.share_sent = self._note_record, self._note_sent
        teller = asyncio.create_task(self._keep_telling(link, services))
        teller.add_done_callback(lambda _: link.close())
        try:
            async for message in link.messages():
                self._take(message, services)
            self._on_orphaned()
            self.briefed.set()
        finally:
            self._tell(link, services)
            teller.cancel()

    def _take(self, message: Message, services: Services) -> None:
        if message.news:
            message.news.tell(services.placer, time.monotonic())
            services.waiting.changed()
        if message.least_proof:
            services.tenants.keep_closed(message.least_proof)
        if message.reload:
            self._on_reload()
        if message.pins is not None:
            self.pins.pins = message.pins
        if message.state:
            self.rollouts.state = message.state
            self.briefed.set()

    def _note_record(self, record: Record, usage: Usage) -> None:
        self._records.append((record, usage))
        self._changed.set()

    def _note_sent(self, flight: Flight) -> None:
        chains = flight.job.chains(flight.worker.holdings.block_size)
        self._sent += [(flight.worker.id, pack_hashes(chain.hashes)) for chain in chains]

    async def _keep_telling(self, link: Link, services: Services) -> None:
        while True:
            self._changed.clear()
            self._tell(link, services)
            await asyncio.sleep(GATHER_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(VITALS_S):
                    await self._changed.wait()

    def _tell(self, link: Link, services: Services) -> None:
        now_s, placer = time.monotonic(), services.placer
        report = placer.replicas.report(now_s)
        message = Message(News([report] if report else [], placer.sessions.take_untold(), self._sent), self._records)
        if now_s >= self._vitals_due_s:
            self._vitals_due_s = now_s + VITALS_S
            message.vitals, message.witness = own_vitals(services), self.rollouts.witness
        link.send(message)
        self._records, self._sent = [], []
