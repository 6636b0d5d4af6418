"""Fleet pins: keeps each prefix pinned on as many workers as were asked for.

Every router runs this, with no leader. They agree because each prefers the workers that already hold a pin, and
then the same order of workers. On a worker the pin is a lease, so nothing is held for ever by a router that is gone.

Under isolation a pin has a copy for each tenant. Until it has a tenant, it is held without a salt, to keep its room.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from statistics import fmean
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from worker.net.redis_link import REDIS_FAULTS
from worker.protocol.errors import RequestError
from worker.protocol.pins import NamedPin, PinReport

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError, describe
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..replication.pin_store import PinStore
from ..replication.state_file import FleetPin
from ..scheduling.tenants import Caller
from .keep_warm import Warmth
from .pin_tenants import PinTenants

INTERVAL_S = 1.0
LEASE_S = 3600.0
CALL_TIMEOUT_S = 3.0
WARM_TIMEOUT_S = 600.0
MAX_PINS = 1024
_COPY = "@"
_CALL_FAULTS = (*CONTROL_FAULTS, RefusedError, msgspec.DecodeError)


class PinStatus(Struct):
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


class Copy(Struct):
    """One prefix that a pin wants held: its own, or with one tenant's salt."""

    label: str  # its name on workers
    pin: NamedPin
    expires_at: float | None


class _Listing(Struct):
    pins: list[PinReport]


