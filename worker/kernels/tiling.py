"""Cuts a step's attention into tiles and splits that fill a card. Arithmetic only: it imports no Triton."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from .paged import Paging

MAX_SPLITS = 64
_MIN_DOT_SIZE = 16  # the smallest side that `tl.dot` takes
_DECODE_PROGRAMS = 16  # for each multiprocessor: several waves, so that the last one costs little
_MIN_DECODE_SPLITS = 4  # even in a full batch, one long context may outlast all the others
_CACHED_PROGRAMS = 2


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


class Tilings(Struct, frozen=True):
    """One `Tiling` for each kind of chunk: a cold prefill, a prefill over a cached prefix, and a decode."""

    cold: Tiling
    cached: Tiling  # few queries over a long context
    decode: Tiling


class Launch(Struct):
    """One launch of the attention kernel, over all of a step's chunks of one kind."""

    tiling: Tiling
    tiles: NDArray[np.int32]
    splits: int
    part_rows: int  # the most rows that a tile really has


def padded(size: int, least: int = _MIN_DOT_SIZE) -> int:
    return max(least, 1 << (size - 1).bit_length())


def choose_tilings(card: Card, group: int, head_dim: int, element_bytes: int) -> Tilings:
    """The largest tiles that fit the card's shared memory and registers without spilling."""
    decode_rows = min(padded(group), 64)
    if element_bytes > 2 or head_dim > 128 or card.capability < 80:
        return Tilings(Tiling(32, 16, 4, 2), Tiling(32, 16, 4, 2, 256), Tiling(min(decode_rows, 32), 16, 4, 2, 128))
    # sm_86, sm_89 and sm_120 give a program 99 KiB of shared memory; sm_80 gives 163, and sm_90 and sm_100 give 227.
    keys = 128 if card.capability == 90 else 64 if head_dim <= 64 or card.capability in (80, 100) else 32
    return Tilings(Tiling(128, keys, 8, 3), Tiling(128, keys, 8, 3, 256), Tiling(decode_rows, 64, 4, 3, 128))


def plan_launches(paging: Paging, card: Card, tilings: Tilings, kv_heads: int, group: int) -> list[Launch]:
    """For a step of decodes alone, the launches depend only on their number, so they can be captured in a graph."""
    decode = paging.query_tokens == 1
    programs = -(-paging.query_tokens * group // tilings.cached.rows) * kv_heads
    cached = ~decode & (programs <= card.multiprocessors) & (paging.starts >= 2 * tilings.cached.split_keys)
    splits = min(MAX_SPLITS, _CACHED_PROGRAMS * card.multiprocessors // max(1, int(programs[cached].sum())))
    cached &= splits > 1

    launches = []
    if (cold := ~decode & ~cached).any():
        launches.append(Launch(tilings.cold, _tiles(paging, cold, group, tilings.cold.rows), 1, tilings.cold.rows))
    if cached.any():
        rows = tilings.cached.rows
        launches.append(Launch(tilings.cached, _tiles(paging, cached, group, rows), splits, rows))
    if decode.any():
        tiles = _tiles(paging, decode, group, tilings.decode.rows)
        wanted = -(-_DECODE_PROGRAMS * card.multiprocessors // (len(tiles) * kv_heads))
        splits = min(MAX_SPLITS, max(_MIN_DECODE_SPLITS, wanted))
        launches.append(Launch(tilings.decode, tiles, splits, min(group, tilings.decode.rows)))
    return launches


def _tiles(paging: Paging, chosen: NDArray[np.bool_], group: int, rows: int) -> NDArray[np.int32]:
    pairs = paging.query_tokens * group
    counts = np.where(chosen, -(-pairs // rows), 0)
    chunks = np.arange(len(counts)).repeat(counts)
    first_pairs = (np.arange(len(chunks)) - (counts.cumsum() - counts)[chunks]) * rows
    # The tiles that read the most keys start first.
    order = np.argsort(-(paging.starts[chunks] + first_pairs // group), kind="stable")
    return np.stack([paging.first_tokens[chunks], pairs[chunks], first_pairs], axis=1)[order].astype(np.int32)
