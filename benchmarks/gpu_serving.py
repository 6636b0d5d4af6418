"""The checks of `make gpu-check` that go beyond one step: the host tier, a checkpoint on disk, and the server."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import torch
from aiohttp.test_utils import TestServer
from safetensors.torch import save_file

from benchmarks.gpu_rows import BLOCK_SIZE, GREEDY, Row, blocks_for
from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import Chunk, Plan
from worker.engine.scheduler import Limits
from worker.model.config import read_config
from worker.model.loading import load_runner
from worker.model.transformer import Transformer
from worker.net.http import new_app
from worker.net.secret_files import Secret
from worker.protocol.feed import Tier
from worker.protocol.hashing import pack_tokens
from worker.server.api_key import KeyRule
from worker.server.inference_routes import InferenceRoutes
from worker.server.peer_copies import PeerCopies
from worker.server.served import ServedModel

CHECKPOINT = {
    "model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 1024,
}  # fmt: skip
OPTIONS = [{"temperature": 0}, {}, {"top_p": 0.9, "top_k": 20}, {"repetition_penalty": 1.1, "logprobs": 2}]


class RandomWeights:
    def __init__(self, device, dtype, kept=None):
        self.device, self.dtype, self.loaded_bytes, self.digest, self._kept = device, dtype, 0, 0, kept

    def load(self, name, *shape):
        weight = torch.randn(shape, device=self.device, dtype=self.dtype)
        self.loaded_bytes += weight.nbytes
        if self._kept is not None:
            self._kept[name] = weight
        return weight.mul_(shape[1] ** -0.5) if len(shape) == 2 else weight.mul_(0.1).add_(1)


def check_tier_copies(runner, prompt):
    """Compares the KV's bytes. Nothing waits between launches, so each copy is queued while a step is in flight."""
    count = len(prompt) // BLOCK_SIZE
    prompt, rng = prompt[: count * BLOCK_SIZE], random.Random(0)
    device, host = rng.sample(range(3 * count), 3 * count), rng.sample(range(2 * count), 2 * count)
    source, restored, other = device[:count], device[count : 2 * count], device[2 * count :]

    def launch(tokens, blocks, offloads=(), restores=()):
        chunks = [Chunk(tokens, 0, blocks, None)] if tokens else []
        runner.launch(Plan(chunks, list(offloads), list(restores)))

    def read(tier, slots):
        return runner.read_blocks([(tier, slot) for slot in slots])

    launch(prompt, source)
    launch([], [], offloads=zip(source, host[:count], strict=True))
    launch([], [], restores=zip(host[:count], restored, strict=True))
    expected = read(Tier.DEVICE, source)
    assert len(set(expected)) == count, "the blocks do not differ, so this check could not fail"
    assert read(Tier.HOST, host[:count]) == expected, "an offload behind the step that wrote it changed the KV"
    assert read(Tier.DEVICE, restored) == expected, "a restore changed the KV"
    launch(prompt[::-1], other)
    launch(prompt[::-1], source, offloads=zip(source, host[count:], strict=True))
    assert read(Tier.HOST, host[count:]) == expected, "an offload before its blocks were overwritten changed the KV"


def check_checkpoint(device):
    """Loads one folder as the worker does, on the device and on the CPU, and compares a prompt's KV."""
    with tempfile.TemporaryDirectory() as name:
        folder, weights = Path(name), {}
        (folder / "config.json").write_text(json.dumps(CHECKPOINT))
        Transformer(read_config(folder), RandomWeights(torch.device("cpu"), torch.bfloat16, weights))
        save_file(weights, folder / "model.safetensors")
        runners = [load_runner(folder, device=each, cache_tokens=1024) for each in (str(device), "cpu")]
    assert not runners[0].compute.fallbacks, runners[0].compute.fallbacks
    values = []
    for runner in runners:
        runner.run(Plan([Chunk(list(range(4 * BLOCK_SIZE)), 0, range(4), GREEDY)]))
        blocks = bytearray().join(runner.read_blocks([(Tier.DEVICE, slot) for slot in range(4)]))
        values.append(torch.frombuffer(blocks, dtype=getattr(torch, runner.compute.dtype)).float())
    error = ((values[0] - values[1]).norm() / values[1].norm()).item()
    assert error < 0.04, f"the KV is off by {error:.2g} of its size"


class TokenIdsOnly:
    """In a renderer's place, since random weights have no tokenizer. Each token reads as one letter."""

    eos_token_id = None
    tokenizer = SimpleNamespace(
        special_ids=frozenset(), has_token=lambda _: True, token_bytes=lambda *_, **__: b"x", token_id=lambda _: None
    )

    def completion(self, body):
        return [SimpleNamespace(tokens=pack_tokens(body["prompt"]))]


def mixed_load(runner, scale):
    """The worker's routes and engine, over loopback: each client sends a cold prompt and then two turns that hit."""
    capacity_blocks = min(runner.device_blocks, 2 * scale.batch * blocks_for(2 * scale.context_tokens))
    engine = Engine(runner, BlockPool(BLOCK_SIZE, capacity_blocks), Limits(runner.max_context_tokens, 8192))
    try:
        started_s = time.perf_counter()
        turns = asyncio.run(_serve(engine, scale))
        seconds = time.perf_counter() - started_s
    finally:
        engine.close()
    gaps_s = sorted(after - before for times_s in turns for before, after in pairwise(times_s))
    name = f"the server, {scale.batch} clients"
    return [
        Row(name, len(turns) * scale.output_tokens / seconds, "output tokens a second", None, True, seconds),
        Row(
            "its p99 time between tokens",
            gaps_s[len(gaps_s) * 99 // 100] / statistics.median(gaps_s),
            "times the median",
            None,
            False,
            gaps_s[len(gaps_s) * 99 // 100],
        ),
    ]


async def _serve(engine, scale):
    app, model = new_app(), ServedModel(engine, TokenIdsOnly(), ("m",))
    app.add_routes(InferenceRoutes(model, PeerCopies(engine, "127.0.0.1", Secret())).routes(KeyRule(Secret())))
    async with TestServer(app) as server, aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(600)) as session:
        url = server.make_url("/v1/completions")
        clients = await asyncio.gather(*(_converse(session, url, number, scale) for number in range(scale.batch)))
    return [times_s for turns in clients for times_s in turns]


async def _converse(session, url, number, scale):
    rng, prompt, turns = random.Random(number), [], []
    await asyncio.sleep(0.02 * number)
    for new_tokens in (scale.context_tokens, scale.query_tokens, 3):
        known_tokens = len(prompt)
        prompt = prompt + rng.choices(range(scale.config.vocab_size), k=new_tokens)
        body = {"prompt": prompt, "max_tokens": scale.output_tokens, "stream": True, **OPTIONS[number % len(OPTIONS)]}
        async with session.post(url, json=body, raise_for_status=True) as reply:
            times_s = [time.perf_counter() async for line in reply.content if b'"choices"' in line]
            hit_tokens = int(reply.headers["x-warmroute-cached-tokens"])
        assert len(times_s) == scale.output_tokens, f"a stream had {len(times_s)} of {scale.output_tokens} tokens"
        assert hit_tokens == known_tokens // BLOCK_SIZE * BLOCK_SIZE, f"a turn hit {hit_tokens} of {known_tokens}"
        turns.append(times_s)
    return turns
