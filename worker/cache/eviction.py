"""The order in which unused blocks leave a tier."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator

from .blocks import Block
from .forecast import Forecast
from .idle_interval import Cohort

DEFAULT_EVICTION = "adaptive"
EVICTION_RULES = (DEFAULT_EVICTION, "lru")


class LruQueue:
    """Least recently used first, in constant time.

    A request releases its last block first, and holds every ancestor of each block that it holds. So a block
    always leaves before its parent.
    """

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, Block] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks.values())

    def add(self, block: Block) -> None:
        self._blocks[block.hash] = block

    def remove(self, block: Block) -> None:
        del self._blocks[block.hash]

    def pop(self) -> Block:
        return self._blocks.popitem(last=False)[1]


class AdaptiveQueue:
    """Evicts the lowest hit density first, and among equals the least recently used.

    Each cohort has an LRU queue, and a heap orders the cohorts. The number of cohorts is bounded by classes times ages,
    however large the cache. A parent must outlast its children, so a block that reaches the head while a child is still
    in this tier is parked until its last child has left.
    """

    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        self._length = 0
        self._queues: dict[Cohort, OrderedDict[Block, None]] = {}
        # One entry for each queue: its hit density, the release number of its head, and its cohort.
        self._heap: list[tuple[float, int, Cohort]] = []
        self._epoch = forecast.epoch
        self._children: dict[Block | None, int] = {}  # how many children each block has in this queue
        self._parked: set[Block] = set()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Block]:
        """The order in which blocks would leave if nothing else happened."""
        trial = AdaptiveQueue(self._forecast)
        trial._length = self._length
        trial._epoch = self._epoch
        trial._heap = self._heap.copy()
        trial._queues = {cohort: queue.copy() for cohort, queue in self._queues.items()}
        trial._children = self._children.copy()
        trial._parked = self._parked.copy()
        while trial:
            yield trial.pop()

    def add(self, block: Block) -> None:
        if self._epoch != self._forecast.epoch:
            self._rebuild_heap()
        self._length += 1
        self._children[block.parent] = self._children.get(block.parent, 0) + 1
        self._queue_of(block)[block] = None

    def remove(self, block: Block) -> None:
        self._length -= 1
        if block in self._parked:
            self._parked.remove(block)
        else:
            del self._queues[block.idle_interval.cohort][block]
        parent = block.parent
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
            if parent in self._parked:
                self._parked.remove(parent)
                queue = self._queue_of(parent)
                queue[parent] = None
                queue.move_to_end(parent, last=False)

    def pop(self) -> Block:
        if self._epoch != self._forecast.epoch:
            self._rebuild_heap()
        while True:
            hit_density, number, cohort = self._heap[0]
            queue = self._queues[cohort]
            block = next(iter(queue), None)
            if block is None:
                heapq.heappop(self._heap)
                del self._queues[cohort]
            elif block.idle_interval.number != number:  # the heap's entry is stale: the queue has a new head
                heapq.heapreplace(self._heap, (hit_density, block.idle_interval.number, cohort))
            elif block in self._children:
                del queue[block]
                self._parked.add(block)
            else:
                self.remove(block)
                return block

    def _queue_of(self, block: Block) -> OrderedDict[Block, None]:
        cohort = block.idle_interval.cohort
        if cohort not in self._queues:
            self._queues[cohort] = OrderedDict()
            heapq.heappush(self._heap, (self._forecast.hit_density(cohort), block.idle_interval.number, cohort))
        return self._queues[cohort]

    def _rebuild_heap(self) -> None:
        self._epoch = self._forecast.epoch
        self._queues = {cohort: queue for cohort, queue in self._queues.items() if queue}
        self._heap = [
            (self._forecast.hit_density(cohort), number, cohort)
            for _, number, cohort in self._heap
            if cohort in self._queues
        ]
        heapq.heapify(self._heap)