class PinKeeper:
    def __init__(
        self, fleet: Fleet, control: Control, store: PinStore, tenants: PinTenants, redis_is_down: Callable[[], bool]
    ) -> None:
        self._redis_is_down = redis_is_down
        self._tenants = tenants
        self._fleet = fleet
        self._control = control
        self._store = store
        self._held: dict[str, dict[Member, PinReport]] = {}  # by label
        self._leased_copies: dict[str, list[str]] = {}  # their labels, by their pin's, as of the last survey
        self._refusals: dict[str, RequestError] = {}  # by label
        self._warmth: dict[tuple[str, Member], Warmth] = {}
        self._lock = asyncio.Lock()

    def wanted(self) -> dict[str, FleetPin]:
        pins, now = self._store.pins | self._from_file(), time.time()
        return {name: pin for name, pin in pins.items() if not pin.has_lapsed(now)}

    def prefixes(self) -> list[NamedPin]:
        """As requests would send them."""
        return [copy.pin for pin in self.wanted().values() for copy in self._copies(pin)]

    async def follow_senders(self) -> None:
        while True:
            await self._tenants.follow([each.pin for each in self.wanted().values()])
            await asyncio.sleep(INTERVAL_S)

    def _copies(self, pin: FleetPin) -> list[Copy]:
        label, tenants = _label(pin), self._tenants.of(pin.pin)
        if not tenants and not self._held_copies(pin):
            return [Copy(label, pin.pin, pin.expires_at)]
        copies = []
        for name in tenants or ():
            caller = Caller(name, may_pin=False)
            salted = replace(pin.pin, cache_salt=caller.salt(pin.pin.cache_salt))
            copies.append(Copy(f"{label}{_COPY}{caller.digest[:10]}", salted, pin.expires_at))
        return copies

    def _held_copies(self, pin: FleetPin) -> list[str]:
        """The labels of its copies that have a lease. Another router may know a sender that this one has not seen."""
        if not self._tenants.follows_senders(pin.pin):
            return []
        return [label for label in self._leased_copies.get(_label(pin), ()) if self._held.get(label)]

    def _from_file(self) -> dict[str, FleetPin]:
        """They last as long as the revision that names them, or their time limit. Two models may use one name."""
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

    def statuses(self) -> list[PinStatus]:
        return [self._status(pin) for _, pin in sorted(self.wanted().items())]

    async def add(self, wanted: NamedPin) -> PinStatus:
        """Pins first and stores second, so that a pin which no worker takes is refused and leaves no trace."""
        if len(self._store.pins) >= MAX_PINS and wanted.name not in self._store.pins:
            raise RequestError(f"a fleet has at most {MAX_PINS} pins", status=409)
        self._refuse_if_from_file(wanted.name)
        wanted.model = self._fleet.catalog().aliases.get(wanted.model or "", wanted.model)
        self._fleet.candidates(wanted.model)
        if wanted.model is None and self._fleet.catalog().choices:
            raise RequestError("this fleet serves several models, so the pin needs a `model`", param="model")
        if unknown := self._tenants.unknown(wanted):
            raise RequestError(f"no tenant with a key is named {unknown[0]!r}", param="tenants")
        pin = FleetPin(wanted, time.time() + wanted.ttl_s if wanted.ttl_s else None)
        async with self._lock:
            try:
                await self._survey()
                for copy in self._copies(pin):
                    await self._place(copy)
                    if not self._held.get(copy.label):
                        raise self._refusals[copy.label]
                await self._store.put(pin)
                await self._tenants.follow([each.pin for each in self.wanted().values()])
            finally:
                await asyncio.shield(self._unpin_unwanted())
        return self._status(pin)

    async def remove(self, name: str) -> bool:
        self._refuse_if_from_file(name)
        async with self._lock:
            await self._refresh()
            known = name in self.wanted()
            await self._survey()
            await self._store.delete(name)
            await self._unpin_unwanted()
        return known

    async def run(self) -> None:
        while True:
            async with self._lock:
                await self._refresh()
                if self._store.pins or self.wanted() or self._held:
                    await self._reconcile()
            await asyncio.sleep(INTERVAL_S)

    async def _reconcile(self) -> None:
        for pin in list(self._store.pins.values()):
            if pin.has_lapsed(time.time()):
                with contextlib.suppress(RequestError):
                    await self._store.delete(pin.pin.name)
        await self._survey()
        await self._unpin_unwanted()
        for pin in list(self.wanted().values()):
            for copy in self._copies(pin):
                if not pin.has_lapsed(time.time()):
                    await self._place(copy)

    async def _refresh(self) -> None:
        if not self._redis_is_down():
            with contextlib.suppress(*REDIS_FAULTS):  # the pins in memory hold until Redis is back
                await self._store.refresh()

    async def _survey(self) -> None:
        """Asks the workers which of this router's pins they hold. Another router's are left alone."""
        self._held = {label: {} for label in (*self._held, *map(_label, self.wanted().values()))} | self._held
        ready = self._fleet.ready()
        members = [member for member in ready if member.profile.holds_pins]
        listings = dict(zip(members, await asyncio.gather(*map(self._list, members)), strict=True))
        self._leased_copies = {}
        for label in {label for pins in listings.values() for label in pins or ()}:
            if (original := label.rpartition(_COPY)[0]) in self._held:
                self._held.setdefault(label, {})
                self._leased_copies.setdefault(original, []).append(label)
        for label, before in self._held.items():
            unasked = {m: report for m, report in before.items() if m in ready and listings.get(m) is None}
            self._held[label] = unasked | {m: pins[label] for m, pins in listings.items() if pins and label in pins}
        self._warmth = {(k, m): warmth for (k, m), warmth in self._warmth.items() if m in self._held.get(k, ())}

    async def _list(self, member: Member) -> dict[str, PinReport] | None:
        try:
            reply = await self._control.call(
                "GET", f"{member.url}/cache/pins", timeout_s=CALL_TIMEOUT_S, headers=self._control.admin_headers
            )
            return {report.name: report for report in msgspec.json.decode(reply, type=_Listing).pins}
        except _CALL_FAULTS:
            return None

    async def _place(self, pin: Copy) -> None:
        label, replicas = pin.label, pin.pin.replicas
        holders = self._held.setdefault(label, {})
        key = xxh3_64_intdigest(pin.pin.name.encode())
        able = self._fleet.ready(pin.pin.model)
        able.sort(
            key=lambda member: (not member.profile.holds_pins, not _has_lease(member, holders), member.view.rank(key))
        )
        self._refusals[label] = RequestError(
            f"{len(able)} worker(s) are ready, and {replicas} are wanted", status=503, code="no_worker"
        )
        for member in able[replicas:]:
            if _has_lease(member, holders) or (member in holders and all(m in holders for m in able[:replicas])):
                await self._unpin(label, member)
        await asyncio.gather(*(self._pin(pin, member) for member in able[:replicas] if self._is_due(pin, member)))
        for member in able[replicas:]:
            if self._is_due(pin, member) if member in holders else len(holders) < replicas:
                await self._pin(pin, member)

    def _is_due(self, pin: Copy, member: Member) -> bool:
        """Whether a worker lacks the pin, or its lease is half over while the pin itself goes on."""
        report = self._held[pin.label].get(member)
        if report is None:
            return True
        if warmth := self._warmth.get((pin.label, member)):
            return warmth.is_due()
        lease_left_s = report.expires_in_s or 0.0
        return lease_left_s < LEASE_S / 2 and (not pin.expires_at or pin.expires_at - time.time() > lease_left_s + 5)

    async def _pin(self, pin: Copy, member: Member) -> None:
        label = pin.label
        ttl_s = max(0.001, min(LEASE_S, pin.expires_at - time.time())) if pin.expires_at else LEASE_S
        body = replace(pin.pin, name=label, ttl_s=ttl_s, tenants=None)
        url = f"{member.url}/cache/pins"
        try:
            if not member.profile.holds_pins:
                warmth = self._warmth[label, member] = self._warmth.get((label, member)) or Warmth(pin.pin, member)
                self._held[label][member] = await warmth.warm(self._control, WARM_TIMEOUT_S)
                return
            reply = await self._control.call(
                "POST", url, timeout_s=WARM_TIMEOUT_S, body=body, headers=self._control.admin_headers
            )
            self._held[label][member] = msgspec.json.decode(reply, type=PinReport)
        except _CALL_FAULTS as error:
            if self._warmth.pop((label, member), None):
                self._held[label].pop(member, None)
            status = error.status if isinstance(error, RefusedError) and error.status in (400, 409) else 502
            code = "pin_budget_exceeded" if status == 409 else None
            self._refusals[label] = RequestError(f"{member.view.id}: {describe(error)}", status=status, code=code)

    async def _unpin_unwanted(self) -> None:
        """A copy for a tenant that no router sees any more is left to its lease."""
        pins = self.wanted().values()
        kept = {copy.label for pin in pins for copy in self._copies(pin)}
        kept.update(*map(self._held_copies, pins))
        for label in self._held.keys() - kept:
            await asyncio.gather(*(self._unpin(label, member) for member in list(self._held[label])))
            if not self._held[label]:
                del self._held[label]
                self._refusals.pop(label, None)

    async def _unpin(self, label: str, member: Member) -> None:
        url = f"{member.url}/cache/pins/{quote(label, safe='')}"
        with contextlib.suppress(*_CALL_FAULTS):
            if not self._warmth.pop((label, member), None):
                await self._control.call("DELETE", url, timeout_s=CALL_TIMEOUT_S, headers=self._control.admin_headers)
            del self._held[label][member]

    def _status(self, pin: FleetPin) -> PinStatus:
        """Of the copy that the fewest workers hold."""
        labels = [copy.label for copy in self._copies(pin)] or self._held_copies(pin)
        ready = {label: self._ready_holders(label) for label in labels}
        label = min(labels, key=lambda each: len(ready[each]))
        holders = ready[label]
        refusal = self._refusals.get(label) if len(holders) < pin.pin.replicas else None
        problem = refusal.message if refusal else None
        if unknown := self._tenants.unknown(pin.pin):
            problem = f"no tenant with a key is named {unknown[0]!r}"
        warmths = [warmth for member in holders if (warmth := self._warmth.get((label, member)))]
        residencies = [warmth.residency for warmth in warmths if warmth.residency is not None]
        return PinStatus(
            name=pin.pin.name,
            model=pin.pin.model,
            replicas=pin.pin.replicas,
            actual=len(holders),
            workers=sorted(member.view.id for member in holders),
            tokens=max((report.tokens for report in holders.values()), default=None),
            expires_in_s=round(max(0.0, pin.expires_at - time.time()), 1) if pin.expires_at else None,
            problem=problem,
            best_effort=bool(warmths),
            residency=round(fmean(residencies), 3) if residencies else None,
            tenants=self._tenants.of(pin.pin),
        )

    def _ready_holders(self, label: str) -> dict[Member, PinReport]:
        return {member: report for member, report in self._held.get(label, {}).items() if member.state == "ready"}


def _label(pin: FleetPin) -> str:
    """The pin's name on workers. It covers the content, so a changed pin is held beside the old until it is whole."""
    content = msgspec.json.encode([pin.pin.name, pin.pin.prefix_body(), pin.expires_at, *(pin.pin.tenants or ())])
    return f"fleet:{pin.pin.name[:96]}:{xxh3_64_hexdigest(content)[:12]}"


def _has_lease(member: Member, holders: dict[Member, PinReport]) -> bool:
    """Other routers can see a lease, so they all prefer its holder. Who is kept warm, each knows only of itself."""
    return member in holders and member.profile.holds_pins
