"""The rows of `make gpu-check`'s table: each measures one thing beside a yardstick taken on the same card."""

import statistics
import time
import warnings
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import Chunk, Plan, Sampling
from worker.engine.scheduler import Limits
from worker.kernels.paged import Batch, Paging
from worker.kernels.tiling import choose_tilings
from worker.model.sampler import sample

BLOCK_SIZE = 16
GREEDY = Sampling(temperature=0)


class Row(NamedTuple):
    name: str
    ratio: float
    of: str
    target: float | None
    at_least: bool
    seconds: float

    @property
    def met(self):
        if self.target is None:
            return True
        return self.ratio >= self.target if self.at_least else self.ratio <= self.target


def blocks_for(tokens):
    return -(-tokens // BLOCK_SIZE)


class Bench:
    def __init__(self, scale, device):
        self.scale, self.config, self.device, self.dtype = scale, scale.config, device, scale.dtype
        source = self.noise(scale.copy_elements)
        target = torch.empty_like(source)
        self.bytes_per_s = 2 * source.nbytes / self.seconds(lambda: target.copy_(source))
        square = self.noise(scale.matmul_size, scale.matmul_size)
        self.flops_per_s = 2 * scale.matmul_size**3 / self.seconds(lambda: square @ square.T)

    def noise(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def seconds(self, call, calls=10):
        """The median of several rounds, after one call that compiles and warms."""
        synchronize, rounds = torch.get_device_module(self.device).synchronize, []
        calls = calls if self.scale.rounds > 1 else 1
        call()
        for _ in range(self.scale.rounds):
            synchronize()
            started_s = time.perf_counter()
            for _ in range(calls):
                call()
            synchronize()
            rounds.append((time.perf_counter() - started_s) / calls)
        return statistics.median(rounds)

    def _attention(self, backend, sequences, cached, new):
        """Our attention over shuffled blocks, and the first sequence's queries, keys and values laid out for SDPA."""
        config, blocks = self.config, blocks_for(cached + new)
        cache = self.noise(sequences * blocks, 1, 2, BLOCK_SIZE, config.kv_heads, config.head_dim)
        tables = torch.randperm(len(cache)).view(sequences, blocks).tolist()
        paging = Paging([Chunk([0] * new, cached, table, None) for table in tables], BLOCK_SIZE)
        kernels = backend(cache, paging, Batch.upload(paging, self.device), config.heads)
        queries = self.noise(sequences * new, config.heads, config.head_dim)
        keys, values = (cache[tables[0], 0, half].flatten(0, 1)[: cached + new] for half in range(2))
        contiguous = [each.transpose(0, 1)[None].contiguous() for each in (queries[:new], keys, values)]

        # Without a mask SDPA lets every query see all keys, which is right for the last one.
        expected = scaled_dot_product_attention(*contiguous, is_causal=not cached, enable_gqa=True)[0].transpose(0, 1)
        compared = slice(new - 1 if cached else 0, new)
        actual, expected = kernels.attend(0, queries)[compared].float(), expected[compared].float()
        error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
        assert error < 0.04, f"attention of {new} tokens over {cached} is off by {error:.2g} of its size"
        return self.seconds(lambda: kernels.attend(0, queries)), cache.nbytes, contiguous

    def decode_attention(self, backend):
        sequences, tokens = self.scale.sequences, self.scale.prompt_tokens
        seconds, read_bytes, _ = self._attention(backend, sequences, tokens - 1, 1)
        name = f"decode attention, {sequences} sequences of {tokens:,} tokens"
        return Row(name, read_bytes / seconds / self.bytes_per_s, "of the copy bandwidth", 0.8, True, seconds)

    def prefill_attention(self, backend, cached, new):
        seconds, _, contiguous = self._attention(backend, 1, cached, new)
        theirs_s = []
        for choice in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
            with warnings.catch_warnings(action="ignore"), sdpa_kernel(choice):
                try:
                    theirs_s.append(
                        self.seconds(
                            lambda: scaled_dot_product_attention(*contiguous, is_causal=not cached, enable_gqa=True)
                        )
                    )
                except RuntimeError:  # this card or shape lacks it
                    continue
        name = f"prefill attention, {new:,} new over {cached:,} cached"
        return Row(name, min(theirs_s) / seconds, "of the fastest SDPA's speed", 0.8, True, seconds)

    def other_stages(self, backend, card, kind, sequences, cached, new):
        """Beside the shipped tiling of this kind, the same with 3 stages instead of 5, or 5 instead of 3."""
        config = self.config
        shipped = choose_tilings(card, config.heads // config.kv_heads, config.head_dim, self.dtype.itemsize)
        tiling = getattr(shipped, kind)
        stages = 3 if tiling.stages == 5 else 5
        other = replace(shipped, **{kind: replace(tiling, stages=stages)})
        shipped_s, other_s = (
            self._attention(partial(backend, tilings=each), sequences, cached, new)[0] for each in (shipped, other)
        )
        name = f"{kind} attention with {stages} stages"
        return Row(name, other_s / shipped_s, f"of the time with the shipped {tiling.stages}", None, False, other_s)

    def draws(self, draw, rows):
        logits = 3 * self.noise(rows, self.config.vocab_size).float()
        measured = []
        for name, options in (
            ("temperature 1", {}),
            ("top_p", {"top_p": 0.9}),
            ("both cuts", {"top_p": 0.9, "top_k": 20}),
        ):
            call = partial(sample, logits, [Sampling(seed=row, **options) for row in range(rows)], range(rows))
            seconds = self.seconds(partial(call, draw))
            ratio = seconds / self.seconds(call)
            measured.append(Row(f"{rows} draws, {name}", ratio, "of torch's time", 1, False, seconds))
        return measured

    def mixed_step(self, runner):
        """What a cache hit makes: a few new tokens beside decodes."""
        tokens, batch = self.scale.context_tokens, self.scale.batch // 2
        blocks = blocks_for(tokens)
        tables = [list(range(row * blocks, (row + 1) * blocks)) for row in range(batch + 1)]
        for table in tables:
            runner.run(Plan([Chunk(self.prompt(tokens), 0, table, None)]))
        decodes = [Chunk([0], tokens - 1, table, GREEDY) for table in tables]
        hit = Chunk(self.prompt(8), tokens - 8, tables[0], GREEDY)
        mixed_s, plain_s = (self.seconds(partial(runner.run, Plan(each))) for each in ([*decodes[1:], hit], decodes))
        name = f"a hit of 8 new tokens beside {batch} decodes"
        return Row(name, mixed_s / plain_s, "times a step of decodes", 1.25, False, mixed_s)

    def decode_step(self, runner, weight_bytes, batch):
        """Steps follow each other as in the step loop: each is launched before the last is read."""
        config = self.config
        blocks = min(blocks_for(self.scale.context_tokens), runner.device_blocks // batch)
        tokens = blocks * BLOCK_SIZE
        tables = [range(row * blocks, (row + 1) * blocks) for row in range(batch)]
        for table in tables:
            runner.run(Plan([Chunk(self.prompt(tokens), 0, table, None)]))
        waits = [runner.launch(Plan([Chunk([0], tokens - 1, table, GREEDY) for table in tables]))]
        plan = Plan([Chunk([0], tokens - 1, list(table), GREEDY, row) for row, table in enumerate(tables)])

        def step():
            waits.append(runner.launch(plan))
            waits.pop(0)()

        seconds = self.seconds(step, calls=30)
        kv_elements = batch * tokens * config.layers * 2 * config.kv_heads * config.head_dim
        read_bytes = weight_bytes + (kv_elements - config.vocab_size * config.hidden_size) * self.dtype.itemsize
        name = f"a whole decode step, batch {batch}, {tokens:,} tokens each"
        return Row(
            name, seconds * self.bytes_per_s / read_bytes, "times one read of weights and KV", 1.4, False, seconds
        )

    def prefill(self, runner):
        config, tokens = self.config, self.scale.prompt_tokens
        plan = Plan([Chunk(self.prompt(tokens), 0, range(blocks_for(tokens)), GREEDY)])
        seconds = self.seconds(lambda: runner.run(plan), calls=2)
        query_size = config.heads * config.head_dim
        before = config.hidden_size * (query_size + 2 * config.kv_heads * config.head_dim) + query_size * tokens
        after = config.hidden_size * (query_size + 3 * config.mlp_size)  # the last layer does this for one token
        flops = 2 * tokens * (config.layers * before + (config.layers - 1) * after)
        name = f"a whole prefill, {tokens:,} tokens"
        return Row(name, flops / seconds / self.flops_per_s, "of the matmul rate", 0.6, True, seconds)

    def hits(self, runner):
        """Through the engine, with a device that holds one prompt, so that the restore also offloads another."""
        tokens = self.scale.prefix_tokens
        pool = BlockPool(BLOCK_SIZE, blocks_for(tokens) + 1, runner.host_blocks, "lru")
        engine = Engine(runner, pool, Limits(runner.max_context_tokens, 8192))
        other, prompt = self.prompt(tokens + 8), self.prompt(tokens + 8)

        def first_token(prompt):
            started_s = time.perf_counter()
            generation = engine.generate(prompt, 1)
            return time.perf_counter() - started_s, generation.tokens

        try:
            (cold_s, _), _, (hit_s, hit) = (first_token(prompt) for _ in range(3))
            first_token(other)
            host_s, restored = first_token(prompt)
            assert engine.stats().host_hit_tokens == tokens, "the prompt did not come from the host tier"
            assert restored == hit, "the host tier changed the output"
        finally:
            engine.close()
        return [
            Row(f"a hit on {tokens:,} tokens", hit_s / cold_s, "of the cold time", 0.05, False, hit_s),
            Row("the same from the host tier", host_s / cold_s, "of the cold time", 0.2, False, host_s),
        ]

    def prompt(self, tokens):
        return torch.randint(self.config.vocab_size, (tokens,)).tolist()
