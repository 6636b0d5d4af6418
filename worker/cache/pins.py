"""Pins: references that keep a prefix on the device, within a budget.

A named pin is an operator's. It reserves its share of the budget when its request arrives, so that an excess is refused
at once. It is activated when the prefix has been computed, and only then displaces other pins, so one that fails costs
none. An unnamed pin is a client's (`pin_prefix`), and is evicted when a request or a later pin needs its room. So no
reply to one client depends on another's pins.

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
        self._counts: Counter[int] = Counter()  # by block hash: the active pins
        self._named_counts: Counter[int] = Counter()  # the named pins, active or reserved
        self._unnamed_refs: Counter[Block] = Counter()

    @property
    def pinned_blocks(self) -> int:
        return len(self._counts)

    @property
    def named_blocks(self) -> int:
        """What named pins will hold once the reserved ones are active."""
        return self.named_blocks_beside(())

    def __contains__(self, block_hash: int) -> bool:
        return block_hash in self._counts

    def named_blocks_beside(self, hashes: Iterable[int]) -> int:
        """`named_blocks`, less these."""
        counts = self._named_counts
        outgoing = self._blocks_only_of({pin.name for pin in self._reserved if pin.named})
        among = sum(block_hash in counts and block_hash not in outgoing for block_hash in hashes)
        return len(counts) - len(outgoing) - among

    def evictable_blocks(self) -> set[Block]:
        """The blocks that only unnamed pins keep from eviction."""
        return {block for block, refs in self._unnamed_refs.items() if block.refs == refs}

    def check_unnamed(self, hashes: Collection[int]) -> None:
        """Raises unless these distinct blocks fit in the budget beside the named pins."""
        if len(hashes) + self.named_blocks_beside(hashes) > self.budget_blocks:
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
            self._check_named(pin)
            self._named_counts.update(hashes)
            if len(self._named_counts) > self._pool.device_blocks and pin.name in self.held:
                self._release(self.held.pop(pin.name), now_s)  # the cache cannot hold it beside the pin it replaces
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
        if not pin.named and self._named_blocks_with(pin) > self.budget_blocks:
            return
        pin.blocks = blocks[: len(pin.hashes)]
        pin.made_s = now_s
        self._pool.retain(pin.blocks, now_s)
        self._counts.update(pin.hashes)
        if not pin.named:
            self._unnamed_refs.update(pin.blocks)
        if earlier := self.held.pop(pin.name, None):
            if not pin.named:  # a second client's shorter time must not replace the first's
                pin.ttl_s = max(pin.ttl_s, earlier.ttl_s)
            self._release(earlier, now_s)
        self._trim_to_budget(now_s)
        self.held[pin.name] = pin

    def cancel(self, pin: Pin, now_s: float) -> None:
        """Gives up a reservation that has not been activated."""
        if pin in self._reserved:
            self._reserved.remove(pin)
            if pin.named:
                _count_down(self._named_counts, pin.hashes)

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

    def _named_blocks_with(self, pin: Pin) -> int:
        """The blocks of `pin` and of every named pin, whether it is active, reserved or about to be replaced."""
        return len(self._named_counts) + sum(block_hash not in self._named_counts for block_hash in pin.hashes)

    def _blocks_only_of(self, names: Iterable[str]) -> set[int]:
        """The blocks that the active named pins of these names share with no other named pin."""
        pins = [self.held[name] for name in names if name in self.held and self.held[name].named]
        own = Counter(block_hash for pin in pins for block_hash in pin.hashes)
        return {block_hash for block_hash, count in own.items() if count == self._named_counts[block_hash]}

    def _check_named(self, pin: Pin) -> None:
        """Raises unless it fits the budget in place of the pin that it replaces, and of all unnamed ones."""
        freed = self._blocks_only_of([pin.name]).difference(pin.hashes)
        excess = self._named_blocks_with(pin) - len(freed) - self.budget_blocks
        if excess <= 0:
            return
        size = self._pool.block_size
        pinned_blocks = len(self._counts.keys() | self._named_counts.keys())
        raise RequestError(
            f"pinning {len(pin.hashes) * size} tokens would exceed the pin budget of {self.budget_blocks * size} "
            f"tokens by {excess * size}; {pinned_blocks * size} are pinned now. "
            "Remove a pin, or raise --pin-budget or --cache-tokens",
            status=409,
            code="pin_budget_exceeded",
        )

    def _trim_to_budget(self, now_s: float) -> None:
        if len(self._counts) <= self.budget_blocks:
            return
        for pin in self._unnamed_by_last_use():
            self._release(self.held.pop(pin.name), now_s)
            if len(self._counts) <= self.budget_blocks:
                return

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
