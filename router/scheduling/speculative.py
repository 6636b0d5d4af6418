"""The blocks that were sent to a worker, and that its feed has not confirmed."""

import math
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Sequence
from itertools import filterfalse, repeat

from msgspec import Struct

from worker.protocol.hashing import pack_hashes, unpack_hashes

from .directory import Listing
from .index import HASH_BYTES, leading


class SpeculativeEntry(Struct, eq=False):
    """The new blocks of one prompt, while they are pending."""

    hashes: Sequence[int]
    expires_s: float = math.inf  # set once the worker has answered


class _Run:
    """Consecutive presumed blocks that were last used together."""

    __slots__ = ("lru_key", "packed", "start")

    def __init__(self, packed: bytes, start: int) -> None:
        self.packed = packed
        self.start = start  # the position of its first block in the prompt
        self.lru_key = 0

    @property
    def end(self) -> int:
        return self.start + len(self.packed) // HASH_BYTES


class SpeculativeIndex:
    """Blocks that count as cached because the router sent them. A block is in one or both of two stages.

    `pending`: its request is in flight, or has just been answered and the feed is about to list it. It leaves when
    the feed lists it, when the request fails, or when its entry expires.

    `presumed`: the worker has answered, and no feed will confirm it. It leaves as it would leave an LRU cache of the
    worker's size. Whole runs of blocks age together, so a returning conversation costs only its new blocks.
    """

    def __init__(self) -> None:
        self.pending: Counter[int] = Counter()  # how many entries have each block
        self.presumed: dict[int, _Run] = {}
        self.next_expiry_s = math.inf
        self._entries: dict[SpeculativeEntry, None] = {}
        self._lru: OrderedDict[int, _Run] = OrderedDict()
        self._last_lru_key = 0
        self._pending_listing: Listing | None = None
        self._presumed_listing: Listing | None = None

    def list_in(self, pending: Listing | None, presumed: Listing | None) -> None:
        """Keeps these listings up to date from now on, and empties any earlier ones."""
        for old, new, held in (
            (self._pending_listing, pending, self.pending),
            (self._presumed_listing, presumed, self.presumed),
        ):
            if old:
                old.remove(held)
            if new:
                new.add(held)
        self._pending_listing, self._presumed_listing = pending, presumed

    def add_pending(self, hashes: Sequence[int]) -> SpeculativeEntry:
        entry = SpeculativeEntry(hashes)
        self._entries[entry] = None
        self.pending.update(hashes)
        if self._pending_listing:
            self._pending_listing.add(hashes)
        return entry

    def drop_pending(self, entries: Iterable[SpeculativeEntry]) -> None:
        """An entry that has left already is skipped."""
        pending = self.pending
        for entry in entries:
            if entry in self._entries:
                del self._entries[entry]
                counts = list(map(pending.pop, entry.hashes))
                if sum(counts) > len(counts):  # other entries have some of them
                    pending.update(
                        {each: count - 1 for each, count in zip(entry.hashes, counts, strict=True) if count > 1}
                    )
                if self._pending_listing:
                    self._pending_listing.remove(filterfalse(pending.__contains__, entry.hashes))

    def expire_at(self, entries: Iterable[SpeculativeEntry], expires_s: float) -> None:
        for entry in entries:
            entry.expires_s = expires_s
        self.next_expiry_s = min(self.next_expiry_s, expires_s)

    def drop_expired(self, now_s: float) -> None:
        self.drop_pending([entry for entry in self._entries if entry.expires_s <= now_s])
        self.next_expiry_s = min((entry.expires_s for entry in self._entries), default=math.inf)

    def drop_confirmed(self, listed: Container[int]) -> None:
        """Drops each entry whose last block the feed lists, since the feed then lists all of them."""
        self.drop_pending([entry for entry in self._entries if entry.hashes[-1] in listed])

    def drop_answered(self) -> None:
        """After a cache reset, only the requests that have yet to be answered can still leave blocks."""
        self.drop_pending([entry for entry in self._entries if entry.expires_s < math.inf])

    def presume(self, hashes: Sequence[int], capacity_blocks: int) -> None:
        """Makes a prompt's blocks the most recently used, its first block last, and evicts down to the capacity."""
        hashes = hashes[:capacity_blocks]
        known_blocks = leading(hashes, self.presumed, 0, len(hashes))
        run = self._split_run_at(known_blocks, hashes)
        new_hashes = hashes[known_blocks:]
        if new_hashes:
            if run is None:
                run = _Run(b"", 0)
                self._append_to_lru(run)
            run.packed += pack_hashes(new_hashes)
            self.presumed.update(zip(new_hashes, repeat(run)))
            if self._presumed_listing:
                self._presumed_listing.add(new_hashes)
        while run:
            self._lru.move_to_end(run.lru_key)
            run = self._split_run_at(run.start, hashes)
        self._evict(capacity_blocks)

    def clear_presumed(self) -> None:
        if self._presumed_listing:
            self._presumed_listing.remove(self.presumed)
        self.presumed = {}
        self._lru = OrderedDict()

    def clear(self) -> None:
        self.clear_presumed()
        self.drop_pending(list(self._entries))

    def _append_to_lru(self, run: _Run) -> None:
        self._last_lru_key += 1
        run.lru_key = self._last_lru_key
        self._lru[run.lru_key] = run

    def _split_run_at(self, position: int, hashes: Sequence[int]) -> _Run | None:
        """The run that ends at `position`. Any blocks beyond there become a run of their own, which keeps its age."""
        if not position:
            return None
        run = self.presumed[hashes[position - 1]]
        if position == run.end:
            return run
        cut = HASH_BYTES * (position - run.start)
        is_head_shorter = 2 * cut < len(run.packed)  # the shorter part becomes the new object, block by block
        head, rest = (_Run(b"", run.start), run) if is_head_shorter else (run, _Run(b"", position))
        head.packed, rest.packed = run.packed[:cut], run.packed[cut:]
        rest.start = position
        rest.lru_key = run.lru_key
        self._lru[rest.lru_key] = rest
        self._append_to_lru(head)
        moved = head if is_head_shorter else rest
        self.presumed.update(zip(unpack_hashes(moved.packed), repeat(moved)))
        return head

    def _evict(self, capacity_blocks: int) -> None:
        while len(self.presumed) > capacity_blocks:
            excess_bytes = HASH_BYTES * (len(self.presumed) - capacity_blocks)
            oldest = next(iter(self._lru.values()))
            evicted = unpack_hashes(oldest.packed[-excess_bytes:])
            for block_hash in evicted:
                del self.presumed[block_hash]
            if self._presumed_listing:
                self._presumed_listing.remove(evicted)
            oldest.packed = oldest.packed[:-excess_bytes]
            if not oldest.packed:
                del self._lru[oldest.lru_key]
