"""What a GPU must get right before it serves: kernels and draws against torch's, graphs against eager steps."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ..engine.plan import Chunk, Sampling
from ..kernels.paged import Backend, Batch, Draw, Norm, Paging
from ..kernels.torch_kernels import TorchKernels
from .graphs import StepGraphs
from .kv_memory import KVMemory
from .rope import Rope
from .sampler import sample
from .transformer import Transformer

# (cached, new): cold prefills, a short query over a long prefix, and decodes with one split and with several.
_SHAPES = ((0, 150), (21, 3), (700, 37), (0, 1), (127, 1), (530, 1))
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # of a row's length
_LAYER = 1
_GRAPH_PROMPT_TOKENS = 40
_SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(temperature=2),
    Sampling(temperature=2, min_p=0.1),
    Sampling(temperature=2, top_k=20),
    Sampling(temperature=2, top_p=0.3),
    Sampling(temperature=2, top_k=50, top_p=0.5),
)
_DRAWS = 4  # of each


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
    rotation = Rope(config, cache.device).at(batch.positions, cache.dtype)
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


def check_draw(model: Transformer, draw: Draw) -> None:
    """Equal seeds give equal tokens. The logits are rounded as the model's are, which makes ties."""
    samplings = [replace(each, seed=seed) for seed, each in enumerate(_SAMPLINGS * _DRAWS)]
    noise = torch.randn(len(samplings), model.config.vocab_size, generator=torch.Generator().manual_seed(0))
    logits, positions = (3 * noise).to(model.dtype).float(), range(len(samplings))
    logits[-1, -1] = torch.nan
    actual = sample(logits.to(model.device), samplings, positions, draw).cpu()
    if wrong := int((actual != sample(logits, samplings, positions)).sum()):
        raise MismatchError(f"{wrong} of {len(samplings)} draws gave another token")


def check_graphs(model: Transformer, memory: KVMemory, backend: Backend, graphs: StepGraphs) -> None:
    """Replays each graph on as few rows as it is ever given. Overwrites the first blocks of the cache."""
    size, random = memory.block_size, np.random.default_rng(0)
    count = min(_GRAPH_PROMPT_TOKENS, len(memory.device) * size, model.config.max_context_tokens)
    table = list(range(-(-count // size)))[::-1]

    def eager(chunks: list[Chunk]) -> Tensor:
        paging = Paging(chunks, size)
        batch = Batch.upload(paging, model.device)
        return model.forward(batch, backend(memory.device, paging, batch, model.config.heads))

    eager([Chunk(random.integers(model.config.vocab_size, size=count).tolist(), 0, table, None)])
    kinds = [(graphs.buckets.decode, 0), (graphs.buckets.mixed if count >= 4 else (), count // 2)]
    for buckets, most_new in kinds:
        for smaller, bucket in zip((2 if most_new else 0, *buckets), buckets, strict=False):
            # Rows replace tokens of that one prompt. Those at one position agree on the token, and so on its KV.
            tokens = random.integers(model.config.vocab_size, size=count).tolist()
            new = min(most_new, smaller)
            places = random.integers(count - new, size=smaller + 1 - new).tolist()
            chunks = [Chunk([tokens[at]], at, table, None) for at in places]
            chunks += [Chunk(tokens[-new:], count - new, table, None)] if new else []
            paging = Paging(chunks, size)
            graph = graphs.find(paging)
            assert graph is not None
            graph.load(paging)
            actual = graph.replay()[: smaller + 1].clone()
            # Filled up with copies, the eager step has the graph's shapes, and so rounds as it does.
            expected = eager(chunks + chunks[:1] * (bucket - smaller - 1))[: smaller + 1]
            _compare(f"the {'mixed ' if new else ''}graph of {bucket} rows", actual, expected, model.dtype)


def _compare(name: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    actual, expected = actual.cpu().float(), expected.cpu().float()
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max().item()
    if not error <= _TOLERANCES[dtype]:  # NaN fails too
        raise MismatchError(f"{name} is off by {error:.2g} of its size, where {_TOLERANCES[dtype]:g} is allowed")
