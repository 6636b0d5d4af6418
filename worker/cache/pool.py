"""The block pool: which slot of which tier holds which block, and who refers to it.

Cached blocks form a tree without holes: a cached block's parent is cached, and a device block's parent is on the
device. Every cached block is therefore reachable, and the feed can publish the pool's moves as they are.
"""

from bisect import bisect_left
from collections.abc import Mapping

from ..protocol.feed import Moves, Tier
from .blocks import Block, BlockTable, TokenChain
from .eviction import DEFAULT_EVICTION, AdaptiveQueue, LruQueue
from .forecast import Forecast
from .history import EvictionHistory


class BlockPool:
    """Allocates KV slots to requests, caches their full blocks by hash, and evicts or offloads the unused ones.

    It only decides. The caller collects the results: `take_copies` for the model, and `take_moves` for the feed.
    """

    def __init__(
        self, block_size: int, device_blocks: int, host_blocks: int = 0, eviction: str = DEFAULT_EVICTION
    ) -> None:
        self.block_size = block_size
        self.device_blocks = device_blocks
        self.host_blocks = host_blocks
        self.history = EvictionHistory(device_blocks + host_blocks)
        self._cached: dict[int, Block] = {}
        self._empty = {Tier.DEVICE: list(range(device_blocks))[::-1], Tier.HOST: list(range(host_blocks))[::-1]}
        self._forecast = Forecast(block_size, device_blocks + host_blocks)
        self._idle: dict[Tier, LruQueue | AdaptiveQueue] = {
            tier: LruQueue() if eviction == "lru" else AdaptiveQueue(self._forecast) for tier in Tier
        }
        self._moves: Moves = {}
        self._offloads: dict[int, int] = {}  # by host slot: only the last copy into a slot matters
        self._restores: list[tuple[int, int]] = []

    @property
    def cached(self) -> Mapping[int, Block]:
        return self._cached

    @property
    def free_blocks(self) -> int:
        """Device slots that a request could take: empty ones, and those of unused blocks."""
        return len(self._empty[Tier.DEVICE]) + len(self._idle[Tier.DEVICE])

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
                self._restores.append((block.slot, slot))
                self._move(block, Tier.DEVICE, slot)
        table = BlockTable(list(matched))
        table.slots.extend([self._take_slot() for _ in range(total_blocks - len(matched))])
        self._forecast.admitted(table)
        return table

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
        self._empty[Tier.DEVICE] += table.uncached_slots + table.slots[len(table.blocks) :].tolist()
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
        for tier, idle in self._idle.items():
            while idle:
                block = idle.pop()
                self._empty[tier].append(block.slot)
                self._drop(block)
        self.history.clear()
        self._forecast.clear()
        return before - len(self._cached)

    def take_moves(self) -> Moves:
        """The blocks that changed tier or left the cache since the last call."""
        moves = self._moves
        self._moves = {}
        return moves

    def take_copies(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """The (device, host) offloads and (host, device) restores that must run before the next step.

        A restored block's host slot is free only from here on: offloads run first, and would overwrite it.
        """
        offloads = [(device, host) for host, device in self._offloads.items()]
        restores = self._restores
        self._restores = []
        self._offloads = {}
        self._empty[Tier.HOST] += [host for host, _ in restores]
        return offloads, restores

    def _drop_references(self, blocks: list[Block], now_s: float) -> list[Block]:
        """Returns those that are now unused, the last first, which is the order in which they may be evicted."""
        for block in blocks:
            block.refs -= 1
            block.used_s = now_s
        return [block for block in reversed(blocks) if not block.refs]

    def _queue(self, idle: list[Block]) -> None:
        queue = self._idle[Tier.DEVICE]
        for block in idle:
            queue.add(block)

    def _adopt(self, block: Block, table: BlockTable, slot: int, now_s: float) -> None:
        """The table has computed a block that the cache already has."""
        in_use = block.refs > 0
        self.retain([block], now_s)
        if in_use:
            table.uncached_slots.append(slot)
        else:
            self._empty[block.tier].append(block.slot)
            self._move(block, Tier.DEVICE, slot)

    def _take_slot(self) -> int:
        if self._empty[Tier.DEVICE]:
            return self._empty[Tier.DEVICE].pop()
        victim = self._idle[Tier.DEVICE].pop()
        slot = victim.slot
        host_slot = self._take_host_slot()
        if host_slot is None:
            self._evict(victim)
        else:
            self._offloads[host_slot] = slot
            self._move(victim, Tier.HOST, host_slot)
            self._idle[Tier.HOST].add(victim)
        return slot

    def _take_host_slot(self) -> int | None:
        if self._empty[Tier.HOST]:
            return self._empty[Tier.HOST].pop()
        if not self._idle[Tier.HOST]:
            return None
        victim = self._idle[Tier.HOST].pop()
        self._evict(victim)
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
