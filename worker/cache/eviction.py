"""The order in which unused blocks leave a tier."""

from collections import OrderedDict
from collections.abc import Iterator

from .blocks import Block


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
