"""Regroups SGLang's small pages into blocks. No I/O.

A block takes the key of its last page: a radix cache drops leaves first, so that page implies the others. A new
chain may branch from any page, so each page's key and tokens are kept, packed, in runs of at most one block.
"""

import struct
from array import array
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ..protocol.hashing import TOKEN_BYTES
from .events import Removed, Stored

KEY_BYTES = 8
MAX_MEDIA = 16

# A run is this header, the keys of its own pages, and its block's tokens from the first.
# The header: the key of the block before, whether there is one, the medium's number, and the number of own pages.
_HEADER = struct.Struct("=Q?BH4x")
_MIN_SLOTS = 1 << 10
_MAX_FILL, _FILL_AFTER_GROWTH = 0.75, 0.55


class Regrouper:
    def __init__(self, page_tokens: int, block_pages: int, media: Iterable[str] = ()) -> None:
        self.page_tokens = page_tokens
        self.block_pages = block_pages
        self.media = list(media)
        self._runs: list[bytes] = [b""]  # by number; 0 marks an empty slot
        self._free_numbers: list[int] = []
        self._firsts: list[dict[int, int]] = [{} for _ in range(MAX_MEDIA)]  # a run lives as long as its first page
        self._same_first: dict[int, int] = {}  # the next run that starts with the same page
        # From a page's key to its run, by linear probing. A dict of pages would take ten times the memory.
        self._slots = array("I", [0]) * _MIN_SLOTS
        self._homes = _MIN_SLOTS
        self._longest_probe = 0
        self.pages = 0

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
        return list(filter(None, self._runs))

    def add_run(self, run: bytes) -> None:
        keys = _own_keys(run)
        firsts = self._firsts[_HEADER.unpack_from(run)[2]]
        other = first = firsts.get(keys[0], 0)
        while other:
            if self._runs[other] == run:
                return
            other = self._same_first.get(other, 0)
        if self.pages + len(keys) > _MAX_FILL * self._homes:
            self._grow(self.pages + len(keys))
        if self._free_numbers:
            number = self._free_numbers.pop()
            self._runs[number] = run
        else:
            number = len(self._runs)
            self._runs.append(run)
        firsts[keys[0]] = number
        if first:
            self._same_first[number] = first
        self.pages += len(keys)
        self._index(keys, number)

    def _find(self, key: int) -> tuple[int | None, bytes] | None:
        """The last whole block up to this page, and the tokens after that block."""
        packed, home = array("Q", [key]).tobytes(), key % self._homes
        for number in filter(None, self._slots[home : home + self._longest_probe + 1]):
            run = self._runs[number]
            if packed in run and key in (keys := _own_keys(run)):
                before, has_before, _, count = _HEADER.unpack_from(run)
                later_bytes = (count - 1 - keys.index(key)) * self.page_tokens * TOKEN_BYTES
                tokens = run[_HEADER.size + count * KEY_BYTES : len(run) - later_bytes]
                if len(tokens) == self.block_pages * self.page_tokens * TOKEN_BYTES:
                    return key, b""
                return before if has_before else None, tokens
        return None

    def _index(self, keys: "array[int]", number: int) -> None:
        slots, homes = self._slots, self._homes
        for key in keys:
            home = key % homes
            try:
                slot = slots.index(0, home)
                slots[slot] = number
            except ValueError:
                slot = len(slots)
                slots.append(number)
            if slot - home > self._longest_probe:
                self._longest_probe = slot - home

    def _drop(self, number: int) -> None:
        """A search reads `_longest_probe` slots whatever they hold, so a freed slot needs no marker."""
        slots, homes = self._slots, self._homes
        while number:
            keys = _own_keys(self._runs[number])
            # Slots of one run are interchangeable: each key frees the nearest at or after its home.
            for key in keys:
                slots[slots.index(number, key % homes)] = 0
            self.pages -= len(keys)
            self._runs[number] = b""
            self._free_numbers.append(number)
            number = self._same_first.pop(number, 0)

    def _grow(self, pages: int) -> None:
        self._homes = int(pages / _FILL_AFTER_GROWTH) | 1
        self._slots = array("I")  # first, so that the two tables are never held together
        self._slots = array("I", [0]) * self._homes
        self._longest_probe = 0
        for number, run in enumerate(self._runs):
            if run:
                self._index(_own_keys(run), number)


def _own_keys(run: bytes) -> "array[int]":
    return array("Q", run[_HEADER.size : _HEADER.size + _HEADER.unpack_from(run)[3] * KEY_BYTES])
