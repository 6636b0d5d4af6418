"""Numbered byte strings, each found by any of the 64-bit keys in it, for four bytes a key. No I/O.

A dict of keys would take twenty times the memory, and any one large table a cache miss for each key added or
removed. So numbers are given out a segment at a time, and a full segment gets a sorted index. A removal changes no
index: the entries that it leaves are harmless, and go when the segment is filled again.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import and_, or_

# An entry is some bits of a key above the run's place in its segment. Under 2**30, Python sorts it fastest.
_PLACE_BITS = 11
_PLACE_MASK = (1 << _PLACE_BITS) - 1
_KEY_MASK = (1 << 30) - 1 - _PLACE_MASK
_SEGMENT_KEYS = 1 << 16


class Runs:
    """Holds the `Regrouper`'s runs of pages, and finds the run that contains a page's key."""

    def __init__(self, keys_of: Callable[[bytes], "array[int]"], most_keys: int) -> None:
        self._keys_of = keys_of
        self._segment_runs = max(1, min(1 << _PLACE_BITS, _SEGMENT_KEYS // most_keys))
        self._runs: list[bytes] = []  # empty where the number is free
        self._free_counts: list[int] = []
        self._indexes: list[array[int]] = []
        self._open = 0  # the segment being filled
        self._vacant: list[int] = []
        self._recent: dict[int, int] = {}  # the keys added to it, which its index lacks
        self._open_segment()

    def __getitem__(self, number: int) -> bytes:
        return self._runs[number]

    def __iter__(self) -> Iterator[bytes]:
        return filter(None, self._runs)

    def add(self, run: bytes) -> int:
        if not self._vacant:
            self._index_segment()
            self._open_segment()
        number = self._vacant.pop()
        self._runs[number] = run
        self._free_counts[self._open] -= 1
        self._recent.update(zip(self._keys_of(run), repeat(number)))
        return number

    def remove(self, number: int) -> None:
        self._runs[number] = b""
        self._free_counts[number // self._segment_runs] += 1

    def find(self, key: int) -> bytes | None:
        packed = array("Q", [key]).tobytes()
        for number in self._candidates(key):
            run = self._runs[number]
            if packed in run and key in self._keys_of(run):
                return run
        return None

    def _candidates(self, key: int) -> Iterator[int]:
        if key in self._recent:
            yield self._recent[key]
            yield from self._numbers(self._open)  # that run is gone, and an earlier one may have the key too
        lowest = key & _KEY_MASK
        for segment, index in enumerate(self._indexes):
            position = bisect_left(index, lowest)
            while position < len(index) and index[position] & _KEY_MASK == lowest:
                yield segment * self._segment_runs + (index[position] & _PLACE_MASK)
                position += 1

    def _numbers(self, segment: int) -> range:
        return range(segment * self._segment_runs, (segment + 1) * self._segment_runs)

    def _index_segment(self) -> None:
        self._recent = {}
        entries: list[int] = []
        for place, number in enumerate(self._numbers(self._open)):
            if run := self._runs[number]:
                entries += map(or_, map(and_, self._keys_of(run), repeat(_KEY_MASK)), repeat(place))
        entries.sort()
        self._indexes[self._open] = array("I", entries)

    def _open_segment(self) -> None:
        """One that is at least half free, so that sorting handles at most two keys for each that is added."""
        if 2 * max(self._free_counts, default=0) < self._segment_runs:
            self._runs += [b""] * self._segment_runs
            self._free_counts.append(self._segment_runs)
            self._indexes.append(array("I"))
        self._open = self._free_counts.index(max(self._free_counts))
        self._vacant = [number for number in self._numbers(self._open) if not self._runs[number]]
