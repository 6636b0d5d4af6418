"""Sorts released blocks into kinds, follows what becomes of them, and says what each is worth keeping.

Its clock is the traffic: an epoch is as many requests as, on average, fill a fixed share of the cache. So the same
ages suit any cache and any rate, and a quiet night ages nothing.
"""

import math
from bisect import bisect_right
from itertools import count

from .blocks import Block, BlockTable
from .returns import AGE_EDGES, ReturnRates
from .stay import Cohort, Kind, Stay

EPOCHS_PER_CACHE = 16
AVERAGED_REQUESTS = 256
BALANCE_EPOCHS = 128  # how far back hits are weighed against evictions
GENERATION_EDGES = (1, 2, 4)
NEW_TOKEN_EDGES = (2048, 8192, 32768)
SHARED_FORKS = 3  # a prefix that this many requests have gone on from is no one conversation's

_SHARED = Kind(generation=len(GENERATION_EDGES) + 1, novelty=len(NEW_TOKEN_EDGES) + 1)


class _Mean:
    """Of about the last `AVERAGED_REQUESTS` values."""

    def __init__(self) -> None:
        self._value = 0.0
        self._count = 0

    def including(self, value: float) -> float:
        self._count = min(self._count + 1, AVERAGED_REQUESTS)
        self._value += (value - self._value) / self._count
        return self._value


class Forecast:
    def __init__(self, block_size: int, capacity_blocks: int) -> None:
        self.epoch = 0
        self._block_size = block_size
        self._epoch_blocks = max(1.0, capacity_blocks / EPOCHS_PER_CACHE)
        self._clock_blocks = 0.0
        self._new_blocks, self._released_blocks = _Mean(), _Mean()
        self._rates = ReturnRates()
        self._cohorts: dict[tuple[Kind, int], Cohort] = {}
        self._numbers = count()
        self._balance_blocks = 0.0  # unused blocks that were hit lately, less those that were evicted
        self._by_recency = True

    def worth(self, cohort: Cohort) -> float:
        """It changes only when the epoch does."""
        return 0.0 if self._by_recency else self._rates.worth(cohort.kind, self.epoch - cohort.epoch)

    def admitted(self, table: BlockTable) -> None:
        if table.blocks and table.blocks[-1].forks < SHARED_FORKS:
            table.generation = table.blocks[-1].stay.generation + 1
        self._clock_blocks += self._new_blocks.including(len(table.slots) - len(table.blocks))
        while self._clock_blocks >= self._epoch_blocks:
            self._clock_blocks -= self._epoch_blocks
            self._end_epoch()

    def computed(self, table: BlockTable, earlier: Stay | None) -> None:
        """The table's next block enters the cache. `earlier` is its last stay, if the eviction history had it."""
        if earlier:
            self.forgotten(earlier)
            self._count_return(earlier, late=True)
        if len(table.blocks) == table.known_blocks:
            if earlier:
                table.known_blocks += 1
                table.generation = earlier.generation + 1
            elif table.blocks:
                table.blocks[-1].forks += 1

    def released(self, idle: list[Block], table: BlockTable, prompt_blocks: int) -> None:
        """`idle` is the end of the table's chain, last block first."""
        own = next((index for index, block in enumerate(idle) if block.forks >= SHARED_FORKS), len(idle))
        replied = min(own, max(0, len(table.blocks) - prompt_blocks))
        new_tokens = (prompt_blocks - table.known_blocks) * self._block_size
        kind = Kind(bisect_right(GENERATION_EDGES, table.generation), bisect_right(NEW_TOKEN_EDGES, new_tokens))
        # Blocks that are released together return together, so a long chain is little more evidence than a short one.
        weight = 1 / math.sqrt(len(idle) * self._released_blocks.including(len(idle)))
        self._begin_stay(idle[:replied], kind._replace(reply=1), table.generation, weight)
        self._begin_stay(idle[replied:own], kind, table.generation, weight)
        self._begin_stay(idle[own:], _SHARED, GENERATION_EDGES[-1], weight)

    def unpinned(self, idle: list[Block]) -> None:
        """A pin that ends says nothing about the traffic, so its blocks weigh nothing as evidence."""
        self._begin_stay(idle, Kind(), 0, 0.0)

    def hit(self, stay: Stay) -> None:
        stay.cohort.cached -= stay.weight
        self._balance_blocks += 1
        self._count_return(stay, late=False)

    def evicted(self, stay: Stay) -> None:
        stay.cohort.cached -= stay.weight
        stay.cohort.evicted += stay.weight
        self._balance_blocks -= 1

    def forgotten(self, stay: Stay) -> None:
        stay.cohort.evicted -= stay.weight

    def clear(self) -> None:
        """Every unused block is gone, and the history with them. What was learned stays."""
        self._cohorts.clear()

    def _count_return(self, stay: Stay, *, late: bool) -> None:
        self._rates.count_return(stay.cohort.kind, self.epoch - stay.cohort.epoch, stay.weight, late=late)

    def _begin_stay(self, blocks: list[Block], kind: Kind, generation: int, weight: float) -> None:
        if blocks:
            cohort = self._cohorts.setdefault((kind, self.epoch), Cohort(kind, self.epoch))
            cohort.cached += weight * len(blocks)
            stay = Stay(cohort, next(self._numbers), generation, weight)
            for block in blocks:
                block.stay = stay

    def _end_epoch(self) -> None:
        for key, cohort in list(self._cohorts.items()):
            age = self.epoch - cohort.epoch
            if age == AGE_EDGES[-1] or math.isclose(cohort.cached + cohort.evicted, 0, abs_tol=1e-9):
                del self._cohorts[key]
            else:
                self._rates.count_wait(cohort, age)
        self.epoch += 1
        # While most blocks come back in time there is little to win, and a wrong guess costs a nearly certain hit.
        self._by_recency = self._balance_blocks >= 0
        self._balance_blocks *= 1 - 1 / BALANCE_EPOCHS
        if self.epoch % EPOCHS_PER_CACHE == 0:
            self._rates.fit(EPOCHS_PER_CACHE)
