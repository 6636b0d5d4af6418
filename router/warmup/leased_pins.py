"""Pins on an engine that has them. Each is a one-hour lease, so a router that is gone holds nothing for ever."""

import time
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from worker.protocol.pins import PinReport

from ..fleet.control import Control
from ..fleet.member import Member
from .pin_copies import PinCopy
from .pin_holder import PIN_FAULTS, PIN_TIMEOUT_S, Turns

LEASE_S = 3600.0
LEAST_EXTENSION_S = 5.0  # a lease that ends this close to its pin's own end is not renewed
CALL_TIMEOUT_S = 3.0


class _Listing(Struct):
    pins: list[PinReport]


class _Lease(Struct):
    """Implements `HeldPin`."""

    tokens: int
    left_s: float  # when the worker last reported it
    residency: float | None = None

    @classmethod
    def of(cls, report: PinReport) -> "_Lease":
        return cls(report.tokens, report.expires_in_s or 0.0)


class LeasedPins:
    """Implements `PinHolder` with a worker's `/cache/pins`. `held` has all its pins, whoever made them."""

    best_effort = False

    def __init__(self, member: Member, control: Control) -> None:
        self.held: dict[str, _Lease] = {}
        self._member = member
        self._control = control
        self._turns = Turns()
        self._just_pinned: dict[str, _Lease] = {}  # since the last listing was asked for, which may lack them

    async def refresh(self) -> None:
        self._just_pinned = {}
        try:
            listing = msgspec.json.decode(await self._call("GET", "", CALL_TIMEOUT_S), type=_Listing)
        except PIN_FAULTS:
            return
        self.held = {report.name: _Lease.of(report) for report in listing.pins} | self._just_pinned

    def is_due(self, copy: PinCopy) -> bool:
        """A lease is renewed once it is half over."""
        lease = self.held.get(copy.label)
        if lease is None:
            return True
        if lease.left_s >= LEASE_S / 2:
            return False
        return not copy.expires_at or copy.expires_at - time.time() > lease.left_s + LEAST_EXTENSION_S

    async def pin(self, copy: PinCopy, at_once: bool) -> None:
        async with self._turns.take(), self._member.weights.computing():
            ttl_s = LEASE_S
            if copy.expires_at:
                ttl_s = max(0.001, min(LEASE_S, copy.expires_at - time.time()))  # 0 would mean for ever
            body = replace(copy.pin, name=copy.label, ttl_s=ttl_s, tenants=None)
            reply = await self._call("POST", "", PIN_TIMEOUT_S, body)
        lease = _Lease.of(msgspec.json.decode(reply, type=PinReport))
        self.held[copy.label] = lease
        self._just_pinned[copy.label] = lease

    async def unpin(self, label: str) -> None:
        await self._call("DELETE", f"/{quote(label, safe='')}", CALL_TIMEOUT_S)
        self.held.pop(label, None)
        self._just_pinned.pop(label, None)

    async def _call(self, method: str, subpath: str, timeout_s: float, body: object = None) -> bytes:
        url = f"{self._member.url}/cache/pins{subpath}"
        headers = self._control.admin_headers
        return await self._control.call(method, url, timeout_s=timeout_s, body=body, headers=headers)
