"""The tree of an engine's blocks: from its keys to our hashes, and which of them a prompt can reach. No I/O.

A block is a row number in flat columns, which keeps the map small and lets it be copied in milliseconds.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ..protocol.feed import Moves, Tier
from ..protocol.hashing import TOKEN_BYTES, hash_block
from .events import DEVICE_MEDIUM, Stored

LINGERING_BLOCKS = 4096  # this many removed blocks keep their rows, since an offload's store may follow the removal
MAX_PLACES = 64
MAX_COPIES = 255

_NO_ROW = -1
# A row's level: the nearest tier on which it can be reached.
_ABSENT = 0
_HOST = 1
_DEVICE = 2
# A row's flags.
_USED = 1
_INVALIDATED = 2
_LOST_COPY = 4  # one of its copies was removed, and it has not been stored since
# A hash's weight counts its rows on both tiers in one integer: device rows in the low 24 bits, host rows above.
_DEVICE_WEIGHT = 1
_HOST_WEIGHT = 1 << 24
_WEIGHTS = (0, _HOST_WEIGHT, _DEVICE_WEIGHT)
_NOT_TEXT = b"media"  # with a key it makes 13 bytes, which no run of 4-byte tokens can equal

Place = tuple[str, int]  # a medium and a cache group


class MapLayout(Struct):
    """What a saved map needs beside its columns."""

    places: list[Place]
    adapter_roots: dict[int, str]
    counts_copies: bool


class Delta(Struct):
    """The hashes whose tier changed since the last `take_delta`, and which of them entered or left the cache."""

    moves: Moves
    arrived: list[int]
    left: list[int]


class BlockMap:
    """Maps the engine's block keys to our hashes, counts each block's copies, and tracks which blocks are reachable.

    A block is reachable if it and all its ancestors are cached. After lost events, blocks are invalidated: they may be
    gone, so they are unreachable, but they keep their rows. A later store beneath one proves that it is still cached.
    """

    def __init__(self, counts_copies: bool) -> None:
        self.counts_copies = counts_copies
        self.device_copies = 0
        self._rows: dict[int, int] = {}  # by the engine's key
        self._keys = array("Q")
        self._hashes = array("Q")
        # The tree, as row numbers: each row's parent, its first child, and its two neighbours among its siblings.
        self._parents = array("i")
        self._children = array("i")
        self._next = array("i")
        self._previous = array("i")
        self._flags = bytearray()
        self._reach = bytearray()  # each row's level
        self._copies: dict[Place, bytearray] = {}
        self._media: list[tuple[int, list[bytearray]]] = []  # each one's level and groups, the device first
        self._adapter_roots: dict[int, str] = {}
        self._free_rows = array("i")
        self._lingering: deque[int] = deque()
        # Two keys can share a hash of ours, so each reachable hash has the summed weights of its rows.
        self._reachable: dict[int, int] = {}
        self._weights_before: dict[int, int] = {}  # of the hashes that changed since `take_delta`

    def __len__(self) -> int:
        return len(self._reachable)

    def __iter__(self) -> Iterator[int]:
        return iter(self._reachable)

    @property
    def rows(self) -> int:
        return len(self._rows)

    def knows(self, key: int) -> bool:
        return key in self._rows

    def holds(self, key: int) -> bool:
        return key in self._rows and self._held(self._rows[key])

    def hash_of(self, key: int) -> int:
        return self._hashes[self._rows[key]]

    def key_above(self, key: int) -> int | None:
        parent = self._parents[self._rows[key]]
        return None if parent == _NO_ROW else self._keys[parent]

    def keys_below(self, key: int) -> list[int]:
        return [self._keys[row] for row in self._rows_below(self._rows[key])]

    def tier(self, block_hash: int) -> Tier | None:
        return _tier(self._reachable.get(block_hash, 0))

    def store(self, event: Stored, group: int) -> int:
        """Returns how many of the blocks could not be hashed, because their parent or their tokens are unknown."""
        copies = self._column((event.medium, group))
        if copies is None:
            return len(event.keys)
        rows = self._rows
        flags = self._flags
        parent = _NO_ROW if event.parent is None else rows.get(event.parent)
        on_device = event.medium == DEVICE_MEDIUM
        if on_device and parent is not None:
            self._confirm(parent)
        limit = MAX_COPIES if self.counts_copies and on_device else 1
        unplaced = 0
        for index, key in enumerate(event.keys):
            row = rows.get(key)
            if row is None and parent is not None and event.tokens:
                row = self._add(key, parent, event, index)
            parent = row
            if row is None:
                unplaced += 1
                continue
            flags[row] = _USED
            if copies[row] < limit:
                copies[row] += 1
                if on_device:
                    self.device_copies += 1
                self._refresh(row)
        return unplaced

    def remove(self, keys: Iterable[int], place: Place) -> int:
        """Returns how many of the keys it knew."""
        copies = self._copies.get(place)
        if copies is None:
            return 0
        on_device = place[0] == DEVICE_MEDIUM
        known = 0
        for key in filter(self._rows.__contains__, keys):
            row = self._rows[key]
            known += 1
            if copies[row]:
                copies[row] -= 1
                if on_device:
                    self.device_copies -= 1
            if copies[row]:
                self._flags[row] |= _LOST_COPY
            else:
                self._flags[row] &= ~_INVALIDATED
                self._refresh(row)
                self._lingering.append(row)
        while len(self._lingering) > LINGERING_BLOCKS:
            self._release(self._lingering.popleft())
        return known

    def stop_counting(self) -> None:
        """The engine announces only a block's last removal, so each block that has had a removal is gone."""
        self.counts_copies = False
        for copies in self._device_columns():
            for row, count in enumerate(copies):
                kept = 0 if self._flags[row] & _LOST_COPY else min(count, 1)
                if kept != count:
                    copies[row] = kept
                    self.device_copies -= count - kept
                    self._refresh(row)
                    self._lingering.append(row)

    def invalidate_all(self) -> None:
        for row in self._rows.values():
            self._invalidate(row)

    def invalidate_adapter(self, adapter: str) -> None:
        pending = [row for row, name in self._adapter_roots.items() if name == adapter]
        while pending:
            row = pending.pop()
            self._invalidate(row)
            pending += self._rows_below(row)

    def forget_invalidated(self) -> None:
        invalidated = [row for row, flags in enumerate(self._flags) if flags & _INVALIDATED]
        for row in invalidated:
            self._flags[row] = _USED
        for row in invalidated:
            self._release(row)

    def take_delta(self) -> Delta:
        """What has changed since the last call."""
        delta = Delta({}, [], [])
        for block_hash, weight in self._weights_before.items():
            before = _tier(weight)
            after = _tier(self._reachable.get(block_hash, 0))
            if before is not after:
                delta.moves[block_hash] = after
                if before is None:
                    delta.arrived.append(block_hash)
                elif after is None:
                    delta.left.append(block_hash)
        self._weights_before = {}
        return delta

    def export(self) -> tuple[MapLayout, list[bytes]]:
        columns = [self._keys, self._hashes, self._parents, self._flags, *self._copies.values()]
        layout = MapLayout(list(self._copies), dict(self._adapter_roots), self.counts_copies)
        return layout, [bytes(memoryview(column)) for column in columns]  # type: ignore[arg-type]

    @classmethod
    def restore(cls, layout: MapLayout, columns: Iterator[bytes]) -> "BlockMap":
        blocks = cls(layout.counts_copies)
        blocks._keys = array("Q", next(columns))
        blocks._hashes = array("Q", next(columns))
        blocks._parents = array("i", next(columns))
        blocks._flags = bytearray(next(columns))
        size = len(blocks._keys)
        blocks._children = array("i", [_NO_ROW]) * size
        blocks._next = array("i", [_NO_ROW]) * size
        blocks._previous = array("i", [_NO_ROW]) * size
        blocks._reach = bytearray(size)
        blocks._copies = {place: bytearray(next(columns)) for place in layout.places}
        blocks._group_media()
        blocks._adapter_roots = layout.adapter_roots
        blocks.device_copies = sum(map(sum, blocks._device_columns()))
        for row, flags in enumerate(blocks._flags):
            if flags:
                blocks._rows[blocks._keys[row]] = row
                blocks._link(row, blocks._parents[row])
            else:
                blocks._free_rows.append(row)
        for row in blocks._rows.values():
            blocks._refresh(row)
            blocks._weights_before.clear()
            if not blocks._held(row):
                blocks._lingering.append(row)
        return blocks

    def _column(self, place: Place) -> bytearray | None:
        if place not in self._copies and len(self._copies) < MAX_PLACES:
            self._copies[place] = bytearray(len(self._keys))
            self._group_media()
            for row in self._rows.values():
                self._refresh(row)
        return self._copies.get(place)

    def _group_media(self) -> None:
        groups: dict[str, list[bytearray]] = {}
        for (medium, _), copies in self._copies.items():
            groups.setdefault(medium, []).append(copies)
        self._media = [(_DEVICE if medium == DEVICE_MEDIUM else _HOST, each) for medium, each in groups.items()]
        self._media.sort(key=lambda medium: -medium[0])

    def _device_columns(self) -> list[bytearray]:
        return [copies for (medium, _), copies in self._copies.items() if medium == DEVICE_MEDIUM]

    def _add(self, key: int, parent: int, event: Stored, index: int) -> int:
        if event.text_blocks is not None and index >= event.text_blocks:
            content = key.to_bytes(8, "little") + _NOT_TEXT
        else:
            block_bytes = event.block_size * TOKEN_BYTES
            content = event.tokens[index * block_bytes : (index + 1) * block_bytes]
        if self._free_rows:
            row = self._free_rows.pop()
        else:
            row = len(self._keys)
            for links in (self._keys, self._hashes, self._parents, self._children, self._next, self._previous):
                links.append(0)
            for column in (self._flags, self._reach, *self._copies.values()):
                column.append(0)
        self._rows[key] = row
        self._keys[row] = key
        self._hashes[row] = hash_block(event.root if parent == _NO_ROW else self._hashes[parent], content)
        self._children[row] = _NO_ROW
        self._link(row, parent)
        if parent == _NO_ROW and event.adapter:
            self._adapter_roots[row] = event.adapter
        return row

    def _link(self, row: int, parent: int) -> None:
        self._parents[row] = parent
        self._previous[row] = _NO_ROW
        self._next[row] = _NO_ROW
        if parent != _NO_ROW:
            sibling = self._children[parent]
            self._next[row] = sibling
            self._children[parent] = row
            if sibling != _NO_ROW:
                self._previous[sibling] = row

    def _rows_below(self, row: int) -> list[int]:
        rows = []
        child = self._children[row]
        while child != _NO_ROW:
            rows.append(child)
            child = self._next[child]
        return rows

    def _held(self, row: int) -> bool:
        for copies in self._copies.values():  # noqa: SIM110 (three times faster than `any`)
            if copies[row]:
                return True
        return False

    def _release(self, row: int) -> None:
        """Frees the row if nothing needs it, and then each ancestor that was kept only for it."""
        while row != _NO_ROW and self._children[row] == _NO_ROW:
            if self._flags[row] & (_USED | _INVALIDATED) != _USED or self._held(row):
                return
            parent = self._parents[row]
            previous = self._previous[row]
            following = self._next[row]
            if previous != _NO_ROW:
                self._next[previous] = following
            elif parent != _NO_ROW:
                self._children[parent] = following
            else:
                self._adapter_roots.pop(row, None)
            if following != _NO_ROW:
                self._previous[following] = previous
            del self._rows[self._keys[row]]
            self._flags[row] = 0
            self._free_rows.append(row)
            row = parent

    def _invalidate(self, row: int) -> None:
        for (medium, _), copies in self._copies.items():
            if copies[row]:
                if medium == DEVICE_MEDIUM:
                    self.device_copies -= copies[row]
                copies[row] = 0
                self._flags[row] = _USED | _INVALIDATED
        self._refresh(row)

    def _confirm(self, row: int) -> None:
        """Revalidates a row and its ancestors.

        The engine has just computed a block below it, so it holds the whole chain.
        """
        top = _NO_ROW
        while row != _NO_ROW and self._flags[row] & _INVALIDATED:
            self._flags[row] = _USED
            for copies in self._device_columns():
                copies[row] = 1
                self.device_copies += 1
            top = row
            row = self._parents[row]
        if top != _NO_ROW:
            self._refresh(top)

    def _refresh(self, start: int) -> None:
        """Recomputes a row's level, and its descendants' if it changed.

        A row's level is that of its own copies, or its parent's if that is lower.
        """
        reach = self._reach
        reachable = self._reachable
        pending = [start]
        while pending:
            row = pending.pop()
            level = self._own_level(row)
            if level:
                parent = self._parents[row]
                if parent != _NO_ROW and reach[parent] < level:
                    level = reach[parent]
            if level == reach[row]:
                continue
            block_hash = self._hashes[row]
            weight = reachable.get(block_hash, 0)
            self._weights_before.setdefault(block_hash, weight)
            weight += _WEIGHTS[level] - _WEIGHTS[reach[row]]
            if weight:
                reachable[block_hash] = weight
            else:
                del reachable[block_hash]
            reach[row] = level
            if self._children[row] != _NO_ROW:
                pending += self._rows_below(row)

    def _own_level(self, row: int) -> int:
        """The nearest tier on which every cache group has a copy of the block."""
        for level, groups in self._media:
            for copies in groups:
                if not copies[row]:
                    break
            else:
                return level
        return _ABSENT


def _tier(weight: int) -> Tier | None:
    if not weight:
        return None
    return Tier.DEVICE if weight % _HOST_WEIGHT else Tier.HOST
