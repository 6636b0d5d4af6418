"""The block pool: which slot of which tier holds which block, and who refers to it.

Cached blocks form a tree without holes: a cached block's parent is cached, and a device block's parent is on the
device. Every cached block is therefore reachable, and the feed can publish the pool's moves as they are.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping

from ..protocol.feed import Moves, Tier
from .blocks import Block, BlockTable, TokenChain
from .eviction import DEFAULT_EVICTION, AdaptiveQueue, LruQueue
from .forecast import Forecast
from .history import EvictionHistory
from .tier_copies import TierCopies


class BlockPool:
    """Allocates KV slots to requests, caches their full blocks by hash, and evicts or offloads the unused ones.

    It only decides. The caller collects the results: `copies` for the model, and `take_moves` for the feed.
    """

    def __init__(
        self, block_size: int, device_blocks: int, host_blocks: int = 0, eviction: str = DEFAULT_EVICTION
    ) -> None:
        self.block_size = block_size
        self.device_blocks = device_blocks
        self.host_blocks = host_blocks
        self.history = EvictionHistory(device_blocks + host_blocks)
        self._cached: dict[int, Block] = {}
        self.copies = TierCopies(host_blocks)
        self._empty_slots = list(range(device_blocks))[::-1]
        self._forecast = Forecast(block_size, device_blocks + host_blocks)
        self._idle: dict[Tier, LruQueue | AdaptiveQueue] = {
            tier: LruQueue() if eviction == "lru" else AdaptiveQueue(self._forecast) for tier in Tier
        }
        self._moves: Moves = {}

    @property
    def cached(self) -> Mapping[int, Block]:
        return self._cached

    @property
    def free_blocks(self) -> int:
        """Device slots that a request could take: empty ones, and those of unused blocks."""
        return len(self._empty_slots) + len(self._idle[Tier.DEVICE])

    def eviction_order(self, tier: Tier = Tier.DEVICE) -> list[Block]:
        return list(self._idle[tier])

    def match(self, chain: TokenChain, limit: int) -> list[Block]:
        """The cached blocks that start `chain`, at most `limit`. Changes nothing."""
        matched: list[Block] = []
        parent = None
        for index in range(limit):
            block = self._cached.get(chain.hashes[index])
            if block is None or not block.holds(chain, index, parent):
                break
            matched.append(block)
            parent = block
        return matched

    def estimate_match(self, chain: TokenChain) -> int:
        """How many of the chain's blocks are cached, by their hashes alone, in logarithmic time."""
        return bisect_left(chain.hashes, True, key=lambda block_hash: block_hash not in self._cached)

    def lacking_blocks(self, matched: list[Block], total_blocks: int) -> int:
        """How many more free slots a table of `total_blocks` that starts with `matched` would need."""
        return max(0, total_blocks - sum(block.refs > 0 for block in matched) - self.free_blocks)

    def acquire(self, matched: list[Block], total_blocks: int, now_s: float) -> BlockTable | None:
        """A table of `total_blocks` slots that starts with `matched`, or None if there is no room."""
        if self.lacking_blocks(matched, total_blocks):
            return None
        # Every hit is referred to before any slot is taken, or taking one could evict it.
        self.retain(matched, now_s)
        for block in matched:
            if block.tier is Tier.HOST:
                slot = self._take_slot()
                self.copies.owe_restore(block.slot, slot)
                self._move(block, Tier.DEVICE, slot)
        table = BlockTable(list(matched))
        table.slots.extend([self._take_slot() for _ in range(total_blocks - len(matched))])
        self._forecast.admitted(table)
        return table

    def prepare(self, table: BlockTable, blocks: int, most_restores: float = math.inf) -> int:
        """Has the next step copy what the table's first `blocks` slots wait for. Returns how many it restores."""
        restores = 0
        while table.ready_blocks < blocks and self.copies.are_owed:
            slot = table.slots[table.ready_blocks]
            if self.copies.needs_restore(slot):
                if restores >= most_restores:
                    return restores
                restores += 1
            self.copies.make_due(slot)
            table.ready_blocks += 1
        table.ready_blocks = max(table.ready_blocks, blocks)
        return restores

    def grow(self, table: BlockTable) -> bool:
        """Adds one slot, if there is room."""
        if not self.free_blocks:
            return False
        table.slots.append(self._take_slot())
        return True

    def store(self, table: BlockTable, chain: TokenChain, full_blocks: int, now_s: float) -> None:
        """Enters the table's first `full_blocks` blocks into the cache."""
        if not table.cacheable:
            return
        for index in range(len(table.blocks), full_blocks):
            parent = table.blocks[-1] if index else None
            block = self._cached.get(chain.hashes[index])
            if block is None:
                block = Block(chain, index, parent, table.slots[index], now_s)
                self._cached[block.hash] = block
                self._moves[block.hash] = Tier.DEVICE
                self._forecast.computed(table, self.history.forget(block.hash))
            elif block.holds(chain, index, parent):
                self._adopt(block, table, table.slots[index], now_s)
            else:
                table.cacheable = False
                return
            table.blocks.append(block)

    def release(self, table: BlockTable, prompt_tokens: int, now_s: float) -> None:
        """Ends a request's references. Its cached blocks become evictable, and its other slots empty."""
        self._empty_slots += table.uncached_slots + table.slots[len(table.blocks) :].tolist()
        if idle := self._drop_references(table.blocks, now_s):
            self._forecast.released(idle, table, prompt_tokens // self.block_size)
            self._queue(idle)

    def retain(self, blocks: list[Block], now_s: float) -> None:
        """Adds a reference to each block, which keeps it from eviction."""
        for block in blocks:
            if not block.refs:
                self._idle[block.tier].remove(block)
                self._forecast.hit(block.idle_interval)
            block.refs += 1
            block.used_s = now_s

    def release_pin(self, blocks: list[Block], now_s: float) -> None:
        """Undoes a pin's `retain`."""
        idle = self._drop_references(blocks, now_s)
        self._forecast.unpinned(idle)
        self._queue(idle)

    def reset(self) -> int:
        """Drops every block that no request or pin refers to, and says how many."""
        before = len(self._cached)
        for idle in self._idle.values():
            while idle:
                block = idle.pop()
                self._free_slots_of(block)
                self._drop(block)
        self.history.clear()
        self._forecast.clear()
        return before - len(self._cached)

    def take_moves(self) -> Moves:
        """The blocks that changed tier or left the cache since the last call."""
        moves = self._moves
        self._moves = {}
        return moves

    def reserve_host_slots(self, chain: TokenChain, count: int) -> list[int]:
        """Up to `count` slots, for a peer's blocks that follow the chain's cached ones. `enter` gives them back."""
        on_host = self._unqueue_host_blocks(self.match(chain, len(chain.hashes)))
        slots: list[int] = []
        while len(slots) < count and (slot := self._take_host_slot()) is not None:
            slots.append(slot)
        self._queue(on_host[::-1], Tier.HOST)
        return slots

    def enter(self, chain: TokenChain, first_block: int, slots: list[int], filled: int, now_s: float) -> int:
        """Caches the chain's blocks from `first_block` on, which the first `filled` slots hold. Says how many were new.

        Meanwhile some may have been computed here, or the blocks before them evicted.
        """
        matched = self.match(chain, first_block + filled)
        parent = matched[-1] if matched else None
        new: list[Block] = []
        for index in range(len(matched), first_block + filled) if len(matched) >= first_block else ():
            if chain.hashes[index] in self._cached:  # a hash collision
                break
            parent = self._cached[chain.hashes[index]] = Block(chain, index, parent, slots[index - first_block], now_s)
            parent.refs = 0
            self._move(parent, Tier.HOST, parent.slot)
            if earlier := self.history.forget(parent.hash):
                self._forecast.forgotten(earlier)
            new.append(parent)
        for slot in set(slots).difference(block.slot for block in new):
            self.copies.free_host_slot(slot)
        self._forecast.unpinned(new)
        self._queue([*self._unqueue_host_blocks(matched), *new][::-1], Tier.HOST)
        return len(new)

    def _unqueue_host_blocks(self, blocks: list[Block]) -> list[Block]:
        on_host = [block for block in blocks if block.tier is Tier.HOST]
        for block in reversed(on_host):
            self._idle[Tier.HOST].remove(block)
        return on_host

    def _free_slots_of(self, block: Block) -> None:
        host_slot: int | None = block.slot
        if block.tier is Tier.DEVICE:
            self._empty_slots.append(block.slot)
            host_slot = self.copies.take_host_copy(block.slot)
        if host_slot is not None:
            self.copies.free_host_slot(host_slot)

    def _drop_references(self, blocks: list[Block], now_s: float) -> list[Block]:
        """Returns those that are now unused, the last first, which is the order in which they may be evicted."""
        for block in blocks:
            block.refs -= 1
            block.used_s = now_s
        return [block for block in reversed(blocks) if not block.refs]

    def _queue(self, idle: list[Block], tier: Tier = Tier.DEVICE) -> None:
        queue = self._idle[tier]
        for block in idle:
            queue.add(block)

    def _adopt(self, block: Block, table: BlockTable, slot: int, now_s: float) -> None:
        """The table has computed a block that the cache already has."""
        in_use = block.refs > 0
        self.retain([block], now_s)
        if in_use:
            table.uncached_slots.append(slot)
        else:
            self._free_slots_of(block)
            self._move(block, Tier.DEVICE, slot)

    def _take_slot(self) -> int:
        if self._empty_slots:
            return self._empty_slots.pop()
        victim = self._idle[Tier.DEVICE].pop()
        slot = victim.slot
        host_slot = self.copies.take_host_copy(slot)
        if host_slot is None and (host_slot := self._take_host_slot()) is not None:
            self.copies.owe_offload(slot, host_slot)
        if host_slot is None:
            self._evict(victim)
        else:
            self._move(victim, Tier.HOST, host_slot)
            self._idle[Tier.HOST].add(victim)
        return slot

    def _take_host_slot(self) -> int | None:
        slot = self.copies.take_host_slot()
        if slot is not None or not self._idle[Tier.HOST]:
            return slot
        victim = self._idle[Tier.HOST].pop()
        self._evict(victim)
        self.copies.forget_content(victim.slot)
        return victim.slot

    def _move(self, block: Block, tier: Tier, slot: int) -> None:
        if block.tier is not tier:
            self._moves[block.hash] = tier
        block.tier = tier
        block.slot = slot

    def _evict(self, block: Block) -> None:
        self._drop(block)
        self._forecast.evicted(block.idle_interval)
        if forgotten := self.history.add(block.hash, block.idle_interval):
            self._forecast.forgotten(forgotten)

    def _drop(self, block: Block) -> None:
        del self._cached[block.hash]
        self._moves[block.hash] = None
