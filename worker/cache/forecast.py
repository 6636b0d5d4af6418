"""Estimates each idle block's hit density: the hits to expect for each epoch that it stays cached.

It sorts released blocks into classes, and reports to `ReuseRates` what becomes of them. Time is counted in traffic: an
epoch is as many requests as, on average, fill 1/16 of the cache. So the same ages suit any cache size and any request
rate, and an idle night ages nothing.
"""

import math
from bisect import bisect_right
from itertools import count

from .blocks import Block, BlockTable
from .idle_interval import BlockClass, Cohort, IdleInterval
from .reuse_rates import AGE_EDGES, ReuseRates

EPOCHS_PER_CACHE = 16
AVERAGED_REQUESTS = 256
BALANCE_EPOCHS = 128  # how far back hits are weighed against evictions
REUSE_COUNT_EDGES = (1, 2, 4)
NEW_TOKEN_EDGES = (2048, 8192, 32768)
SHARED_BRANCHES = 3  # a block with this many branches ends a shared prefix, such as a system prompt

_SHARED = BlockClass(reuse_count=len(REUSE_COUNT_EDGES) + 1, new_tokens=len(NEW_TOKEN_EDGES) + 1)


class _MovingMean:
    """The mean of about the last `AVERAGED_REQUESTS` values."""

    def __init__(self) -> None:
        self._value = 0.0
        self._count = 0

    def add(self, value: float) -> float:
        """Returns the new mean."""
        self._count = min(self._count + 1, AVERAGED_REQUESTS)
        self._value += (value - self._value) / self._count
        return self._value


class Forecast:
    """The model behind adaptive eviction. The pool reports each block's life to it; `AdaptiveQueue` asks it."""

    def __init__(self, block_size: int, capacity_blocks: int) -> None:
        self.epoch = 0
        self._block_size = block_size
        self._epoch_blocks = max(1.0, capacity_blocks / EPOCHS_PER_CACHE)
        self._clock_blocks = 0.0
        self._new_blocks = _MovingMean()
        self._released_blocks = _MovingMean()
        self._rates = ReuseRates()
        self._cohorts: dict[tuple[BlockClass, int], Cohort] = {}
        self._numbers = count()
        self._balance_blocks = 0.0  # unused blocks that were hit lately, less those that were evicted
        self._by_recency = True

    def hit_density(self, cohort: Cohort) -> float:
        """It changes only when the epoch does. All cohorts get 0 while plain LRU is the better rule."""
        return 0.0 if self._by_recency else self._rates.hit_density(cohort.block_class, self.epoch - cohort.epoch)

    def admitted(self, table: BlockTable) -> None:
        """A request has taken its slots. This advances the clock."""
        if table.blocks and table.blocks[-1].branches < SHARED_BRANCHES:
            table.reuse_count = table.blocks[-1].idle_interval.reuse_count + 1
        self._clock_blocks += self._new_blocks.add(len(table.slots) - len(table.blocks))
        while self._clock_blocks >= self._epoch_blocks:
            self._clock_blocks -= self._epoch_blocks
            self._end_epoch()

    def computed(self, table: BlockTable, earlier: IdleInterval | None) -> None:
        """The table's next block enters the cache.

        `earlier` is its last idle interval, if the eviction history had it.
        """
        if earlier:
            self.forgotten(earlier)
            self._count_reuse(earlier, after_eviction=True)
        if len(table.blocks) == table.known_blocks:
            if earlier:
                table.known_blocks += 1
                table.reuse_count = earlier.reuse_count + 1
            elif table.blocks:
                table.blocks[-1].branches += 1

    def released(self, idle: list[Block], table: BlockTable, prompt_blocks: int) -> None:
        """A request has ended. `idle` is the end of its chain, last block first: reply, own prompt, shared prefix."""
        shared_start = next((index for index, block in enumerate(idle) if block.branches >= SHARED_BRANCHES), len(idle))
        prompt_start = min(shared_start, max(0, len(table.blocks) - prompt_blocks))
        new_tokens = (prompt_blocks - table.known_blocks) * self._block_size
        prompt_class = BlockClass(
            bisect_right(REUSE_COUNT_EDGES, table.reuse_count), bisect_right(NEW_TOKEN_EDGES, new_tokens)
        )
        # Blocks that are released together are reused together, so a chain counts by the square root of its length.
        mean_blocks = self._released_blocks.add(len(idle))
        weight = 1 / math.sqrt(len(idle) * mean_blocks)
        self._begin_interval(idle[:prompt_start], prompt_class._replace(holds_reply=1), table.reuse_count, weight)
        self._begin_interval(idle[prompt_start:shared_start], prompt_class, table.reuse_count, weight)
        self._begin_interval(idle[shared_start:], _SHARED, REUSE_COUNT_EDGES[-1], weight)

    def unpinned(self, idle: list[Block]) -> None:
        """A pin that ends, or a copy from a peer, says nothing about the traffic, so these blocks get weight 0."""
        self._begin_interval(idle, BlockClass(), 0, 0.0)

    def hit(self, interval: IdleInterval) -> None:
        interval.cohort.cached -= interval.weight
        self._balance_blocks += 1
        self._count_reuse(interval, after_eviction=False)

    def evicted(self, interval: IdleInterval) -> None:
        interval.cohort.cached -= interval.weight
        interval.cohort.evicted += interval.weight
        self._balance_blocks -= 1

    def forgotten(self, interval: IdleInterval) -> None:
        """The block has left the eviction history."""
        interval.cohort.evicted -= interval.weight

    def clear(self) -> None:
        """Every idle block is gone, and the eviction history with them. The learned rates are kept."""
        self._cohorts.clear()

    def _count_reuse(self, interval: IdleInterval, *, after_eviction: bool) -> None:
        cohort = interval.cohort
        age = self.epoch - cohort.epoch
        self._rates.count_reuse(cohort.block_class, age, interval.weight, after_eviction=after_eviction)

    def _begin_interval(self, blocks: list[Block], block_class: BlockClass, reuse_count: int, weight: float) -> None:
        if blocks:
            cohort = self._cohorts.setdefault((block_class, self.epoch), Cohort(block_class, self.epoch))
            cohort.cached += weight * len(blocks)
            interval = IdleInterval(cohort, next(self._numbers), reuse_count, weight)
            for block in blocks:
                block.idle_interval = interval

    def _end_epoch(self) -> None:
        for key, cohort in list(self._cohorts.items()):
            age = self.epoch - cohort.epoch
            if age == AGE_EDGES[-1] or math.isclose(cohort.cached + cohort.evicted, 0, abs_tol=1e-9):
                del self._cohorts[key]
            else:
                self._rates.count_idle_epoch(cohort, age)
        self.epoch += 1
        # While most blocks come back in time there is little to win, and a wrong guess costs a nearly certain hit.
        self._by_recency = self._balance_blocks >= 0
        self._balance_blocks *= 1 - 1 / BALANCE_EPOCHS
        if self.epoch % EPOCHS_PER_CACHE == 0:
            self._rates.fit(EPOCHS_PER_CACHE)
