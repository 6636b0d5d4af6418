"""The Triton kernels: the KV write, and paged attention for prefill and for decode.

`key_rows` and `value_rows` are a layer's views from `paged.layer_rows`. Indices arrive as int64, so offsets into a
cache of more than 2**31 elements do not wrap; positions within one sequence are narrowed to int32. Every scalar
argument is fixed for a model, so no step ever waits for a new specialisation to compile.
"""

import triton
import triton.language as tl


@triton.jit
def write_kv(
    keys,
    values,
    key_rows,
    value_rows,
    slots,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    PADDED_ROW_SIZE: tl.constexpr,
):
    """One program per new token."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_ROW_SIZE)
    real = columns < ROW_SIZE
    targets = tl.load(slots + token) * ROW_SIZE + columns
    tl.store(key_rows + targets, tl.load(keys + token * KEY_STRIDE + columns, mask=real), mask=real)
    tl.store(value_rows + targets, tl.load(values + token * VALUE_STRIDE + columns, mask=real), mask=real)


@triton.jit
def attend_prefill(
    queries,
    attended,
    key_rows,
    value_rows,
    tables,
    tiles,
    QUERY_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """One program per tile and KV head. A tile is `TILE_ROWS` of a span's (token, head in the group) pairs.

    A row of `tiles` is the span's first token, start, query tokens and table start, then the tile's first pair.
    """
    tile = tiles + tl.program_id(0) * 5
    kv_head = tl.program_id(1)
    start = tl.load(tile + 1).to(tl.int32)
    query_tokens = tl.load(tile + 2).to(tl.int32)
    pairs = tl.load(tile + 4).to(tl.int32) + tl.arange(0, TILE_ROWS)

    offsets = tl.minimum(pairs // GROUP, query_tokens - 1)
    tokens = (tl.load(tile) + offsets)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    columns = (kv_head * GROUP + pairs % GROUP)[:, None] * HEAD_DIM + dims
    real = (pairs < query_tokens * GROUP)[:, None] & (dims < HEAD_DIM)

    result = _attend_pages(
        tl.load(queries + tokens * QUERY_STRIDE + columns, mask=real, other=0.0),
        start + offsets,
        key_rows + kv_head * HEAD_DIM,
        value_rows + kv_head * HEAD_DIM,
        tables + tl.load(tile + 3),
        KV_HEADS * HEAD_DIM,
        HEAD_DIM,
        BLOCK_SIZE,
        BLOCK_STRIDE,
        TILE_KEYS,
    )
    tl.store(attended + tokens * (KV_HEADS * GROUP * HEAD_DIM) + columns, result, mask=real)


@triton.jit
def attend_decode(
    queries,
    attended,
    key_rows,
    value_rows,
    tables,
    tiles,
    QUERY_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """One program per sequence and KV head. A tile is the heads of the group, for the sequence's one new token.

    A row of `tiles` is the token, its position and its table start.
    """
    tile = tiles + tl.program_id(0) * 3
    kv_head = tl.program_id(1)
    token = tl.load(tile)

    heads = tl.arange(0, TILE_ROWS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    columns = (kv_head * GROUP + heads) * HEAD_DIM + dims
    real = (heads < GROUP) & (dims < HEAD_DIM)

    result = _attend_pages(
        tl.load(queries + token * QUERY_STRIDE + columns, mask=real, other=0.0),
        tl.zeros([TILE_ROWS], tl.int32) + tl.load(tile + 1).to(tl.int32),
        key_rows + kv_head * HEAD_DIM,
        value_rows + kv_head * HEAD_DIM,
        tables + tl.load(tile + 2),
        KV_HEADS * HEAD_DIM,
        HEAD_DIM,
        BLOCK_SIZE,
        BLOCK_STRIDE,
        TILE_KEYS,
    )
    tl.store(attended + token * (KV_HEADS * GROUP * HEAD_DIM) + columns, result, mask=real)


@triton.jit
def _attend_pages(
    queries,
    positions,
    keys,
    values,
    table,
    ROW_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """Online softmax of a tile of queries over one KV head, each query up to its own position.

    Each key looks up its own block, so the tile's size and the block size are independent.
    """
    log2_scale: tl.constexpr = 1.4426950408889634 * HEAD_DIM**-0.5
    dims = tl.arange(0, queries.shape[1])[None, :]
    context_tokens = tl.max(positions) + 1
    peak = tl.full(positions.shape, float("-inf"), tl.float32)
    mass = tl.zeros(positions.shape, tl.float32)
    total = tl.zeros(queries.shape, tl.float32)

    for first_key in range(0, context_tokens, TILE_KEYS):
        key_positions = first_key + tl.arange(0, TILE_KEYS)
        written = key_positions < context_tokens
        blocks = tl.load(table + key_positions // BLOCK_SIZE, mask=written, other=0)
        offsets = (blocks * BLOCK_STRIDE + key_positions % BLOCK_SIZE * ROW_SIZE)[:, None] + dims
        real = written[:, None] & (dims < HEAD_DIM)
        key_tile = tl.load(keys + offsets, mask=real, other=0.0)
        value_tile = tl.load(values + offsets, mask=real, other=0.0)

        # "ieee" keeps float32 from being rounded to TF32; half types use the tensor cores regardless.
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * log2_scale
        scores = tl.where(key_positions[None, :] <= positions[:, None], scores, float("-inf"))
        # Every query sees key 0, so the peak is finite from the first round on.
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, axis=1)
        total = tl.dot(weights.to(value_tile.dtype), value_tile, total * decay[:, None], input_precision="ieee")
        peak = new_peak

    return (total / mass[:, None]).to(queries.dtype)
