"""Puts each copy of a pin on as many workers as it asks for, and takes it off the others.

Every router does this, with no leader. They agree because each prefers the workers that already have a lease on the
copy, and then the same order of workers, by rendezvous hashing.
"""

import asyncio
import contextlib
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from worker.protocol.errors import RequestError

from ..fleet.control import Control, RefusedError, describe
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..scheduling.replicas import Replicas
from .keep_warm import KeptWarm
from .leased_pins import LeasedPins
from .pin_copies import PinCopy, parent_label
from .pin_holder import PIN_FAULTS, PinHolder
from .prefiller import Prefiller


class PinPlacement:
    """Which workers hold which copies. It touches only the labels that it has been given, never another router's.

    Its caller runs one `survey` or `keep_only` at a time. Any number of calls to `place` may overlap those.
    """

    def __init__(self, fleet: Fleet, control: Control, prefiller: Prefiller, replicas: Replicas) -> None:
        self.labels: set[str] = set()  # those that this router wants, or has yet to unpin
        self.refusals: dict[str, RequestError] = {}  # by label: why it would be on too few workers
        self._fleet = fleet
        self._control = control
        self._prefiller = prefiller
        self._replicas = replicas
        self._holders: dict[Member, PinHolder] = {}
        self._unsure: set[str] = set()  # labels whose placing was cut short since the last survey
        self._leased_copies: dict[str, set[str]] = {}  # the labels of tenants' copies, by their pin's label

    def holders_of(self, label: str) -> dict[Member, PinHolder]:
        return {member: holder for member, holder in self._holders.items() if label in holder.held}

    def leased_copies(self, pin_label: str) -> list[str]:
        """The labels of a pin's copies for tenants that had a lease at the last survey, whichever router made it."""
        return [label for label in sorted(self._leased_copies.get(pin_label, ())) if self.holders_of(label)]

    async def survey(self, pin_labels: Iterable[str]) -> None:
        """Asks the ready workers what they hold, and forgets the others."""
        self.labels.update(pin_labels)
        self._unsure.clear()
        self._holders = {member: self._holder(member) for member in self._fleet.ready()}
        await asyncio.gather(*(holder.refresh() for holder in self._holders.values()))
        leased = {label for holder in self._holders.values() if not holder.best_effort for label in holder.held}
        self._leased_copies = {}
        for label in leased:
            if parent_label(label) in self.labels:
                self.labels.add(label)
                self._leased_copies.setdefault(parent_label(label), set()).add(label)

    async def place(self, copy: PinCopy, at_once: bool = False) -> RequestError:
        """Pins or renews the copy on the preferred workers. Others stand in for those that refuse it.

        Returns why it is on too few workers, if it is. `at_once` is for a pin that no other router knows yet.
        """
        try:
            return await self._place(copy, at_once)
        except asyncio.CancelledError:
            self._unsure.add(copy.label)  # a worker may have pinned it just before
            raise

    async def _place(self, copy: PinCopy, at_once: bool) -> RequestError:
        label = copy.label
        replicas = copy.pin.replicas
        self.labels.add(label)
        ranked = self._by_preference(copy)
        holders = {member: self._holders[member] for member in ranked}  # a survey may drop some meanwhile
        preferred = ranked[:replicas]
        spare = ranked[replicas:]
        for member in spare:
            holder = holders[member]
            if label not in holder.held:
                continue
            # A spare lease is one too many, since leases rank first. A spare that is kept warm may be standing in.
            if not holder.best_effort or all(label in holders[each].held for each in preferred):
                await self._unpin(holder, label)
        due = [member for member in preferred if holders[member].is_due(copy)]
        refusals = list(await asyncio.gather(*(_pin(member, holders[member], copy, at_once) for member in due)))
        holding = set(self.holders_of(label))
        for member in spare:
            holder = holders[member]
            is_needed = holder.is_due(copy) if member in holding else len(holding) < replicas
            if is_needed:
                refusals.append(await _pin(member, holder, copy, at_once))
                holding = set(self.holders_of(label))
        problem = f"{len(ranked)} worker(s) are ready, and {replicas} are wanted"
        refusal = next(filter(None, reversed(refusals)), None) or RequestError(problem, status=503, code="no_worker")
        self.refusals[label] = refusal
        return refusal

    async def keep_only(self, labels: set[str]) -> None:
        """Unpins this router's other labels. One that a worker fails to unpin is tried again at the next call."""
        for label in self.labels - labels:
            await asyncio.gather(*(self._unpin(holder, label) for holder in self.holders_of(label).values()))
            if not self.holders_of(label) and label not in self._unsure:
                self.labels.discard(label)
                self.refusals.pop(label, None)

    def _holder(self, member: Member) -> PinHolder:
        """The same one until the worker's engine changes."""
        can_pin = member.profile.holds_pins
        holder = self._holders.get(member)
        if holder is None or holder.best_effort == can_pin:
            holder = LeasedPins(member, self._control) if can_pin else KeptWarm(member, self._prefiller, self._replicas)
            self._holders[member] = holder
        return holder

    def _by_preference(self, copy: PinCopy) -> list[Member]:
        key = xxh3_64_intdigest(copy.pin.name.encode())

        def preference(member: Member) -> tuple[bool, bool, bool, int]:
            holder = self._holder(member)
            # All routers see a lease. Each knows only which workers it keeps warm itself, so that must not count.
            has_lease = not holder.best_effort and copy.label in holder.held
            return member.pool.spec.role != "prefill", holder.best_effort, not has_lease, member.view.rank(key)

        return sorted(self._fleet.ready(copy.pin.model), key=preference)

    async def _unpin(self, holder: PinHolder, label: str) -> None:
        with contextlib.suppress(*PIN_FAULTS):
            await holder.unpin(label)


async def _pin(member: Member, holder: PinHolder, copy: PinCopy, at_once: bool) -> RequestError | None:
    """Returns the worker's refusal, if it refuses."""
    try:
        await holder.pin(copy, at_once)
    except PIN_FAULTS as error:
        status = error.status if isinstance(error, RefusedError) and error.status in (400, 409) else 502
        code = "pin_budget_exceeded" if status == 409 else None
        return RequestError(f"{member.view.id}: {describe(error)}", status=status, code=code)
    return None
