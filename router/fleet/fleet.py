"""The fleet's membership: which workers exist, and which of them may take a request."""

import asyncio
import logging
import time
from functools import partial
from typing import Any

from worker.protocol.errors import RequestError

from ..placement.placer import Placer
from ..placement.view import WorkerView
from .catalog import Catalog
from .control import Control
from .follower import Follower
from .health import HealthCheck, mark_down
from .leases import Leases
from .member import Member
from .pool import Pool

log = logging.getLogger("warmroute.fleet")

SETTLE_S = 3.0
MAX_RANKS = 256


class Fleet:
    def __init__(self, urls: list[str], placer: Placer, control: Control, leases: Leases | None, pool: Pool) -> None:
        self.members: dict[str, Member] = {}
        self.leases = leases
        self._urls = urls
        self._placer = placer
        self._control = control
        self._pool = pool
        self._tasks: dict[Member, list[asyncio.Task[None]]] = {}
        self._group = asyncio.TaskGroup()
        self._catalog: Catalog | None = None

    async def run(self) -> None:
        """Until cancelled. A bug in any of its tasks ends the router, rather than leaving it blind."""
        async with self._group:
            for url in dict.fromkeys(self._urls):
                self._add(Member(url, self._pool))
            await (self.leases.run(self._follow_leases) if self.leases else asyncio.Event().wait())

    async def settle(self, sessions_read: asyncio.Event | None) -> None:
        """Waits briefly for the first word from Redis and from each worker."""
        until_s = time.monotonic() + SETTLE_S
        while time.monotonic() < until_s:
            await asyncio.sleep(0.02)
            heard = all(event.is_set() for event in (self.leases and self.leases.polled, sessions_read) if event)
            if heard and all(member.probed for member in self.members.values()):
                return

    def ready(self, model: str | None = None) -> list[Member]:
        return [member for member in self.members.values() if member.state == "ready" and member.serves(model)]

    def candidates(self, model: str | None) -> list[WorkerView]:
        """The workers that may take a request for `model`, or the error to answer with."""
        if ready := self.ready(model):
            return [member.view for member in ready]
        known = {name for member in self.members.values() for name in member.models or ()}
        if model is not None and model not in known and self.ready():
            message = f"the model {model[:200]!r} is not served here; this fleet serves {', '.join(sorted(known))}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        message = "no worker is ready" + (f" for the model {model[:200]!r}" if model else "")
        raise RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})

    def model_cards(self) -> list[dict[str, Any]]:
        return list({name: card for member in self.ready() for name, card in (member.models or {}).items()}.values())

    def catalog(self) -> Catalog:
        self._catalog = self._catalog or Catalog(self.members.values())
        return self._catalog

    def report_unreachable(self, worker: WorkerView, problem: str) -> None:
        for member in self.members.values():
            if member.url == worker.url:
                mark_down(member, problem)

    def _follow_leases(self) -> None:
        """Without a list of workers, a lease admits one. It leaves when its lease and its health are both gone."""
        if self._urls or not self.leases:
            return
        leased = {url for url, _ in self.leases.by_url}
        for url in sorted(leased - self.members.keys()):
            self._add(Member(url, self._pool))
        for member in list(self.members.values()):
            if member.url not in leased and member.state == "down":
                self._remove(member)

    def _add(self, member: Member) -> None:
        self.members[_key(member.address, member.rank)] = member
        on_change = partial(self._note_change, member)
        health = HealthCheck(member, self._control, on_change)
        follower = Follower(member, self._placer, self._control, self.leases, on_change)
        self._tasks[member] = [self._group.create_task(health.run()), self._group.create_task(follower.run())]
        self._announce_workers()

    def _remove(self, member: Member) -> None:
        log.info("worker %s has left", member.view.id)
        del self.members[_key(member.address, member.rank)]
        for task in self._tasks.pop(member):
            task.cancel()
        self._announce_workers()

    def _note_change(self, member: Member) -> None:
        """Rank 0 says how many ranks there are."""
        if member.rank == 0:
            ranks = min(member.ranks, MAX_RANKS)
            for rank in range(1, ranks):
                if _key(member.address, rank) not in self.members:
                    self._add(Member(member.address, member.pool, rank))
            while surplus := self.members.get(_key(member.address, ranks)):
                self._remove(surplus)
                ranks += 1
        self._announce_workers()

    def _announce_workers(self) -> None:
        self._catalog = None
        self._placer.set_workers([each.view for each in self.members.values()])


def _key(address: str, rank: int) -> str:
    return f"{address}#{rank}" if rank else address
