"""Fleet pins: which prefixes are wanted, from the admin port and the fleet file, and how each is doing.

Under isolation a pin has a copy for each tenant. Until it has a tenant, it is held without a salt, to keep its room.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from worker.net.redis_link import REDIS_FAULTS
from worker.protocol.errors import RequestError
from worker.protocol.pins import NamedPin

from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..replication.pin_store import PinStore
from ..replication.state_file import FleetPin
from .pin_copies import PinCopy, pin_label, plain_copy, tenant_copies
from .pin_holder import PinHolder
from .pin_placement import PinPlacement
from .pin_tenants import PinTenants

INTERVAL_S = 1.0
MAX_PINS = 1024


class PinStatus(Struct):
    """One pin, as `GET /pins` shows it."""

    name: str
    model: str | None
    replicas: int  # wanted
    actual: int
    workers: list[str]
    tokens: int | None
    expires_in_s: float | None
    problem: str | None
    best_effort: bool  # on some worker it is only kept warm
    residency: float | None  # the mean share of it that those workers were seen to hold
    tenants: list[str] | None  # those that it is kept for, under isolation


class PinKeeper:
    """Adds, removes and lists the fleet's pins. Once a second, it has `placement` bring the workers into line.

    Each copy is placed in a task of its own, and outside the lock, since its prefill may take minutes.
    """

    def __init__(
        self,
        fleet: Fleet,
        placement: PinPlacement,
        store: PinStore,
        tenants: PinTenants,
        redis_is_down: Callable[[], bool],
    ) -> None:
        self._fleet = fleet
        self._placement = placement
        self._store = store
        self._tenants = tenants
        self._redis_is_down = redis_is_down
        self._lock = asyncio.Lock()
        self._adding: list[FleetPin] = []  # being placed, and not stored yet
        self._placing: dict[str, asyncio.Task[RequestError]] = {}  # by label

    def wanted(self) -> dict[str, FleetPin]:
        pins = self._store.pins | self._from_file()
        now = time.time()
        return {name: pin for name, pin in pins.items() if not pin.has_lapsed(now)}

    def prefixes(self) -> list[NamedPin]:
        """Every copy of every pin, with the salt that requests for it would have."""
        return [copy.pin for pin in self.wanted().values() for copy in self._copies(pin)]

    def statuses(self) -> list[PinStatus]:
        return [self._status(pin) for _, pin in sorted(self.wanted().items())]

    async def add(self, named: NamedPin) -> PinStatus:
        """Pins first and stores second, so that a pin which no worker takes is refused and leaves no trace."""
        named.model = self._fleet.catalog().aliases.get(named.model or "", named.model)
        self._check(named)
        pin = FleetPin(named, time.time() + named.ttl_s if named.ttl_s else None, id=secrets.token_hex(8))
        self._adding.append(pin)
        try:
            async with self._lock:
                await self._survey()
            for copy in self._copies(pin):
                refusal = await self._placement.place(copy, at_once=True)
                if not self._placement.holders_of(copy.label):
                    raise refusal
            await self._store.put(pin)
            await self._watch_for_senders()
        finally:
            self._adding.remove(pin)
            await asyncio.shield(self._tidy_up())
        return self._status(pin)

    async def remove(self, name: str) -> bool:
        """False if there was no such pin."""
        self._refuse_if_from_file(name)
        async with self._lock:
            await self._refresh_store()
            existed = name in self.wanted()
            await self._survey()
            await self._store.delete(name)
            await self._unpin_unwanted()
        return existed

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                async with self._lock:
                    await self._refresh_store()
                    if self._store.pins or self.wanted() or self._placement.labels:
                        await self._reconcile(tasks)
                await asyncio.sleep(INTERVAL_S)

    async def follow_senders(self) -> None:
        """Runs apart from `run`, which may wait seconds for a worker or for Redis."""
        while True:
            await self._watch_for_senders()
            await asyncio.sleep(INTERVAL_S)

    def _check(self, named: NamedPin) -> None:
        names = {*self._store.pins, *(each.pin.name for each in self._adding)}
        if len(names) >= MAX_PINS and named.name not in names:
            raise RequestError(f"a fleet has at most {MAX_PINS} pins", status=409)
        self._refuse_if_from_file(named.name)
        self._fleet.candidates(named.model)  # raises if the model is unknown, or has no ready worker
        if named.model is None and self._fleet.catalog().choices:
            raise RequestError("this fleet serves several models, so the pin needs a `model`", param="model")
        if unknown := self._tenants.unknown(named):
            raise RequestError(f"no tenant with a key is named {unknown[0]!r}", param="tenants")

    def _from_file(self) -> dict[str, FleetPin]:
        """The fleet file's pins. Each lasts as long as its revision or its time limit. Two models may use one name."""
        pins: dict[str, FleetPin] = {}
        for route in self._fleet.routes.values():
            for pin in route.plan.spec.pins:
                name = f"{route.name}/{pin.name}" if pin.name in pins else pin.name
                model = self._fleet.catalog().aliases.get(pin.model or "", route.name)
                pins[name] = FleetPin(replace(pin, name=name, model=model), route.plan.pin_ends.get(pin.name))
        return pins

    def _refuse_if_from_file(self, name: str) -> None:
        if name in self._from_file():
            raise RequestError(f"the pin {name!r} comes from the fleet file: change it there", status=409)

    def _copies(self, pin: FleetPin) -> list[PinCopy]:
        """The copies that this router keeps. There is none if only other routers have seen the pin's senders."""
        tenants = self._tenants.of(pin.pin)
        if tenants:
            return tenant_copies(pin, tenants)
        return [] if self._leased_copies(pin) else [plain_copy(pin)]

    def _leased_copies(self, pin: FleetPin) -> list[str]:
        """The labels of its copies that have a lease. Another router may know a sender that this one has not seen."""
        if not self._tenants.follows_senders(pin.pin):
            return []
        return self._placement.leased_copies(pin_label(pin))

    async def _watch_for_senders(self) -> None:
        await self._tenants.follow([each.pin for each in self.wanted().values()])

    async def _refresh_store(self) -> None:
        if not self._redis_is_down():
            with contextlib.suppress(*REDIS_FAULTS):  # the pins in memory hold until Redis is back
                await self._store.refresh()

    async def _reconcile(self, tasks: asyncio.TaskGroup) -> None:
        for pin in list(self._store.pins.values()):
            if pin.has_lapsed(time.time()):
                with contextlib.suppress(RequestError):
                    await self._store.delete(pin.pin.name)
        await self._survey()
        await self._unpin_unwanted()
        for pin in self.wanted().values():
            for copy in self._copies(pin):
                if copy.label not in self._placing or self._placing[copy.label].done():
                    self._placing[copy.label] = tasks.create_task(self._placement.place(copy))

    async def _survey(self) -> None:
        await self._placement.survey(pin_label(pin) for pin in self._kept())

    def _kept(self) -> list[FleetPin]:
        return [*self.wanted().values(), *self._adding]

    async def _tidy_up(self) -> None:
        async with self._lock:
            await self._unpin_unwanted()

    async def _unpin_unwanted(self) -> None:
        """A copy for a tenant that no router sees any more stays until its lease expires."""
        labels: set[str] = set()
        for pin in self._kept():
            labels.update(copy.label for copy in self._copies(pin))
            labels.update(self._leased_copies(pin))
        abandoned = [self._placing.pop(label) for label in self._placing.keys() - labels]
        for task in abandoned:
            task.cancel()
        if abandoned:
            await asyncio.wait(abandoned)
        await self._placement.keep_only(labels)

    def _status(self, pin: FleetPin) -> PinStatus:
        """Describes the copy that the fewest workers hold."""
        labels = [copy.label for copy in self._copies(pin)] or self._leased_copies(pin)
        label = min(labels, key=lambda each: len(self._ready_holders(each)))
        holders = self._ready_holders(label)
        held = [holder.held[label] for holder in holders.values()]
        residencies = [each.residency for each in held if each.residency is not None]
        return PinStatus(
            name=pin.pin.name,
            model=pin.pin.model,
            replicas=pin.pin.replicas,
            actual=len(holders),
            workers=sorted(member.view.id for member in holders),
            tokens=max((each.tokens for each in held), default=None),
            expires_in_s=round(max(0.0, pin.expires_at - time.time()), 1) if pin.expires_at else None,
            problem=self._problem(pin.pin, label, len(holders)),
            best_effort=any(holder.best_effort for holder in holders.values()),
            residency=round(fmean(residencies), 3) if residencies else None,
            tenants=self._tenants.of(pin.pin),
        )

    def _problem(self, named: NamedPin, label: str, actual: int) -> str | None:
        if unknown := self._tenants.unknown(named):
            return f"no tenant with a key is named {unknown[0]!r}"
        refusal = self._placement.refusals.get(label)
        return refusal.message if refusal and actual < named.replicas else None

    def _ready_holders(self, label: str) -> dict[Member, PinHolder]:
        holders = self._placement.holders_of(label)
        return {member: holder for member, holder in holders.items() if member.state == "ready"}
