"""The fleet's membership: which workers exist, and which of them may take a request."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from worker.protocol.errors import RequestError
from worker.protocol.feed import MAX_RANKS

from ..placement.placer import Placer
from ..placement.shortlist import SMALL_FLEET
from ..placement.view import WorkerView
from .catalog import Catalog
from .control import Control
from .endpoints import Presence
from .follower import Follower
from .health import HealthCheck
from .leases import Leases
from .member import Member
from .pool import Pool
from .pools import Pools
from .route import ANY_MODEL, Route, Stage
from .token_source import Verdict

log = logging.getLogger("warmroute.fleet")

SETTLE_S = 3.0
REGROUP_S = 0.1


class Fleet:
    """Its tasks run in `tasks`: a bug in any of them ends the router, rather than leaving it blind."""

    def __init__(
        self, placer: Placer, control: Control, leases: Leases | None, pools: Pools, tasks: asyncio.TaskGroup
    ) -> None:
        self.members: dict[str, Member] = {}
        self.routes: dict[str, Route] = {}
        self.leases = leases
        self.pools = pools
        self.warm: Callable[[Member], Awaitable[None]] | None = None
        self.abandon: Callable[[str], None] | None = None  # gives up on the requests to a URL
        self._placer = placer
        self._control = control
        self._group = tasks
        self._tasks: dict[Member, list[asyncio.Task[None]]] = {}
        self._drained: set[str] = set()
        self._catalog: Catalog | None = None
        self._regrouping: asyncio.TimerHandle | None = None

    async def configure(self, stages: list[Stage], drained: set[str]) -> None:
        flaws = await self.pools.flaws(leg.pool for stage in stages for leg in stage.legs)
        routes: dict[str, Route] = {}
        taken: list[Pool] = []
        for stage in stages:
            route = routes[stage.spec.name] = self.routes.get(stage.spec.name) or Route(stage)
            for leg in stage.legs:
                taken.append(self.pools.take(stage.spec, leg.pool, taken, self._reconcile))
                taken[-1].flaw = flaws.get(leg.pool) or (taken[-1].flaw if leg.pool.local else None)
            route.configure(stage, taken[-len(stage.legs) :])
        self.routes, self._drained = routes, drained
        self.pools.keep(taken, self._group)
        self.follow_leases()
        self._reconcile()

    def close(self) -> None:
        self.pools.close(self._group)
        for tasks in self._tasks.values():
            for task in tasks:
                task.cancel()

    async def settle(self, sessions_read: asyncio.Event | None) -> None:
        """Waits briefly for the first word from Redis, from each way of finding workers, and from each worker."""
        until_s = time.monotonic() + SETTLE_S
        while time.monotonic() < until_s:
            await asyncio.sleep(0.02)
            heard = all(event.is_set() for event in (self.leases and self.leases.polled, sessions_read) if event)
            searched = all(pool.searched for pool in self.pools.running)
            if heard and searched and all(member.probed for member in self.members.values()):
                return

    def route(self, model: str | None) -> Route | None:
        """None for a name that no route has, and for no name among several routes."""
        if ANY_MODEL in self.routes or (model is None and len(self.routes) == 1):
            return next(iter(self.routes.values()))
        return self.routes.get(self.catalog().route_name(model)) if model else None

    def ready(self, model: str | None = None) -> list[Member]:
        route = self.route(model)
        members = route.members if route else () if model else self.members.values()
        return [member for member in members if member.usable and member.serves(model)]

    def candidates(self, model: str | None) -> list[WorkerView]:
        """The workers that may take a request for `model`, or the error to answer with."""
        route = self.route(model)
        if route and (workers := route.candidates(model or route.name or None)):
            return workers
        routes = () if route or model else self.routes.values()
        if workers := [worker for each in routes for worker in each.candidates(each.name or None)]:
            return list(dict.fromkeys(workers))
        known = self.catalog().names
        if model is not None and model not in known and (not route or (route.name == ANY_MODEL and self.ready())):
            message = f"the model {model[:200]!r} is not served here; this fleet serves {', '.join(sorted(known))}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        message = "no worker is ready" + (f" for the model {model[:200]!r}" if model else "")
        message += "" if self.members else ": none has been found"
        raise RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})

    def model_cards(self) -> list[dict[str, Any]]:
        cards: dict[str, dict[str, Any]] = {}
        for route in self.routes.values():
            for member in self.ready(route.name or None):
                served = member.models or {}
                cards |= {name: card for name, card in served.items() if not route.name or name in member.adapters}
                for name in (route.name, *route.stage.spec.aliases) if route.name else ():
                    cards[name] = served.get(route.name, {"object": "model"}) | {"id": name}
        return list(cards.values())

    def catalog(self) -> Catalog:
        self._catalog = self._catalog or Catalog(self.routes.values())
        return self._catalog

    def member_of(self, worker: WorkerView) -> Member | None:
        return next((member for member in self.members.values() if member.view is worker), None)

    def revise_verdict(self, member: Member, verdict: Verdict) -> None:
        """It holds for each of the pool's workers that has answered alike so far."""
        for each in [each for each in member.pool.members if each.verdict == member.verdict]:
            each.verdict = verdict
            each.describe_view()
        self._regroup_soon()

    def report_unreachable(self, worker: WorkerView, problem: str) -> None:
        for member in self.members.values():
            if member.url == worker.url:
                self._mark_down(member, problem)

    def report_set_aside(self, worker: WorkerView, problem: str) -> None:
        log.warning("worker %s is set aside: %s", worker.id, problem)
        if member := self.member_of(worker):
            self.note_fault(member, f"its breaker opened: {problem}")

    def note_fault(self, member: Member, problem: str) -> None:
        for route in self.routes.values():
            route.note_fault(member, f"worker {member.view.id}: {problem}")

    def follow_leases(self) -> None:
        """A lease admits a worker. It leaves when its lease and its health are both gone."""
        for pool in list(self.pools.running):
            if self.leases and (source := pool.spec.leases) is not None:
                workers = (lease.worker for lease in self.leases.by_name.values())
                leased = [worker.url for worker in workers if worker.id.startswith(source.id_prefix)]
                alive = [member.address for member in pool.members if member.state != "down"]
                pool.report(dict.fromkeys(sorted(leased + alive), Presence.READY), None)

    def _reconcile(self) -> None:
        """Makes the members those that the pools have found."""
        wanted: dict[str, Pool] = {}
        for pool in self.pools.running:
            wanted |= {address: pool for address in pool.endpoints if address not in wanted}
        for member in list(self.members.values()):
            if member.address in wanted:
                member.pool = wanted[member.address]
                member.describe_view()
            else:
                self._remove(member)
        for address, pool in wanted.items():
            if address not in self.members:
                self._add(Member(address, pool))
        self._regroup()

    def _add(self, member: Member) -> None:
        self.members[_key(member.address, member.rank)] = member
        on_change = partial(self._note_change, member)
        health = HealthCheck(member, self._control, on_change, self._warm, self._mark_down, self._give_up)
        follower = Follower(member, self._placer, self._control, self.leases, on_change)
        self._tasks[member] = [self._group.create_task(health.run()), self._group.create_task(follower.run())]

    def _remove(self, member: Member) -> None:
        """Its running requests go on."""
        log.info("worker %s has left", member.view.id)
        del self.members[_key(member.address, member.rank)]
        for task in self._tasks.pop(member):
            task.cancel()

    def _mark_down(self, member: Member, problem: str) -> None:
        if member.state == "ready":
            log.warning("worker %s is down: %s", member.view.id, problem)
            member.state = "down"
            if not member.draining:
                self.note_fault(member, problem)
            if not member.view.holdings.current and not member.positions:  # nothing would tell of a restart
                member.view.holdings.forget()
            for route in self.routes.values():
                route.regroup()
        member.health_problem = problem

    def _give_up(self, member: Member) -> None:
        """Only where another worker could take over: a silent one may yet finish."""
        if self.abandon and any(member in route.members and route.candidates(None) for route in self.routes.values()):
            self.abandon(member.url)

    async def _warm(self, member: Member) -> None:
        if self.warm:
            self._regroup_soon()
            await self.warm(member)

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
        member.describe_view()
        self._regroup_soon()

    def _regroup_soon(self) -> None:
        """A large fleet's members all report at once, and each regrouping visits them all."""
        if len(self.members) <= SMALL_FLEET:
            self._regroup()
        elif self._regrouping is None:
            self._regrouping = asyncio.get_running_loop().call_later(REGROUP_S, self._regroup)

    def _regroup(self) -> None:
        if self._regrouping:
            self._regrouping.cancel()
        self._catalog = self._regrouping = None
        for member in self.members.values():
            member.drained = member.view.id in self._drained
        for pool in self.pools.running:
            pool.members = [member for member in self.members.values() if member.address in pool.endpoints]
        for route in self.routes.values():
            route.regroup()
        self._placer.set_workers([each.view for each in self.members.values()])


def _key(address: str, rank: int) -> str:
    return f"{address}#{rank}" if rank else address
