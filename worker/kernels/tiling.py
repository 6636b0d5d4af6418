"""Cuts a step's attention into tiles and splits that fill a card. Arithmetic only: it imports no Triton."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from .paged import Paging

MAX_SPLITS = 64
TABLE_COLUMNS = 5
_MIN_DOT_SIZE = 16  # the smallest side that `tl.dot` takes
_MOST_SPLIT_WAVES = 4  # prefills that make more waves than this fill the card well enough unsplit
_SPLIT_COUNTS = np.arange(1, MAX_SPLITS + 1)

Table = NDArray[np.int32]


class Card(Struct, frozen=True):
    """What the choice of tiles needs to know of a GPU."""

    capability: int  # 90 for sm_90
    multiprocessors: int


class Tiling(Struct, frozen=True):
    """The attention kernel's tile size, in query rows and keys, and its Triton launch options."""

    rows: int
    keys: int
    warps: int
    stages: int
    split_keys: int = 0  # the shortest split worth a program of its own; 0 for no splitting
    resident: int = 1  # about how many of its programs a multiprocessor runs at once
    extra_waves: int = 8  # the most that splitting may add


class Tilings(Struct, frozen=True):
    """One `Tiling` for each kind of chunk: a cold prefill, a prefill over a cached prefix, and a decode."""

    cold: Tiling
    cached: Tiling  # few queries over a long context
    decode: Tiling


class Launch(Struct):
    """One launch of the attention kernel, over all of a step's chunks of one kind.

    A row of either table starts with a tile: its chunk's first token and number of pairs, and its own first pair. Rows
    of zeros are padding.
    """

    tiling: Tiling
    splits: Table  # then the split's first key, in tiles of keys, and the end of its keys
    tiles: Table  # then the tile's first row of `splits`, and their number
    part_rows: int  # the most rows that a tile really has


def padded(size: int, least: int = _MIN_DOT_SIZE) -> int:
    return max(least, 1 << (size - 1).bit_length())


def choose_tilings(card: Card, group: int, head_dim: int, element_bytes: int) -> Tilings:
    """The largest tiles that fit the card's shared memory and registers without spilling."""
    decode_rows = min(padded(group), 64)
    if element_bytes > 2 or head_dim > 128 or card.capability < 80:
        decode = Tiling(min(decode_rows, 32), 16, 4, 2, 128, resident=4, extra_waves=4)
        return Tilings(Tiling(32, 16, 4, 2), Tiling(32, 16, 4, 2, 256), decode)
    # sm_86, sm_89 and sm_120 give a program 99 KiB of shared memory; sm_80 gives 163, and sm_90 and sm_100 give 227.
    keys = 128 if card.capability == 90 else 64 if head_dim <= 64 or card.capability in (80, 100) else 32
    # Looking up a key's block takes two of the stages. With three, a program waits for each tile as soon as it has
    # asked for it. Decode has other programs to run meanwhile, and more stages would leave room for fewer of them.
    stages = 5 if card.capability == 90 else 3
    decode = Tiling(decode_rows, 64, 4, 3, 128, resident=4, extra_waves=4)
    return Tilings(Tiling(128, keys, 8, stages), Tiling(128, keys, 8, stages, 256), decode)


