"""The fused Triton kernels between a layer's matrix products. They compute in float32.

No argument that varies from step to step is specialised on, so no step waits for the compiler.
"""

import triton
import triton.language as tl


@triton.jit
def add_norm(update, residual, weight, normed, eps, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr):
    """One program per token."""
    columns = tl.arange(0, PADDED_SIZE)
    real = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    total = tl.load(update + offsets, mask=real, other=0.0).to(tl.float32)
    total += tl.load(residual + offsets, mask=real, other=0.0).to(tl.float32)
    stored = total.to(residual.dtype.element_ty)
    tl.store(residual + offsets, stored, mask=real)
    total = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / SIZE + eps)
    gains = tl.load(weight + columns, mask=real, other=0.0).to(tl.float32)
    tl.store(normed + offsets, (total * scale * gains).to(normed.dtype.element_ty), mask=real)


@triton.jit
def silu_gate(gate_up, product, SIZE: tl.constexpr, TILE: tl.constexpr):
    """One program per token and tile of columns."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    real = columns < SIZE
    gate = tl.load(gate_up + token * (2 * SIZE) + columns, mask=real, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * (2 * SIZE) + SIZE + columns, mask=real, other=0.0).to(tl.float32)
    tl.store(product + token * SIZE + columns, (gate * tl.sigmoid(gate) * up).to(product.dtype.element_ty), mask=real)


@triton.jit(do_not_specialize=["layer"])
def rope_write(
    qkv,
    queries,
    cos,
    sin,
    gains,
    cache,
    positions,
    table_starts,
    tables,
    layer,
    eps,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    NORM: tl.constexpr,
):
    """One program per token and KV head. Its rows are the group's query heads, the key, and the value."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    HALF: tl.constexpr = HEAD_DIM // 2
    ROW_SIZE: tl.constexpr = KV_HEADS * HEAD_DIM
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    rows = tl.arange(0, PADDED_ROWS)[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    in_head = dims < HALF
    real = (rows < GROUP + 2) & in_head
    turned = (rows <= GROUP) & in_head
    heads = tl.where(rows < GROUP, kv_head * GROUP + rows, HEADS + (rows - GROUP) * KV_HEADS + kv_head)
    columns = heads * HEAD_DIM + dims

    source = qkv + token * (HEADS * HEAD_DIM + 2 * ROW_SIZE) + columns
    raw_low = tl.load(source, mask=real, other=0.0).to(tl.float32)
    raw_high = tl.load(source + HALF, mask=real, other=0.0).to(tl.float32)
    low = raw_low
    high = raw_high
    if NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / HEAD_DIM + eps)[:, None]
        low = low * scale * tl.load(gains + columns, mask=turned, other=0.0).to(tl.float32)
        high = high * scale * tl.load(gains + columns + HALF, mask=turned, other=0.0).to(tl.float32)
    cosines = tl.load(cos + token * HEAD_DIM + HALF + dims, mask=in_head, other=0.0).to(tl.float32)
    sines = tl.load(sin + token * HEAD_DIM + HALF + dims, mask=in_head, other=0.0).to(tl.float32)
    new_low = tl.where(turned, low * cosines - high * sines, raw_low).to(cache.dtype.element_ty)
    new_high = tl.where(turned, high * cosines + low * sines, raw_high).to(cache.dtype.element_ty)

    query = queries + token * (HEADS * HEAD_DIM) + columns
    tl.store(query, new_low, mask=(rows < GROUP) & in_head)
    tl.store(query + HALF, new_high, mask=(rows < GROUP) & in_head)

    position = tl.load(positions + token)
    if position >= 0:
        block = tl.load(tables + tl.load(table_starts + token) + position // BLOCK_SIZE).to(tl.int64)
        slots = (2 * layer + rows - GROUP) * BLOCK_SIZE + position % BLOCK_SIZE
        target = cache + block * BLOCK_STRIDE + (slots * ROW_SIZE + kv_head * HEAD_DIM + dims)
        tl.store(target, new_low, mask=real & (rows >= GROUP))
        tl.store(target + HALF, new_high, mask=real & (rows >= GROUP))
