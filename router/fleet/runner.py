"""Keeps the fleet current: it runs the pools that find workers, and a health check and a feed for each worker."""

import asyncio
import bisect
import logging
import time
import weakref
from collections.abc import Awaitable, Callable
from functools import partial

from worker.protocol.feed import MAX_RANKS

from ..scheduling.placer import Placer
from ..scheduling.shortlist import SMALL_FLEET
from .control import Control
from .discovery.endpoints import LIVELIEST_FIRST, Presence
from .feeds.follower import Follower, feed_sources
from .feeds.leases import Leases
from .fleet import REGROUP_S, Fleet
from .health import HealthCheck
from .lifecycle import Event
from .member import Member
from .pool import Pool
from .pools import Pools
from .route import ModelPlan, Route

log = logging.getLogger("warmroute.fleet")

SETTLE_S = 3.0
TICK_S = 1.0
PAUSE_GRACE_S = 3.0


class FleetRunner:
    """Adds and removes members as the pools find them, and runs their tasks. It implements `HealthListener`.

    All its tasks run in `tasks`, so a bug in any of them ends the router and does not leave it blind.
    `warm` is awaited before a worker gets clients' requests. `abandon` gives up on the requests in flight to a URL,
    and is told whether that is because the worker is paused.
    """

    def __init__(
        self,
        fleet: Fleet,
        placer: Placer,
        control: Control,
        leases: Leases | None,
        pools: Pools,
        tasks: asyncio.TaskGroup,
        warm: Callable[[Member], Awaitable[None]],
        abandon: Callable[[str, bool], None],
    ) -> None:
        self.fleet = fleet
        self.pools = pools
        self._placer = placer
        self._control = control
        self._leases = leases
        self._group = tasks
        self._warm = warm
        self._abandon = abandon
        self._tasks: dict[Member, list[asyncio.Task[None]]] = {}
        self._checks: dict[Member, HealthCheck] = {}
        self._departed: set[asyncio.Task[None]] = set()  # each watches a worker that has left with requests running
        self._stuck_since_s: weakref.WeakKeyDictionary[Member, float] = weakref.WeakKeyDictionary()
        self._reconciling: asyncio.TimerHandle | None = None
        self._ticker = tasks.create_task(self._tick())

    async def configure(self, plans: list[ModelPlan], drained: set[str]) -> None:
        errors = await self.pools.fatal_errors(each.pool for plan in plans for each in plan.transitions)
        routes: dict[str, Route] = {}
        taken: list[Pool] = []
        for plan in plans:
            route = self.fleet.routes.get(plan.spec.name) or Route(plan)
            routes[plan.spec.name] = route
            for transition in plan.transitions:
                pool = self.pools.take(plan.spec, transition.pool, taken, self._reconcile_soon)
                failed_to_start = pool.fatal_error if transition.pool.local else None
                pool.fatal_error = errors.get(transition.pool) or failed_to_start
                taken.append(pool)
            route.configure(plan, taken[-len(plan.transitions) :])
        self.fleet.set_routes(routes, drained)
        self.pools.keep(taken, self._group)
        self.follow_leases()
        self._reconcile()

    def close(self) -> None:
        self._ticker.cancel()
        if self._reconciling:
            self._reconciling.cancel()
        self.pools.close(self._group)
        for tasks in (*self._tasks.values(), self._departed):
            for task in tasks:
                task.cancel()

    @property
    def has_settled(self) -> bool:
        """Whether Redis, each way of finding workers and each worker has answered or failed once."""
        if self._leases and not self._leases.polled.is_set():
            return False
        searched = all(pool.searched for pool in self.pools.running)
        return searched and all(member.probed for member in self.fleet.members.values())

    async def settle(self, sessions_read: asyncio.Event | None) -> None:
        """Waits up to `SETTLE_S` for `has_settled`, so that the first requests find workers."""
        until_s = time.monotonic() + SETTLE_S
        while time.monotonic() < until_s:
            await asyncio.sleep(0.02)
            if self.has_settled and (sessions_read is None or sessions_read.is_set()):
                return

    def follow_leases(self) -> None:
        """A lease admits a worker. It leaves when its lease and its health are both gone, or its id no longer fits."""
        if not self._leases:
            return
        leases = sorted((lease.worker.id, lease.worker.url) for lease in self._leases.by_name.values())
        for pool in list(self.pools.running):
            if pool.spec.leases is not None:
                leased = _urls_with_prefix(leases, pool.spec.leases.id_prefix)
                alive = [member.address for member in pool.members if member.state != "down"]
                pool.report(dict.fromkeys(sorted(leased + alive), Presence.READY), None)

    def _reconcile_soon(self) -> None:
        """Many pools may report at once, and each reconciling visits them all."""
        if len(self.pools.running) <= SMALL_FLEET:
            self._reconcile()
        elif self._reconciling is None:
            self._reconciling = asyncio.get_running_loop().call_later(REGROUP_S, self._reconcile)

    def _owners(self) -> dict[str, Pool]:
        """The pool of each address. Of several, the first in which its worker fits and is liveliest."""
        sightings: dict[str, list[Pool]] = {}
        for pool in self.pools.running:
            for address in pool.endpoints:
                sightings.setdefault(address, []).append(pool)
        return {address: min(pools, key=partial(self._rank, address)) for address, pools in sightings.items()}

    def _rank(self, address: str, pool: Pool) -> tuple[bool, int]:
        member = self.fleet.members.get(address)
        is_stranger = member is not None and not member.fits(pool)
        return is_stranger, LIVELIEST_FIRST.index(pool.endpoints[address])

    def _reconcile(self) -> None:
        """Makes the members those that the pools have found."""
        if self._reconciling:
            self._reconciling.cancel()
        self._reconciling = None
        wanted = self._owners()
        for member in list(self.fleet.members.values()):
            if member.address in wanted:
                member.move_to(wanted[member.address])
            else:
                self._remove(member)
        for address, pool in wanted.items():
            if address not in self.fleet.members:
                self._add(Member(address, pool))
        self.fleet.regroup()

    def _add(self, member: Member) -> None:
        self.fleet.members[_key(member.address, member.rank)] = member
        health = HealthCheck(member, self._control, self)
        self._checks[member] = health
        sources = feed_sources(member, self._control, self._leases)
        follower = Follower(member, self._placer, sources, partial(self.member_changed, member))
        self._tasks[member] = [self._group.create_task(health.run()), self._group.create_task(follower.run())]

    def _remove(self, member: Member) -> None:
        """The requests in flight to it go on, and it is watched until they end."""
        log.info("worker %s has left", member.view.id)
        del self.fleet.members[_key(member.address, member.rank)]
        for task in self._tasks.pop(member):
            task.cancel()
        health = self._checks.pop(member)
        if member.view.in_flight:
            watch = self._group.create_task(health.watch_departed())
            self._departed.add(watch)
            watch.add_done_callback(self._departed.discard)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            now_s = time.monotonic()
            for member in self.fleet.members.values():
                member.tick(now_s)

    def check_failed(self, member: Member, event: Event, problem: str) -> None:
        self.fleet.report_failure(member, event, problem)

    def member_frozen(self, member: Member) -> None:
        """Abandons its requests if it has left, or another worker could take them. Otherwise it may yet finish."""
        if member not in self._checks or self.fleet.has_substitute(member):
            self._abandon(member.url, False)

    def member_paused(self, member: Member) -> None:
        """Its waiting requests go elsewhere, once another worker has been there for a while to take them.

        So a fleet that is paused and resumed as a whole, as for new weights, keeps every request where it is.
        """
        if not self.fleet.has_substitute(member):
            self._stuck_since_s.pop(member, None)
            return
        now_s = time.monotonic()
        since_s = self._stuck_since_s.setdefault(member, now_s)
        if member.view.in_flight and now_s - since_s >= PAUSE_GRACE_S:
            self._abandon(member.url, True)

    def has_worker_at(self, url: str) -> bool:
        return url in self.fleet.members

    async def warm_up(self, member: Member) -> None:
        self._stuck_since_s.pop(member, None)
        self.fleet.regroup_soon()
        await self._warm(member)

    def member_changed(self, member: Member) -> None:
        if member.rank == 0:
            self._match_ranks(member)
        member.refresh_view()
        if not member.fits(member.pool):
            self._reconcile_soon()
        self.fleet.regroup_soon()

    def _match_ranks(self, first: Member) -> None:
        """Gives a worker as many members as its rank 0 announces data-parallel ranks."""
        members = self.fleet.members
        ranks = min(first.ranks, MAX_RANKS)
        for rank in range(1, ranks):
            if _key(first.address, rank) not in members:
                self._add(Member(first.address, first.pool, rank))
        surplus_rank = ranks
        while _key(first.address, surplus_rank) in members:
            self._remove(members[_key(first.address, surplus_rank)])
            surplus_rank += 1


def _urls_with_prefix(leases: list[tuple[str, str]], id_prefix: str) -> list[str]:
    """`leases` has ids and URLs, sorted."""
    urls = []
    for position in range(bisect.bisect_left(leases, (id_prefix, "")), len(leases)):
        worker_id, url = leases[position]
        if not worker_id.startswith(id_prefix):
            break
        urls.append(url)
    return urls


def _key(address: str, rank: int) -> str:
    return f"{address}#{rank}" if rank else address
