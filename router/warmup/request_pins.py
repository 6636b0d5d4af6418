"""Pins that requests make with `pin_prefix`. Where the engine cannot hold one, the router keeps it warm."""

import asyncio
import contextlib
import time
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from worker.protocol.errors import RequestError
from worker.protocol.hashing import TOKEN_BYTES, format_hash, unpack_tokens
from worker.protocol.pins import REQUEST_PIN_PREFIX, NamedPin, request_pin_ttl_s

from ..fleet.control import Control, describe
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..scheduling.replicas import Replicas
from ..scheduling.request import TokenizedRequest
from ..scheduling.request_pins import RequestPin, RequestPinReport
from ..scheduling.worker_view import WorkerView
from .keep_warm import REFRESH_S, KeptWarm
from .leased_pins import LeasedPins
from .pin_copies import PinCopy
from .pin_holder import PIN_FAULTS
from .pins import PinStatus
from .prefiller import Prefiller

INTERVAL_S = 1.0


class PinWish(Struct):
    """The members of a request's body that bear on its pin."""

    pin_prefix: bool | Annotated[int, Meta(ge=0)] = False
    pin_ttl_s: Annotated[float, Meta(ge=0)] | None = None
    cache_salt: str | None = None


class RequestPins:
    def __init__(self, fleet: Fleet, control: Control, prefiller: Prefiller, replicas: Replicas) -> None:
        self._fleet = fleet
        self._control = control
        self._prefiller = prefiller
        self._replicas = replicas
        self._shared = replicas.request_pins
        self._holders: dict[WorkerView, KeptWarm] = {}
        self._sending: dict[tuple[WorkerView, str], asyncio.Task[None]] = {}

    def keeps_for(self, worker: WorkerView, request: TokenizedRequest, now_s: float) -> bool:
        """Notes a request that goes to `worker`. True if the router is to keep its pin."""
        if self._shared.own:
            self._shared.note_use(worker, request, now_s)
        member = self._fleet.member_of(worker) if request.traits.pins else None
        return member is not None and not member.profile.holds_pins and len(request.prompts) == 1

    def add(self, worker: WorkerView, request: TokenizedRequest, body: bytes, now_s: float) -> None:
        """Once the request has been served. Only tokens that the router knows to be the engine's can be sent again."""
        try:
            wish = msgspec.json.decode(body, type=PinWish)
        except ValueError:
            return
        size = worker.kv_cache.block_size
        wanted_tokens = request.true_tokens if wish.pin_prefix is True else min(wish.pin_prefix, request.true_tokens)
        if not (tokens := wanted_tokens // size * size):
            return
        last_hash = request.block_hashes(size)[tokens // size - 1]
        name = REQUEST_PIN_PREFIX + format_hash(last_hash)
        prompt = list(unpack_tokens(request.prompts[0][: tokens * TOKEN_BYTES]))
        prompt.append(prompt[-1])  # an engine computes a prompt's last token again, which would leave a block out
        prefix = NamedPin(name, prompt=prompt, cache_salt=wish.cache_salt, model=request.traits.model)
        ttl_s = request_pin_ttl_s(wish.pin_ttl_s)
        self._shared.add(RequestPin(name, worker, tokens, last_hash, ttl_s, now_s, PinCopy(name, prefix, None)))

    async def statuses(self) -> list[PinStatus]:
        """Of the whole fleet. It asks each worker that can pin."""
        kept_warm = self._shared.all_reports(time.monotonic())
        held = [report for _, reports in await self._held_by_workers() for report in reports]
        by_name: dict[str, list[RequestPinReport]] = {}
        for report in (*held, *kept_warm):
            by_name.setdefault(report.name, []).append(report)
        warm_names = {report.name for report in kept_warm}
        return [self._status(name, reports, name in warm_names) for name, reports in sorted(by_name.items())]

    async def remove(self, name: str) -> bool:
        """False if there was no such pin. Raises RequestError if a worker keeps it."""
        existed = any(report.name == name for report in self._shared.all_reports(time.monotonic()))
        self._shared.unpin(name)
        for holder, reports in await self._held_by_workers():
            if any(report.name == name for report in reports):
                existed = True
                try:
                    await holder.unpin(name)
                except PIN_FAULTS as error:
                    raise RequestError(f"{reports[0].worker_id} keeps the pin: {describe(error)}", status=502) from None
        return existed

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(INTERVAL_S)
                self._shared.expire(lambda worker: self._fleet.member_of(worker) is None, time.monotonic())
                self._forget_lapsed()
                for key, pin in self._shared.own.items():
                    member = self._fleet.member_of(pin.worker)
                    assert member is not None and isinstance(pin.prefix, PinCopy)
                    if member.usable and key not in self._sending and self._holder(member).is_due(pin.prefix):
                        self._sending[key] = tasks.create_task(self._send(self._holder(member), pin.prefix))

    def _forget_lapsed(self) -> None:
        own = self._shared.own
        for key, task in list(self._sending.items()):
            if task.done() or key not in own:
                self._sending.pop(key).cancel()
        for worker, holder in list(self._holders.items()):
            holder.held = {name: prefix for name, prefix in holder.held.items() if (worker, name) in own}
        in_use = {worker for worker, _ in own}
        self._holders = {worker: holder for worker, holder in self._holders.items() if worker in in_use}

    def _holder(self, member: Member) -> KeptWarm:
        if member.view not in self._holders:
            self._holders[member.view] = KeptWarm(member, self._prefiller, self._replicas)
        return self._holders[member.view]

    async def _send(self, holder: KeptWarm, copy: PinCopy) -> None:
        """A refusal is followed by a rest, or the prefix would be sent every second."""
        with contextlib.suppress(*PIN_FAULTS):
            await holder.pin(copy, at_once=True)
            return
        await asyncio.sleep(REFRESH_S)

    async def _held_by_workers(self) -> list[tuple[LeasedPins, list[RequestPinReport]]]:
        members = [member for member in self._fleet.members.values() if member.profile.holds_pins]
        holders = {member: LeasedPins(member, self._control) for member in members if member.state != "down"}
        await asyncio.gather(*(holder.refresh() for holder in holders.values()))
        return [(holder, _request_pins_of(member, holder)) for member, holder in holders.items()]

    def _status(self, name: str, reports: list[RequestPinReport], best_effort: bool) -> PinStatus:
        workers = sorted({report.worker_id for report in reports})
        prefixes = (holder.held[name] for holder in self._holders.values() if name in holder.held)
        return PinStatus(
            name=name,
            model=None,
            replicas=len(workers),
            actual=len(workers),
            workers=workers,
            tokens=reports[0].tokens,
            expires_in_s=max(report.expires_in_s for report in reports),
            problem=None,
            best_effort=best_effort,
            residency=next((prefix.residency for prefix in prefixes), None),
            tenants=None,
        )


def _request_pins_of(member: Member, holder: LeasedPins) -> list[RequestPinReport]:
    return [
        RequestPinReport(name, member.view.id, lease.tokens, lease.left_s)
        for name, lease in holder.held.items()
        if name.startswith(REQUEST_PIN_PREFIX)
    ]
