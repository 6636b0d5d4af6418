"""Regroups a radix cache's small pages into blocks. No I/O.

A block takes the key of its last page: a radix cache drops leaves first, so that page implies the others. A new
chain may branch from any page, so each page's key and tokens are kept, packed, in runs of at most one block.
"""

import struct
from array import array
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ..protocol.hashing import TOKEN_BYTES
from .events import Removed, Stored
from .runs import Runs

KEY_BYTES = 8
MAX_MEDIA = 16

# A run is this header, the keys of its own pages, and its block's tokens from the first.
# The header: the key of the block before, whether there is one, the medium's number, and the number of own pages.
_HEADER = struct.Struct("=Q?BH4x")


class Regrouper:
    """Rewrites stores of small pages as stores of blocks, such as SGLang's 1-token pages as blocks of 64."""

    def __init__(self, page_tokens: int, block_pages: int, media: Iterable[str] = ()) -> None:
        self.page_tokens = page_tokens
        self.block_pages = block_pages
        self.media = list(media)
        self._runs = Runs(_own_keys, block_pages)
        # For each medium, the run that starts with each page. A run is dropped when its first page is removed.
        self._firsts: list[dict[int, int]] = [{} for _ in range(MAX_MEDIA)]
        self._same_first: dict[int, int] = {}  # the next run that starts with the same page

    def store(self, event: Stored) -> Stored | None:
        """The whole blocks that the pages complete, or None if their parent or their tokens are unknown."""
        start = (None, b"") if event.parent is None else self._find(event.parent)
        if event.medium not in self.media and len(self.media) < MAX_MEDIA:
            self.media.append(event.medium)
        if start is None or not event.tokens or event.medium not in self.media:
            return None
        parent, earlier_tokens = start
        tokens = earlier_tokens + event.tokens
        block_bytes = self.block_pages * self.page_tokens * TOKEN_BYTES
        earlier_pages = len(earlier_tokens) // (self.page_tokens * TOKEN_BYTES)
        medium = self.media.index(event.medium)
        before = parent
        for block, first in enumerate(range(-earlier_pages, len(event.keys), self.block_pages)):
            keys = event.keys[max(first, 0) : first + self.block_pages]
            header = _HEADER.pack(before or 0, before is not None, medium, len(keys))
            self.add_run(header + keys.tobytes() + tokens[block * block_bytes : (block + 1) * block_bytes])
            before = keys[-1]
        keys = event.keys[self.block_pages - earlier_pages - 1 :: self.block_pages]
        return replace(
            event,
            keys=keys,
            parent=parent,
            tokens=tokens[: len(keys) * block_bytes],
            block_size=self.block_pages * self.page_tokens,
            text_blocks=None if event.text_blocks is None else (earlier_pages + event.text_blocks) // self.block_pages,
        )

    def remove(self, event: Removed) -> None:
        if event.medium in self.media:
            firsts = self._firsts[self.media.index(event.medium)]
            for key in filter(firsts.__contains__, event.keys):
                self._drop(firsts.pop(key))

    def prune(self, knows_block: Callable[[int], bool]) -> None:
        """Drops the runs below forgotten blocks, whose removals were lost."""
        for firsts in self._firsts:
            for key, number in list(firsts.items()):
                before, has_before, _, _ = _HEADER.unpack_from(self._runs[number])
                if has_before and not knows_block(before):
                    self._drop(firsts.pop(key))

    def export(self) -> list[bytes]:
        """The runs, for `add_run`."""
        return list(self._runs)

    def add_run(self, run: bytes) -> None:
        key = _own_keys(run)[0]
        firsts = self._firsts[_HEADER.unpack_from(run)[2]]
        first = firsts.get(key)
        other = first
        while other is not None:
            if self._runs[other] == run:
                return
            other = self._same_first.get(other)
        number = self._runs.add(run)
        firsts[key] = number
        if first is not None:
            self._same_first[number] = first

    def _find(self, key: int) -> tuple[int | None, bytes] | None:
        """The last whole block up to this page, and the tokens after that block."""
        run = self._runs.find(key)
        if run is None:
            return None
        before, has_before, _, count = _HEADER.unpack_from(run)
        later_bytes = (count - 1 - _own_keys(run).index(key)) * self.page_tokens * TOKEN_BYTES
        tokens = run[_HEADER.size + count * KEY_BYTES : len(run) - later_bytes]
        if len(tokens) == self.block_pages * self.page_tokens * TOKEN_BYTES:
            return key, b""
        return before if has_before else None, tokens

    def _drop(self, number: int | None) -> None:
        while number is not None:
            self._runs.remove(number)
            number = self._same_first.pop(number, None)


def _own_keys(run: bytes) -> "array[int]":
    return array("Q", run[_HEADER.size : _HEADER.size + _HEADER.unpack_from(run)[3] * KEY_BYTES])
