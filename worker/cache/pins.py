"""Pins: references that keep a prefix on the device, within a budget.

A pin is reserved when its request arrives, so that an excess is refused at once, and takes hold when the prefix
has been computed. Overlapping pins share blocks, and the budget counts each block once.
"""

import math
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from ..protocol.errors import RequestError
from ..protocol.hashing import format_hash
from .blocks import Block
from .pool import BlockPool


class PinSpec(Struct, frozen=True):
    """A named pin's `ttl_s` runs from when it is made; an unnamed one's, from the prefix's last use."""

    tokens: int
    name: str | None = None
    ttl_s: float = math.inf


class Pin:
    def __init__(self, spec: PinSpec, hashes: list[int]) -> None:
        self.named = spec.name is not None
        self.name = spec.name if spec.name is not None else f"request:{format_hash(hashes[-1])}"
        self.ttl_s = spec.ttl_s
        self.hashes = hashes
        self.blocks: list[Block] = []  # empty until it takes hold
        self.made_s = 0.0

    @property
    def expires_s(self) -> float:
        return (self.made_s if self.named else self.blocks[-1].used_s) + self.ttl_s


class Pins:
    def __init__(self, pool: BlockPool, budget: float) -> None:
        # One slot always stays free: repeating a pinned prompt computes its last block again.
        self.budget_blocks = min(int(budget * pool.device_blocks), pool.device_blocks - 1)
        self.held: dict[str, Pin] = {}
        self._pool = pool
        self._reserved: set[Pin] = set()
        self._counts: Counter[int] = Counter()

    @property
    def pinned_blocks(self) -> int:
        return len(self._counts)

    def __contains__(self, block_hash: int) -> bool:
        return block_hash in self._counts

    def reserve(self, spec: PinSpec, hashes: list[int], now_s: float) -> Pin:
        pin = Pin(spec, hashes)
        for other in self._to_make_room(pin):
            self.remove(other.name, now_s)
        self._reserved.add(pin)
        self._counts.update(hashes)
        return pin

    def take_hold(self, pin: Pin, blocks: list[Block], now_s: float) -> None:
        """Replaces any pin of the same name. Does nothing if the pin was removed while it was being computed."""
        if pin not in self._reserved or len(blocks) < len(pin.hashes):
            return
        self._reserved.remove(pin)
        pin.blocks, pin.made_s = blocks[: len(pin.hashes)], now_s
        self._pool.retain(pin.blocks, now_s)
        if earlier := self.held.pop(pin.name, None):
            if not pin.named:  # one client may not cut another's pin short
                pin.ttl_s = max(pin.ttl_s, earlier.ttl_s)
            self._release(earlier, now_s)
        self.held[pin.name] = pin

    def cancel(self, pin: Pin, now_s: float) -> None:
        """Gives up a reservation that has not taken hold."""
        if pin in self._reserved:
            self._reserved.remove(pin)
            self._release(pin, now_s)

    def remove(self, name: str, now_s: float) -> bool:
        for reserved in [pin for pin in self._reserved if pin.name == name]:
            self.cancel(reserved, now_s)
        pin = self.held.pop(name, None)
        if pin:
            self._release(pin, now_s)
        return pin is not None

    def expire(self, now_s: float) -> None:
        for pin in [pin for pin in self.held.values() if pin.expires_s <= now_s]:
            self._release(self.held.pop(pin.name), now_s)

    def _to_make_room(self, pin: Pin) -> list[Pin]:
        """The pins that must give way. Only a named pin displaces: the one it replaces, then unnamed ones."""
        wanted = set(pin.hashes)
        excess = len(self._counts) + sum(block_hash not in self._counts for block_hash in wanted) - self.budget_blocks
        displaced: list[Pin] = []
        released: Counter[int] = Counter()
        for other in self._giving_way_to(pin) if excess > 0 else ():
            displaced.append(other)
            released.update(other.hashes)
            excess -= sum(released[h] == self._counts[h] and h not in wanted for h in other.hashes)
            if excess <= 0:
                break
        if excess > 0:
            size = self._pool.block_size
            raise RequestError(
                f"pinning {len(wanted) * size} tokens would exceed the pin budget of {self.budget_blocks * size} "
                f"tokens by {excess * size}; {len(self._counts) * size} are pinned now. "
                "Remove a pin, or raise --pin-budget or --cache-tokens",
                status=409,
                code="pin_budget_exceeded",
            )
        return displaced

    def _giving_way_to(self, pin: Pin) -> Iterable[Pin]:
        if not pin.named:
            return ()
        others = [other for other in self.held.values() if not other.named or other.name == pin.name]
        return sorted(others, key=lambda other: (not other.named, other.blocks[-1].used_s))

    def _release(self, pin: Pin, now_s: float) -> None:
        self._pool.let_go(pin.blocks, now_s)
        for block_hash in pin.hashes:
            self._counts[block_hash] -= 1
            if not self._counts[block_hash]:
                del self._counts[block_hash]
