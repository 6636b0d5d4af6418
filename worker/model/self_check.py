"""What a GPU must get right before it serves: its kernels against torch's, and its graphs against eager steps."""

import numpy as np
import torch
from torch import Tensor

from ..engine.plan import Chunk
from ..kernels.paged import Backend, Batch, Norm, Paging
from ..kernels.torch_kernels import TorchKernels
from .graphs import DecodeGraphs
from .kv_memory import KVMemory
from .rope import rope_frequencies, rotation_at
from .transformer import Transformer

# (cached, new): cold prefills, a short query over a long prefix, and decodes with one split and with several.
_SHAPES = ((0, 150), (21, 3), (700, 37), (0, 1), (127, 1), (530, 1))
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # of a row's length
_LAYER = 1
_GRAPH_PROMPT_TOKENS = 40


class MismatchError(Exception):
    """A fast path disagrees with its reference."""


def check_kernels(model: Transformer, backend: Backend, block_size: int) -> None:
    """Runs every kernel in the model's shape and dtype, which also compiles it, beside float32 torch on the CPU."""
    config, random = model.config, torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(model.dtype)

    lengths = [-(-(cached + new) // block_size) for cached, new in _SHAPES]
    tables = torch.randperm(sum(lengths), generator=random).split(lengths)  # type: ignore[no-untyped-call]
    chunks = [Chunk([0] * new, at, table.tolist(), None) for (at, new), table in zip(_SHAPES, tables, strict=True)]
    paging = Paging(chunks, block_size)
    tokens, qk_heads = len(paging.tokens), config.heads + config.kv_heads
    inputs = {
        "cache": noise(sum(lengths), _LAYER + 1, 2, block_size, config.kv_heads, config.head_dim),
        "qkv": noise(tokens, qk_heads + config.kv_heads, config.head_dim),
        "head gains": 1 + noise(qk_heads, config.head_dim) / 4,
        "update": noise(len(chunks), config.hidden_size),
        "residual": noise(len(chunks), config.hidden_size),
        "gains": noise(config.hidden_size),
        "gate and up": noise(len(chunks), 2 * config.mlp_size),
    }
    expected = _run_kernels(model, TorchKernels, paging, {k: v.to(torch.float32, copy=True) for k, v in inputs.items()})
    # Blocks lie as far apart as in the real cache, since the kernels are compiled for that distance.
    spread = torch.zeros((sum(lengths), max(config.layers, _LAYER + 1), *inputs["cache"].shape[2:]), dtype=model.dtype)
    spread[:, : _LAYER + 1] = inputs["cache"]
    on_device = {name: tensor.to(model.device) for name, tensor in (inputs | {"cache": spread}).items()}
    for name, actual in _run_kernels(model, backend, paging, on_device).items():
        _compare(name, actual, expected[name], model.dtype)


def _run_kernels(model: Transformer, backend: Backend, paging: Paging, given: dict[str, Tensor]) -> dict[str, Tensor]:
    config, cache = model.config, given["cache"]
    batch = Batch.upload(paging, cache.device)
    kernels = backend(cache, paging, batch, config.heads)
    rotation = rotation_at(rope_frequencies(config).to(cache.device), batch.positions, cache.dtype)
    head_norm = Norm(given["head gains"], config.norm_eps) if config.qk_norm else None
    queries = kernels.write(_LAYER, given["qkv"], rotation, head_norm)
    return {
        "RoPE": queries,
        "the KV write": cache[:, : _LAYER + 1],
        "attention": kernels.attend(_LAYER, queries),
        "RMSNorm": kernels.add_norm(given["update"], given["residual"], Norm(given["gains"], config.norm_eps)),
        "the residual": given["residual"],
        "the SiLU gate": kernels.gate(given["gate and up"]),
    }


def check_graphs(model: Transformer, memory: KVMemory, backend: Backend, graphs: DecodeGraphs) -> None:
    """Replays each graph on as few rows as it is ever given. Overwrites the first blocks of the cache."""
    size, random = memory.block_size, np.random.default_rng(0)
    count = min(_GRAPH_PROMPT_TOKENS, len(memory.device) * size, model.config.max_context_tokens)
    table = list(range(-(-count // size)))[::-1]

    def eager(chunks: list[Chunk]) -> Tensor:
        paging = Paging(chunks, size)
        batch = Batch.upload(paging, model.device)
        return model.forward(batch, backend(memory.device, paging, batch, model.config.heads))

    eager([Chunk(random.integers(model.config.vocab_size, size=count).tolist(), 0, table, None)])
    for smaller, bucket in zip((0, *graphs.buckets), graphs.buckets, strict=False):
        # Rows replace tokens of that one prompt. Those at one position agree on the token, and so on its KV.
        tokens = random.integers(model.config.vocab_size, size=count).tolist()
        chunks = [Chunk([tokens[at]], at, table, None) for at in random.integers(count, size=smaller + 1).tolist()]
        actual = graphs.replay(graphs.load(Paging(chunks, size)))[: len(chunks)].clone()
        # Filled up with copies, the eager step has the graph's shapes, and so rounds as it does.
        expected = eager(chunks + chunks[:1] * (bucket - len(chunks)))[: len(chunks)]
        _compare(f"the graph of {bucket} rows", actual, expected, model.dtype)


def _compare(name: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    actual, expected = actual.cpu().float(), expected.cpu().float()
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max().item()
    if not error <= _TOLERANCES[dtype]:  # NaN fails too
        raise MismatchError(f"{name} is off by {error:.2g} of its size, where {_TOLERANCES[dtype]:g} is allowed")
