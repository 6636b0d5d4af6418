"""The work on one worker: this router's own requests, its peers', and what the worker reports beyond those."""

import math

from msgspec import Struct

from worker.protocol.feed import Count, Seconds
from worker.protocol.hashing import unpack_hashes

from .kv_use import KvInUse, KvReservation

OVERDUE_SHARE = 0.25  # of queued prefill, still counted when it should have ended by now


class Share(Struct, array_like=True):
    """One sender's part of a worker's load."""

    in_flight: Count = 0
    context_tokens: Count = 0
    queued_s: Seconds = 0.0
    private_tokens: Count = 0
    sampled_hashes: bytes = b""  # packed: see kv_use.py
    overdue_s: Seconds = 0.0  # of the held request that has reserved the worker, if one has

    def reservation(self) -> KvReservation:
        return KvReservation(
            unpack_hashes(self.sampled_hashes[: len(self.sampled_hashes) // 8 * 8]), self.private_tokens
        )


def remaining_s(queued_s: float, elapsed_s: float) -> float:
    return max(queued_s - elapsed_s, OVERDUE_SHARE * queued_s)


class OtherSenders:
    """The sum of the shares that others have reported. Their KV is entered into `kv`."""

    def __init__(self, kv: KvInUse) -> None:
        self._kv = kv
        self.total = Share()
        self.at_s = 0.0
        self.reserved_s = math.inf  # the due time of the request that has reserved the worker
        self._shares: dict[str, tuple[Share, float]] = {}

    def in_flight_of(self, sender: str) -> int:
        return self._shares[sender][0].in_flight if sender in self._shares else 0

    def note(self, sender: str, share: Share | None, now_s: float) -> None:
        if before := self._shares.pop(sender, None):
            self._kv.remove(before[0].reservation())
        if share and (share.in_flight or share.overdue_s):
            self._shares[sender] = share, now_s
            self._kv.add(share.reservation())
        elif not before:
            return
        total = self.total = Share()
        self.at_s = now_s
        self.reserved_s = math.inf
        for each, reported_s in self._shares.values():
            total.in_flight += each.in_flight
            total.context_tokens += each.context_tokens
            total.queued_s += remaining_s(each.queued_s, now_s - reported_s)
            if each.overdue_s:
                self.reserved_s = min(self.reserved_s, reported_s - each.overdue_s)
