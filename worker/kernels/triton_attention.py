"""Paged attention in Triton: one kernel, tiled differently for cold prefill, a cached prefix and decode.

A tile is `TILE_ROWS` of a chunk's (token, head in the group) pairs, so the query heads of a KV head share its loads.
`tiling.Launch` describes the tables of tiles and splits. They are read from the device, so a captured launch serves any
contexts. Block numbers widen to int64 before they become offsets.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["layer"])
def attend(
    queries,
    attended,
    parts,
    part_scores,
    cache,
    positions,
    table_starts,
    tables,
    splits,
    layer,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PART_ROWS: tl.constexpr,
    IN_PARTS: tl.constexpr,
):
    """One program per split and KV head. With `IN_PARTS`, `merge_parts` must follow."""
    ROW_SIZE: tl.constexpr = KV_HEADS * HEAD_DIM
    kv_head = tl.program_id(0) % KV_HEADS
    first_token, first_pair, last_pair, first_key_tile, end = _read_row(splits, KV_HEADS, TILE_ROWS)
    begin = first_key_tile * TILE_KEYS
    if begin >= end:
        return

    start = tl.load(positions + first_token)
    rows = tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    pairs = tl.minimum(first_pair + rows, last_pair)
    offsets = _head_offsets(first_token, pairs, kv_head, KV_HEADS, GROUP, HEAD_DIM)[:, None] + dims
    query_tile = _load_heads(queries + offsets, dims, HEAD_DIM)
    keys = cache + (2 * layer * BLOCK_SIZE * ROW_SIZE + kv_head * HEAD_DIM)
    table = tables + tl.load(table_starts + first_token)

    # A finite floor, because a split may lie wholly after a row's position.
    peak = tl.full([TILE_ROWS], -1e30, tl.float32)
    mass = tl.zeros([TILE_ROWS], tl.float32)
    total = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    seen_by_all = tl.maximum(begin, tl.minimum(end, start + first_pair // GROUP + 1) // TILE_KEYS * TILE_KEYS)
    for masked in tl.static_range(2):
        peak, mass, total = _attend_keys(
            query_tile, start + pairs // GROUP, peak, mass, total, keys, table,
            seen_by_all if masked else begin, end if masked else seen_by_all,
            ROW_SIZE, HEAD_DIM, BLOCK_SIZE, BLOCK_STRIDE, TILE_KEYS, masked,
        )  # fmt: skip

    mass = tl.maximum(mass, 1e-30)
    result = total * (1.0 / mass)[:, None]
    real = first_pair + rows <= last_pair
    if IN_PARTS:
        part = tl.program_id(0).to(tl.int64) * PART_ROWS + rows
        tl.store(part_scores + part, peak + tl.log2(mass), mask=real)
        tl.store(parts + part[:, None] * PADDED_DIM + dims, result, mask=real[:, None])
    else:
        tl.store(attended + offsets, result.to(attended.dtype.element_ty), mask=real[:, None] & (dims < HEAD_DIM))


@triton.jit
def merge_parts(
    attended,
    parts,
    part_scores,
    tiles,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PART_ROWS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """One program per tile, KV head and row."""
    ROUND: tl.constexpr = 8
    STRIDE: tl.constexpr = KV_HEADS * PART_ROWS  # from a row's part in one split to its part in the next
    kv_head = tl.program_id(0) % KV_HEADS
    first_token, first_pair, last_pair, first_split, count = _read_row(tiles, KV_HEADS, TILE_ROWS)
    pair = first_pair + tl.program_id(1)
    if pair > last_pair:
        return
    first_part = first_split.to(tl.int64) * STRIDE + kv_head * PART_ROWS + tl.program_id(1)
    every = tl.arange(0, MAX_SPLITS)
    scores = tl.load(part_scores + first_part + every * STRIDE, mask=every < count, other=-1e30)
    peak = tl.max(scores)

    dims = tl.arange(0, PADDED_DIM)
    total = tl.zeros([ROUND, PADDED_DIM], tl.float32)
    for first in range(0, count, ROUND):
        some = first + tl.arange(0, ROUND)
        part = first_part + some * STRIDE
        weights = tl.exp2(tl.load(part_scores + part, mask=some < count, other=-1e30) - peak)
        pointers = parts + part[:, None] * PADDED_DIM + dims[None, :]
        total += weights[:, None] * tl.load(pointers, mask=(some < count)[:, None], other=0.0)
    result = tl.sum(total, axis=0) / tl.sum(tl.exp2(scores - peak))
    offset = _head_offsets(first_token, pair, kv_head, KV_HEADS, GROUP, HEAD_DIM)
    tl.store(attended + offset + dims, result.to(attended.dtype.element_ty), mask=dims < HEAD_DIM)


@triton.jit
def _read_row(table, KV_HEADS: tl.constexpr, TILE_ROWS: tl.constexpr):
    """The chunk's first token, the tile's first and last pairs, and the row's last two columns."""
    row = table + tl.program_id(0) // KV_HEADS * 5
    first_pair = tl.load(row + 2)
    last_pair = tl.minimum(first_pair + TILE_ROWS, tl.load(row + 1)) - 1
    return tl.load(row), first_pair, last_pair, tl.load(row + 3), tl.load(row + 4)


@triton.jit
def _head_offsets(first_token, pairs, kv_head, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr):
    return (((first_token + pairs // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP) * HEAD_DIM


@triton.jit
def _load_heads(pointers, dims, HEAD_DIM: tl.constexpr):
    if dims.shape[1] == HEAD_DIM:  # noqa: SIM108
        heads = tl.load(pointers)
    else:
        heads = tl.load(pointers, mask=dims < HEAD_DIM, other=0.0)
    return heads


@triton.jit
def _attend_keys(
    queries,
    positions,
    peak,
    mass,
    total,
    keys,
    table,
    begin,
    end,
    ROW_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Carries an online softmax over the keys from `begin` to `end`. Unless `MASKED`, every query sees all of them.

    Each key looks up its own block, so the tile's size and the block size are independent.
    """
    LOG2_SCALE: tl.constexpr = 1.4426950408889634 * HEAD_DIM**-0.5
    dims = tl.arange(0, queries.shape[1])[None, :]
    for first_key in range(begin, end, TILE_KEYS):
        key_positions = first_key + tl.arange(0, TILE_KEYS)
        read = key_positions
        if MASKED:  # past the end it reads the last key again, since an unwritten slot may hold NaN
            read = tl.minimum(key_positions, end - 1)
        blocks = tl.load(table + read // BLOCK_SIZE).to(tl.int64)
        pointers = keys + (blocks * BLOCK_STRIDE + read % BLOCK_SIZE * ROW_SIZE)[:, None] + dims
        # "ieee" keeps float32 from being rounded to TF32; half types use the tensor cores regardless.
        scores = tl.dot(queries, tl.trans(_load_heads(pointers, dims, HEAD_DIM)), input_precision="ieee")
        if MASKED:
            scores = tl.where(key_positions[None, :] <= positions[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * LOG2_SCALE)
        weights = tl.exp2(scores * LOG2_SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, axis=1)
        values = _load_heads(pointers + BLOCK_SIZE * ROW_SIZE, dims, HEAD_DIM)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, mass, total
