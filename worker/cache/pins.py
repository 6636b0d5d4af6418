"""Pins: references that keep a prefix on the device, within a budget.

A named pin is an operator's. It reserves its share of the budget when its request arrives, so that an excess is refused
at once, and is activated when the prefix has been computed. An unnamed pin is a client's (`pin_prefix`), and is evicted
when a request or a later pin needs its room. So no reply to one client depends on another's pins.

Overlapping pins share blocks, and the budget counts each block once.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeVar

from msgspec import Struct

from ..protocol.errors import RequestError
from ..protocol.hashing import format_hash
from .blocks import Block
from .pool import BlockPool

T = TypeVar("T")


class PinSpec(Struct, frozen=True):
    """A request to pin a prompt's first `tokens`.

    A named pin's `ttl_s` runs from when it is made; an unnamed one's, from the prefix's last use.
    """

    tokens: int
    name: str | None = None
    ttl_s: float = math.inf


class Pin:
    """One pinned prefix. It is reserved until its blocks have been computed, and active from then on."""

    def __init__(self, spec: PinSpec, hashes: list[int]) -> None:
        self.named = spec.name is not None
        self.name = spec.name if spec.name is not None else f"request:{format_hash(hashes[-1])}"
        self.ttl_s = spec.ttl_s
        self.hashes = hashes
        self.blocks: list[Block] = []  # empty until it is activated
        self.made_s = 0.0

    @property
    def expires_s(self) -> float:
        start_s = self.made_s if self.named else self.blocks[-1].used_s
        return start_s + self.ttl_s


class Pins:
    """All pins of one block pool, and the budget that they share."""

    def __init__(self, pool: BlockPool, budget: float) -> None:
        # One slot always stays free: repeating a pinned prompt computes its last block again.
        self.budget_blocks = min(int(budget * pool.device_blocks), pool.device_blocks - 1)
        self.held: dict[str, Pin] = {}  # the active pins, by name
        self._pool = pool
        self._reserved: set[Pin] = set()
        self._counts: Counter[int] = Counter()  # by block hash: active pins, and reserved named ones
        self._named_counts: Counter[int] = Counter()
        self._unnamed_refs: Counter[Block] = Counter()

    @property
    def pinned_blocks(self) -> int:
        return len(self._counts)

    @property
    def named_blocks(self) -> int:
        return len(self._named_counts)

    def __contains__(self, block_hash: int) -> bool:
        return block_hash in self._counts

    def named_blocks_beside(self, hashes: Iterable[int]) -> int:
        """The blocks of named pins, other than these."""
        return self.named_blocks - sum(block_hash in self._named_counts for block_hash in hashes)

    def evictable_blocks(self) -> set[Block]:
        """The blocks that only unnamed pins keep from eviction."""
        return {block for block, refs in self._unnamed_refs.items() if block.refs == refs}

    def check_unnamed(self, hashes: Collection[int]) -> None:
        """Raises unless these distinct blocks fit in the budget beside the named pins."""
        if not self._fits_unnamed(hashes):
            size = self._pool.block_size
            raise RequestError(
                f"pinning {len(hashes) * size} tokens would exceed what named pins leave of the pin budget of "
                f"{self.budget_blocks * size} tokens. Pin fewer, or raise --pin-budget or --cache-tokens",
                status=409,
                code="pin_budget_exceeded",
                param="pin_prefix",
            )

    def reserve(self, spec: PinSpec, hashes: list[int], now_s: float) -> Pin:
        pin = Pin(spec, hashes)
        if pin.named:
            self._take_budget(pin, now_s)
        else:
            self.check_unnamed(hashes)
        self._reserved.add(pin)
        return pin

    def activate(self, pin: Pin, blocks: list[Block], now_s: float) -> None:
        """Pins the computed blocks, and replaces any pin of the same name.

        Does nothing if the pin was removed meanwhile.
        """
        if pin not in self._reserved or len(blocks) < len(pin.hashes):
            return
        self._reserved.remove(pin)
        if not (pin.named or self._fits_unnamed(pin.hashes)):
            return
        pin.blocks = blocks[: len(pin.hashes)]
        pin.made_s = now_s
        self._pool.retain(pin.blocks, now_s)
        if not pin.named:
            self._take_budget(pin, now_s)
            self._unnamed_refs.update(pin.blocks)
        if earlier := self.held.pop(pin.name, None):
            if not pin.named:  # a second client's shorter time must not replace the first's
                pin.ttl_s = max(pin.ttl_s, earlier.ttl_s)
            self._release(earlier, now_s)
        self.held[pin.name] = pin

    def cancel(self, pin: Pin, now_s: float) -> None:
        """Gives up a reservation that has not been activated."""
        if pin in self._reserved:
            self._reserved.remove(pin)
            if pin.named:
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

    def evict_unnamed(self, wanted_blocks: int, kept: Iterable[Block], now_s: float) -> bool:
        """Frees `wanted_blocks` blocks outside `kept` by ending unnamed pins.

        If that would free too few, it ends none.
        """
        if len(self._unnamed_refs) < wanted_blocks:
            return False
        evictable = self.evictable_blocks().difference(kept)
        if len(evictable) < wanted_blocks:
            return False
        for pin in self._unnamed_by_last_use():
            # Every holder refers to a prefix, so a pin whose last block must stay frees nothing.
            if wanted_blocks > 0 and pin.blocks[-1] in evictable:
                wanted_blocks -= sum(block.refs == 1 and block in evictable for block in pin.blocks)
                self._release(self.held.pop(pin.name), now_s)
        return True

    def _fits_unnamed(self, hashes: Collection[int]) -> bool:
        return len(hashes) + self.named_blocks_beside(hashes) <= self.budget_blocks

    def _take_budget(self, pin: Pin, now_s: float) -> None:
        for other in self._to_make_room(pin):
            self.remove(other.name, now_s)
        self._counts.update(pin.hashes)
        if pin.named:
            self._named_counts.update(pin.hashes)

    def _to_make_room(self, pin: Pin) -> list[Pin]:
        """The pins to evict so that `pin` fits the budget: the named one that it replaces, then unnamed ones."""
        wanted = set(pin.hashes)
        new_blocks = sum(block_hash not in self._counts for block_hash in wanted)
        excess = len(self._counts) + new_blocks - self.budget_blocks
        if excess <= 0:
            return []
        displaced: list[Pin] = []
        released: Counter[int] = Counter()
        for other in self._displaceable_by(pin):
            displaced.append(other)
            released.update(other.hashes)
            for block_hash in other.hashes:
                if released[block_hash] == self._counts[block_hash] and block_hash not in wanted:
                    excess -= 1
            if excess <= 0:
                return displaced
        assert pin.named, "an unnamed pin is first checked against the named ones"
        size = self._pool.block_size
        raise RequestError(
            f"pinning {len(wanted) * size} tokens would exceed the pin budget of {self.budget_blocks * size} "
            f"tokens by {excess * size}; {len(self._counts) * size} are pinned now. "
            "Remove a pin, or raise --pin-budget or --cache-tokens",
            status=409,
            code="pin_budget_exceeded",
        )

    def _displaceable_by(self, pin: Pin) -> list[Pin]:
        replaced = [self.held[pin.name]] if pin.named and pin.name in self.held else []
        return replaced + self._unnamed_by_last_use()

    def _unnamed_by_last_use(self) -> list[Pin]:
        return sorted((pin for pin in self.held.values() if not pin.named), key=lambda pin: pin.blocks[-1].used_s)

    def _release(self, pin: Pin, now_s: float) -> None:
        self._pool.release_pin(pin.blocks, now_s)
        _count_down(self._counts, pin.hashes)
        if pin.named:
            _count_down(self._named_counts, pin.hashes)
        else:
            _count_down(self._unnamed_refs, pin.blocks)


def _count_down(counts: Counter[T], keys: Iterable[T]) -> None:
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
