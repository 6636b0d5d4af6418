"""Checks of a backend against attention written out naively, over ragged chunks and shuffled block tables.

Run as a program it runs the named checks on Triton and prints each failure, or null, as JSON. That takes a process
of its own, because TRITON_INTERPRET must be set before triton is imported.
"""

import json
import mmap
import random
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tests.support.tiny_models import write_tiny_model
from worker.engine.plan import Chunk, Plan, Sampling
from worker.kernels.paged import Batch, Paging, Rotation
from worker.kernels.tiling import Card
from worker.model.checkpoint import Checkpoint
from worker.model.config import read_config
from worker.model.graphs import Buckets, StepGraphs
from worker.model.kv_memory import KVMemory
from worker.model.loading import triton_backend, triton_draw
from worker.model.runner import ModelRunner
from worker.model.sampler import sample
from worker.model.self_check import check_draw, check_kernels
from worker.model.transformer import Transformer

CARD = Card(90, 6)  # so few multiprocessors make few splits, which the interpreter runs one by one
LAYERS, LAYER = 3, 1
# (cached tokens, new tokens): decodes and prefills, cold and cached, on both sides of block and tile edges.
RAGGED = [(0, 1), (0, 70), (63, 1), (64, 1), (130, 5), (17, 1), (31, 33), (200, 1), (0, 2), (140, 5), (16, 16), (0, 2)]


def naive_attention(queries, keys, values):
    """`queries` belong to the last tokens of the sequence."""
    queries, keys, values = (tensor.double().numpy() for tensor in (queries, keys, values))
    tokens, heads, head_dim = queries.shape
    attended = np.empty(queries.shape)
    for token, head in np.ndindex(tokens, heads):
        seen, kv_head = len(keys) - tokens + token + 1, head // (heads // keys.shape[1])
        weights = np.exp(keys[:seen, kv_head] @ queries[token, head] / np.sqrt(head_dim))
        attended[token, head] = weights @ values[:seen, kv_head] / weights.sum()
    return torch.from_numpy(attended)


