"""Where a hybrid model's cached prefixes can be resumed: its sliding-window and state-space groups. No I/O.

Such a group keeps only some of a prompt's blocks. A hit can end at a block only if each group has what the next token
reads: the whole window before it, or the state after it. That block is a checkpoint.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from ..protocol.feed import Moves, Tier, checkpoint_hash
from .block_map import MAX_COPIES, MAX_PLACES, BlockMap
from .events import Stored


class SavedGroup(Struct):
    """A `_Group` in the state file. Each 8-byte key has one byte of `copies`."""

    number: int
    block_size: int
    needed_blocks: int
    keys: bytes
    copies: bytes


class _Group(Struct):
    """One window or state group, and how many copies it has of each block."""

    block_size: int = 0
    needed_blocks: int = 0  # in a row, up to the end of a hit; 0 if the events do not say
    copies: dict[int, int] = {}


class Checkpoints:
    """A hybrid model's checkpoints, as the hashes that the feed lists for them. `take_moves` updates them."""

    def __init__(self, saved: Iterable[SavedGroup] = ()) -> None:
        self.groups: dict[int, _Group] = {}
        # By key: how many more blocks must follow before one can be a checkpoint, so 0 for a checkpoint itself.
        # Keys that need the whole window are left out.
        self._distances: dict[int, int] = {}
        self._hash_by_key: dict[int, int] = {}
        self._hash_counts: Counter[int] = Counter()  # two keys can share a hash of ours
        self._changed_keys: list[int] = []
        for group in saved:
            copies = dict(zip(array("Q", group.keys), group.copies, strict=True))
            self.groups[group.number] = _Group(group.block_size, group.needed_blocks, copies)
        self.review_all()

    def __len__(self) -> int:
        return len(self._hash_counts)

    def __iter__(self) -> Iterator[int]:
        return iter(self._hash_counts)

    def __contains__(self, listed_hash: object) -> bool:
        return listed_hash in self._hash_counts

    def follows(self, group: int, block_size: int) -> bool:
        """Whether this group's checkpoints can be tracked. One with its own block size has keys that the tree lacks."""
        known = self.groups.get(group)
        return known is not None and known.needed_blocks > 0 and known.block_size == block_size

    def store(self, event: Stored, number: int, counts_copies: bool) -> None:
        if number not in self.groups and len(self.groups) >= MAX_PLACES:
            return
        group = self.groups.setdefault(number, _Group())
        if event.block_size > group.block_size:  # a smaller store is part of a block
            group.block_size = event.block_size
            group.needed_blocks = _needed_blocks(event)
            self.review_all()
        limit = MAX_COPIES if counts_copies else 1
        for key in event.keys:
            group.copies[key] = min(limit, group.copies.get(key, 0) + 1)
        self._changed_keys += event.keys

    def remove(self, keys: Iterable[int], number: int) -> None:
        copies = self.groups[number].copies
        for key in filter(copies.__contains__, keys):
            copies[key] -= 1
            if not copies[key]:
                del copies[key]
                self._changed_keys.append(key)

    def keep_only(self, kept: Callable[[int], bool]) -> None:
        self.review_all()
        for group in self.groups.values():
            group.copies = {key: count for key, count in group.copies.items() if kept(key)}

    def review(self, keys: Iterable[int]) -> None:
        """These blocks have been stored in a full-attention group, so they may be new to the tree."""
        self._changed_keys += keys

    def review_all(self) -> None:
        self._changed_keys += self._distances
        for group in self.groups.values():
            self._changed_keys += group.copies

    def take_moves(self, blocks: BlockMap) -> Moves:
        """The checkpoint hashes that have come or gone since the last call."""
        moves: Moves = {}
        window_blocks = max((group.needed_blocks for group in self.groups.values()), default=0)
        pending = list(dict.fromkeys(self._changed_keys))
        pending.reverse()
        self._changed_keys = []
        while pending:
            key = pending.pop()
            distance = self._distance(key, blocks, window_blocks)
            is_checkpoint = window_blocks > 0 and distance == 0
            self._set_checkpoint(key, blocks.hash_of(key) if is_checkpoint else None, moves)
            before = self._distances.pop(key, window_blocks)
            if distance < window_blocks:
                self._distances[key] = distance
            if distance != before and blocks.knows(key):
                pending += blocks.keys_below(key)
        return moves

    def export(self) -> list[SavedGroup]:
        return [
            SavedGroup(
                number=number,
                block_size=group.block_size,
                needed_blocks=group.needed_blocks,
                keys=array("Q", group.copies).tobytes(),
                copies=bytes(group.copies.values()),
            )
            for number, group in self.groups.items()
        ]

    def _distance(self, key: int, blocks: BlockMap, window_blocks: int) -> int:
        """The key's entry for `_distances`. A window that reaches back to the prompt's start counts as whole."""
        if not blocks.knows(key):
            return window_blocks
        parent = blocks.key_above(key)
        distance = 0 if parent is None else max(0, self._distances.get(parent, window_blocks) - 1)
        for group in self.groups.values():
            if key not in group.copies:
                distance = max(distance, group.needed_blocks)
        return distance

    def _set_checkpoint(self, key: int, block_hash: int | None, moves: Moves) -> None:
        listed_hash = None if block_hash is None else checkpoint_hash(block_hash)
        before = self._hash_by_key.get(key)
        if listed_hash == before:
            return
        if before is not None:
            del self._hash_by_key[key]
            self._hash_counts[before] -= 1
            if not self._hash_counts[before]:
                del self._hash_counts[before]
                moves[before] = None
        if listed_hash is not None:
            self._hash_by_key[key] = listed_hash
            self._hash_counts[listed_hash] += 1
            moves[listed_hash] = Tier.DEVICE


def _needed_blocks(event: Stored) -> int:
    kind = (event.kind or "").lower()
    if "mamba" in kind:
        return 1
    if "sliding" in kind and event.window_tokens:  # the window includes the token that reads it
        return max(1, -(-(event.window_tokens - 1) // event.block_size))
    return 0
