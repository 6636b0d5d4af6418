"""Stands in for a missing feed: the blocks sent to a worker, forgotten as an LRU cache would forget them."""

from collections import OrderedDict
from collections.abc import Sequence

from worker.protocol.hashing import pack_hashes, unpack_hashes

from .index import leading


class _Run:
    """Consecutive blocks that were last used together."""

    __slots__ = ("packed", "parent", "place", "start")

    def __init__(self, packed: bytes, start: int, parent: int | None) -> None:
        self.packed = packed
        self.start = start  # the position of its first block in the chain
        self.parent = parent  # the hash before that block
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
        run = self.blocks[hashes[held - 1]] if held else None
        if run and held < run.end:
            self._split(run, held, hashes[held - 1])
        if new := hashes[held:]:
            if run is None:
                self._place(run := _Run(b"", 0, None))
            run.packed += pack_hashes(new)
            self.blocks.update(dict.fromkeys(new, run))
        while run:
            self._by_use.move_to_end(run.place)
            run = None if run.parent is None else self.blocks[run.parent]
        self._trim(capacity_blocks)

    def _place(self, run: _Run) -> None:
        self._places += 1
        run.place = self._places
        self._by_use[run.place] = run

    def _split(self, run: _Run, position: int, last_hash: int) -> None:
        """The end that was not used becomes a run of its own, as old as the whole was."""
        cut = 8 * (position - run.start)
        rest = _Run(run.packed[cut:], position, last_hash)
        rest.place, run.packed = run.place, run.packed[:cut]
        self._by_use[rest.place] = rest
        self.blocks.update(dict.fromkeys(unpack_hashes(rest.packed), rest))
        self._place(run)

    def _trim(self, capacity_blocks: int) -> None:
        while (excess := len(self.blocks) - capacity_blocks) > 0:
            run = next(iter(self._by_use.values()))
            for block_hash in unpack_hashes(run.packed[-8 * excess :]):
                del self.blocks[block_hash]
            run.packed = run.packed[: -8 * excess]
            if not run.packed:
                del self._by_use[run.place]