def sparse_cache(shape, dtype):
    """A tensor that takes memory only where it is touched, however large."""
    memory = mmap.mmap(-1, int(np.prod(shape)) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def check_attention(
    backend, heads, kv_heads, head_dim, block_size, dtype=torch.float32, shapes=RAGGED, skip_elements=0
):
    torch.manual_seed(0)
    block_shape = (LAYERS, 2, block_size, kv_heads, head_dim)
    table_lengths = [(cached + new) // block_size + 1 for cached, new in shapes]
    first_block = -(-skip_elements // int(np.prod(block_shape)))
    cache = sparse_cache((first_block + sum(table_lengths), *block_shape), dtype)
    cache[first_block:] = torch.nan
    expected_cache = cache[first_block:].clone()
    free = random.Random(0).sample(range(first_block, len(cache)), sum(table_lengths))

    chunks, new_tokens, expected = [], [], []
    for (cached, new), table_length in zip(shapes, table_lengths, strict=True):
        table = [free.pop() for _ in range(table_length)]
        qkv = torch.randn(cached + new, heads + 2 * kv_heads, head_dim).to(dtype)
        queries, keys, values = qkv.split([heads, kv_heads, kv_heads], dim=1)
        for position, key_and_value in enumerate(torch.stack([keys, values], dim=1)):
            block, offset = table[position // block_size], position % block_size
            expected_cache[block - first_block, LAYER, :, offset] = key_and_value
            if position < cached:
                cache[block, LAYER, :, offset] = key_and_value
        chunks.append(Chunk([0] * new, cached, table, None))
        new_tokens.append(qkv[cached:])
        expected.append(naive_attention(queries[cached:], keys, values))

    qkv, paging = torch.cat(new_tokens), Paging(chunks, block_size)
    attention = backend(cache, paging, Batch.upload(paging, cache.device), heads)
    unturned = Rotation(qkv.new_ones(len(qkv), 1, head_dim), qkv.new_zeros(len(qkv), 1, head_dim))
    queries = attention.write(LAYER, qkv, unturned, None)
    torch.testing.assert_close(cache[first_block:], expected_cache, rtol=0, atol=0, equal_nan=True)
    tolerance = 1e-5 if dtype == torch.float32 else 3e-3
    torch.testing.assert_close(attention.attend(LAYER, queries).double(), torch.cat(expected), rtol=0, atol=tolerance)


def tiny_transformer(name, dtype=torch.float32):
    with tempfile.TemporaryDirectory() as folder:
        folder = write_tiny_model(name, folder)
        return Transformer(read_config(folder), Checkpoint(folder, torch.device("cpu"), dtype))


def check_model(backend, buckets=None):
    """A cold prompt, one that reads its blocks in the same step, then decode beside a late prefill."""
    cases = json.loads((Path(__file__).parents[2] / "fixtures" / "greedy.json").read_text())["qwen3"]
    model = tiny_transformer("qwen3")
    memory = KVMemory(model, block_size=16, device_blocks=8)
    memory.device.fill_(torch.nan)
    graphs = buckets and StepGraphs(model, memory, backend, lambda run: run, buckets)
    runner = ModelRunner(model, memory, backend, graphs=graphs)

    # (case, block table, cached tokens, the step at which it arrives)
    requests = [(cases[3], [5, 2, 7, 0, 3], 0, 0), (cases[2], [5, 2, 6, 1], 32, 0), (cases[0], [4], 0, 1)]
    for step in range(4):
        chunks, expected = [], []
        for case, table, cached, arrival in requests:
            if step >= arrival:
                tokens = case["prompt"] + case["output"][: step - arrival]
                start = cached if step == arrival else len(tokens) - 1
                chunks.append(Chunk(tokens[start:], start, table, Sampling(temperature=0)))
                expected.append(case["output"][step - arrival])
        assert runner.run(Plan(chunks)) == expected


def attention_check(heads, kv_heads, head_dim, block_size, **options):
    return partial(check_attention, heads=heads, kv_heads=kv_heads, head_dim=head_dim, block_size=block_size, **options)


def check_against_torch(backend, name, dtype):
    check_kernels(tiny_transformer(name, dtype), backend, 16)


FEW = [(0, 35), (63, 1), (17, 5), (200, 1)]
QUICK_CHECKS = {
    "groups of 3": attention_check(3, 1, 64, 16, shapes=FEW),
    "a short query across a split": attention_check(2, 1, 16, 16, shapes=[(630, 20), (700, 1)]),
    "offsets past 2**31": attention_check(
        4, 2, 32, 16, dtype=torch.float16, shapes=[(70, 1), (20, 9)], skip_elements=2**31
    ),
}
CHECKS = QUICK_CHECKS | {
    "ragged": attention_check(6, 2, 64, 16),
    "no groups, block 4": attention_check(2, 2, 16, 4),
    "float16, head 128, block 32": attention_check(4, 1, 128, 32, dtype=torch.float16),
    "float16, head 64, long": attention_check(4, 1, 64, 16, dtype=torch.float16, shapes=[(1010, 40), (3000, 1)]),
    "no powers of two": attention_check(3, 3, 24, 6),
    "block larger than a tile": attention_check(2, 1, 8, 100),
    "group larger than a tile": attention_check(70, 1, 16, 16, shapes=[(20, 3), (5, 1)]),
    "a split after a row's position": attention_check(1, 1, 16, 16, shapes=[(760, 20)]),
    "only decode": attention_check(4, 2, 32, 16, shapes=[(40, 1), (33, 1), (62, 1)]),
    "only cold prefill": attention_check(4, 2, 32, 16, shapes=[(0, 33)]),
    "whole model": check_model,
    "fused kernels with head norms": partial(check_against_torch, name="qwen3", dtype=torch.float16),
    "fused kernels without": partial(check_against_torch, name="qwen2", dtype=torch.float32),
}


def check_draws(_, vocab_size, seeds):
    """Logits in steps of a half tie at every cut, and a grammar's mask leaves few of them."""
    kinds = [{"temperature": 0}, {}, {"min_p": 0.2}, {"top_k": 1}, {"top_k": 7}, {"top_p": 0.0}, {"top_p": 0.4}]
    kinds += [{"top_k": 9, "top_p": 0.6}, {"top_p": 0.9999999, "min_p": 0.01}, {"temperature": 1e30, "top_k": 3}]
    samplings = [Sampling(**{"temperature": 1.5, "seed": 2**64 - 1 - seed} | kind) for seed in seeds for kind in kinds]
    random = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(len(samplings), vocab_size, generator=random)).round() / 2
    logits[len(kinds) : 2 * len(kinds), 5:] = -torch.inf
    logits[-1, 3], logits[-2], logits[-3, 0] = torch.nan, -torch.inf, torch.inf
    positions = range(len(samplings))
    assert sample(logits, samplings, positions, triton_draw()).tolist() == sample(logits, samplings, positions).tolist()


QUICK_TRITON_CHECKS = QUICK_CHECKS | {"draws": partial(check_draws, vocab_size=50, seeds=range(3))}
TRITON_CHECKS = {
    **CHECKS,
    **QUICK_TRITON_CHECKS,
    "whole model, padded in static buffers": partial(check_model, buckets=Buckets((4,), (8, 80))),
    "draws over several tiles": partial(check_draws, vocab_size=4500, seeds=range(12)),
    "the start-up check of draws": lambda _: check_draw(tiny_transformer("qwen3", torch.float16), triton_draw()),
}


def main():
    torch.set_num_threads(1)
    failures = dict.fromkeys(sys.argv[1:])
    for name in failures:
        try:
            TRITON_CHECKS[name](triton_backend(CARD))
        except Exception:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main()