class Planner(Struct, frozen=True):
    """Plans the attention of one model on one card. Each tile or split becomes a program for every KV head."""

    card: Card
    tilings: Tilings
    kv_heads: int
    group: int

    def launches(self, paging: Paging) -> list[Launch]:
        tilings = self.tilings
        decode = paging.query_tokens == 1
        cached = ~decode & (paging.starts >= 2 * tilings.cached.split_keys)
        programs = (-(-paging.query_tokens[cached] * self.group // tilings.cached.rows)).sum() * self.kv_heads
        cached &= programs <= _MOST_SPLIT_WAVES * self.card.multiprocessors
        kinds = (tilings.cold, ~decode & ~cached), (tilings.cached, cached), (tilings.decode, decode)
        return [self._launch(paging, chosen, tiling) for tiling, chosen in kinds if chosen.any()]

    def fixed_launches(self, paging: Paging, tokens: int, prefills: int) -> list[Launch]:
        """Padded to sizes that depend only on a step's most `tokens` and `prefills`, so that a graph can hold them."""
        cached, decode = self.tilings.cached, self.tilings.decode
        is_decode = paging.query_tokens == 1
        launches = [self._padded(self._launch(paging, is_decode, decode), tokens * -(-self.group // decode.rows))]
        if prefills:
            most_tiles = tokens * self.group // cached.rows + prefills
            launches.append(self._padded(self._launch(paging, ~is_decode, cached), most_tiles))
        return launches

    def _padded(self, launch: Launch, most_tiles: int) -> Launch:
        splits = np.zeros((self._most_splits(launch.tiling, most_tiles), TABLE_COLUMNS), np.int32)
        tiles = np.zeros((most_tiles, TABLE_COLUMNS), np.int32)
        splits[: len(launch.splits)] = launch.splits
        tiles[: len(launch.tiles)] = launch.tiles
        return Launch(launch.tiling, splits, tiles, launch.part_rows)

    def _launch(self, paging: Paging, chosen: NDArray[np.bool_], tiling: Tiling) -> Launch:
        pairs = paging.query_tokens * self.group
        chunks, numbers = _spread(np.where(chosen, -(-pairs // tiling.rows), 0))
        first_pairs = numbers * tiling.rows
        keys = paging.starts[chunks] + (np.minimum(first_pairs + tiling.rows, pairs[chunks]) - 1) // self.group + 1
        order = np.argsort(-keys, kind="stable")  # the tiles that read the most keys start first
        tiles = np.column_stack([paging.first_tokens[chunks], pairs[chunks], first_pairs])[order]
        keys = keys[order]

        key_tiles = -(-keys // tiling.keys)
        counts = self._split_counts(key_tiles, tiling) if tiling.split_keys and len(keys) else np.ones_like(keys)
        owners, numbers = _spread(counts)
        begins = key_tiles[owners] * numbers // counts[owners]
        ends = np.minimum(key_tiles[owners] * (numbers + 1) // counts[owners] * tiling.keys, keys[owners])
        return Launch(
            tiling,
            np.column_stack([tiles[owners], begins, ends]).astype(np.int32),
            np.column_stack([tiles, counts.cumsum() - counts, counts]).astype(np.int32),
            min(self.group, tiling.rows) if tiling is self.tilings.decode else tiling.rows,
        )

    def _split_counts(self, key_tiles: NDArray[np.int64], tiling: Tiling) -> NDArray[np.int64]:
        """Tries each length of split that divides the longest context, and takes the one that ends soonest.

        Programs run in waves, and a last wave that is nearly empty takes as long as a full one.
        """
        least = tiling.split_keys // tiling.keys  # starting and merging a split cost about as much as reading this
        lengths = np.unique(np.maximum(-(-key_tiles[0] // _SPLIT_COUNTS), least))[:, None]
        counts = -(-key_tiles // lengths)
        shares = (key_tiles / counts + least) / (lengths + least)
        programs = (counts * np.where(shares > 0.5, 1, shares)).sum(axis=1) * self.kv_heads  # short ones share a place
        times = np.ceil(programs / (self.card.multiprocessors * tiling.resident)) * (lengths[:, 0] + least)
        times[counts.sum(axis=1) > self._most_splits(tiling, len(key_tiles))] = np.inf
        best: NDArray[np.int64] = counts[times.argmin()]
        return best

    def _most_splits(self, tiling: Tiling, tiles: int) -> int:
        extra = tiling.extra_waves * self.card.multiprocessors * tiling.resident // self.kv_heads
        return min(tiles * MAX_SPLITS, tiles + extra)


def _spread(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For `counts[i]` items of each `i`: the `i` of every item, and its number among those."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
