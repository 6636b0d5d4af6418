"""Stands in for a missing feed: the blocks sent to a worker, forgotten as an LRU cache would forget them."""

from collections import OrderedDict
from collections.abc import Sequence

from worker.protocol.hashing import pack_hashes, unpack_hashes

from .index import leading


class _Run:
    """Consecutive blocks that were last used together."""

    __slots__ = ("packed", "place", "start")

    def __init__(self, packed: bytes, start: int) -> None:
        self.packed = packed
        self.start = start  # the position of its first block in the chain
        self.place = 0  # its key in the order of use

    @property
    def end(self) -> int:
        return self.start + len(self.packed) // 8


class SentIndex:
    """It ages whole runs, so a returning conversation costs only its new blocks."""

    def __init__(self) -> None:
        self.blocks: dict[int, _Run] = {}
        self._by_use: OrderedDict[int, _Run] = OrderedDict()
        self._places = 0

    def add(self, hashes: Sequence[int], capacity_blocks: int) -> None:
        hashes = hashes[:capacity_blocks]
        held = leading(hashes, self.blocks, 0, len(hashes))
        run = self._ending_at(held, hashes)
        if new := hashes[held:]:
            if run is None:
                self._place(run := _Run(b"", 0))
            run.packed += pack_hashes(new)
            self.blocks.update(dict.fromkeys(new, run))
        while run:
            self._by_use.move_to_end(run.place)
            run = self._ending_at(run.start, hashes)
        self._trim(capacity_blocks)

    def _place(self, run: _Run) -> None:
        self._places += 1
        run.place = self._places
        self._by_use[run.place] = run

    def _ending_at(self, position: int, hashes: Sequence[int]) -> _Run | None:
        """Any blocks that its run has beyond there become a run of their own, as old as the whole was."""
        run = self.blocks[hashes[position - 1]] if position else None
        if run and position < run.end:
            cut = 8 * (position - run.start)
            rest = _Run(run.packed[cut:], position)
            rest.place, run.packed = run.place, run.packed[:cut]
            self._by_use[rest.place] = rest
            self.blocks.update(dict.fromkeys(unpack_hashes(rest.packed), rest))
            self._place(run)
        return run

    def _trim(self, capacity_blocks: int) -> None:
        while (excess := len(self.blocks) - capacity_blocks) > 0:
            run = next(iter(self._by_use.values()))
            for block_hash in unpack_hashes(run.packed[-8 * excess :]):
                del self.blocks[block_hash]
            run.packed = run.packed[: -8 * excess]
            if not run.packed:
                del self._by_use[run.place]
