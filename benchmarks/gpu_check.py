"""Checks the GPU path on random weights in the shape of an 8B Llama, and measures it against its targets.

It needs no network, Redis, tokenizer or model files.
Without a GPU, or with --toy, it runs a toy model in Triton's interpreter, which shows that the program works and
measures nothing. Exit status 1 means a failed check, or a miss on an H100.
"""

import argparse
import os
import queue
import traceback
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace

from benchmarks.gpu_rows import BLOCK_SIZE, Bench, blocks_for
from benchmarks.gpu_serving import RandomWeights, check_checkpoint, check_tier_copies, mixed_load
from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import Chunk, History, Plan, Sampling
from worker.engine.request import Request
from worker.engine.scheduler import Limits
from worker.kernels.tiling import Card
from worker.model.config import ModelConfig
from worker.model.graphs import Buckets, CudaCapture
from worker.model.loading import FastPaths, Sizes, card_of, start_runner, triton_backend, triton_draw
from worker.model.self_check import check_kernels
from worker.model.transformer import Transformer

LLAMA_8B = ModelConfig(
    layers=32, hidden_size=4096, mlp_size=14336, heads=32, kv_heads=8, head_dim=128, vocab_size=128256,
    max_context_tokens=131072, norm_eps=1e-5, rope_theta=500000.0, rope_scaling=None, qkv_bias=False,
    output_bias=False, mlp_bias=False, qk_norm=False, tied_embeddings=False, checkpoint_dtype=None,
    eos_token_ids=frozenset(),
)  # fmt: skip
SMALL = replace(LLAMA_8B, layers=2, hidden_size=64, mlp_size=96, heads=2, kv_heads=1, head_dim=16, vocab_size=256)
EVERY_OPTION = Sampling(0.8, 0.9, 50, 7, 0.01, 0.5, 0.5, 1.2, ((3, 1.0),), 2)


class Scale(NamedTuple):
    config: ModelConfig
    dtype: torch.dtype
    rounds: int
    copy_elements: int
    matmul_size: int
    sequences: int
    prompt_tokens: int
    prefix_tokens: int
    query_tokens: int
    batch: int
    context_tokens: int
    output_tokens: int


FULL = Scale(LLAMA_8B, torch.bfloat16, 5, 1 << 29, 8192, 32, 8000, 32000, 256, 64, 1024, 48)
TOY = Scale(SMALL, torch.float16, 1, 1024, 32, 2, 40, 32, 4, 2, 16, 4)  # the interpreter's bfloat16 is wrong


def check_shape(backend, device, dtype, head_dim):
    config = replace(SMALL, heads=6, kv_heads=2, head_dim=head_dim, qk_norm=True)
    check_kernels(Transformer(config, RandomWeights(device, dtype)), backend, BLOCK_SIZE)


def check_path(runner):
    assert (runner.compute.path, runner.compute.fallbacks) == ("graphs", ()), runner.compute.fallbacks


def check_overlap(runner, prompt, count):
    outputs = []
    for runner.overlaps in (False, True):
        engine, delivered = Engine(runner, BlockPool(BLOCK_SIZE, 8), Limits(1000)), queue.SimpleQueue()
        engine.submit("check", [Request(engine.chain(prompt), sampling=EVERY_OPTION, max_tokens=count)], delivered.put)
        try:
            outputs.append([delivered.get(timeout=120).token for _ in range(count)])
        finally:
            engine.close()
    assert outputs[0] == outputs[1] and None not in outputs[0], outputs


def check_launch_never_waits(runner):
    history = History([1, 2, 3, 4], 3)
    prefill = Plan([Chunk([1, 2, 3], 0, [0], EVERY_OPTION, history=history)], offloads=[(1, 0)], restores=[(0, 2)])
    decode = Plan([Chunk([0], 3, [0], EVERY_OPTION, 0, history, b"\xff" * -(-runner.vocab_size // 8))])
    torch.cuda.set_sync_debug_mode("error")
    try:
        waits = [runner.launch(plan) for plan in (prefill, decode)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(wait().tokens[0] >= 0 for wait in waits)


class Report:
    """One failure stops neither the other checks nor the table."""

    def __init__(self):
        self.rows, self.failures = [], 0

    def attempt(self, name, call, *arguments):
        """Gives what the call returns, or None if it raised."""
        try:
            result = call(*arguments)
        except Exception:
            self.failures += 1
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
            return None
        print(f"ok      {name}", flush=True)
        return result

    def measure(self, name, call, *arguments):
        rows = self.attempt(name, call, *arguments) or []
        self.rows += rows if isinstance(rows, list) else [rows]

    def print_table(self, title, measured):
        print(f"\n| {title} | Time | Result | Target on an H100 | |\n|---|---|---|---|---|")
        for row in self.rows:
            figures = f"{row.seconds * 1e3:.2f} ms | {row.ratio:.3f}" if measured else "- | -"
            target = "" if row.target is None else f"{'at least' if row.at_least else 'at most'} {row.target}"
            verdict = ("met" if row.met else "missed") if measured and target else "-"
            print(f"| {row.name} | {figures} {row.of} | {target} | {verdict} |")


def check_kernels_alone(report, bench, card, backend):
    scale = bench.scale
    for dtype in (torch.float16, torch.bfloat16) if scale is FULL else ():
        for head_dim in (64, 128):
            name = f"kernels in {dtype}, head size {head_dim}"
            report.attempt(name, check_shape, backend, bench.device, dtype, head_dim)
    report.measure("decode attention against SDPA", bench.decode_attention, backend)
    for cached, new in ((0, scale.prompt_tokens), (scale.prefix_tokens, scale.query_tokens)):
        report.measure(f"{new} tokens over {cached} against SDPA", bench.prefill_attention, backend, cached, new)
    shapes = {
        "cold": (1, 0, scale.prompt_tokens),
        "cached": (1, scale.prefix_tokens, scale.query_tokens),
        "decode": (scale.sequences, scale.prompt_tokens - 1, 1),
    }
    for kind, shape in shapes.items() if card.capability == 90 else ():  # other cards lack the shared memory
        report.measure(f"{kind} attention with other stages", bench.other_stages, backend, card, kind, *shape)
    for rows in (1, 4 * scale.batch):
        report.measure(f"{rows} random draws", bench.draws, triton_draw(), rows)


def load_model(scale, device, fast):
    model = Transformer(scale.config, RandomWeights(device, scale.dtype))
    sizes = Sizes(BLOCK_SIZE, host_cache_tokens=2 * scale.prefix_tokens + 4 * BLOCK_SIZE)
    return start_runner(model, sizes, fast), model.weight_bytes


def check_model(report, bench, runner, weight_bytes):
    scale = bench.scale
    report.attempt("the start-up self-check of kernels, draws and graphs", check_path, runner)
    report.attempt("overlapped steps against plain ones", check_overlap, runner, bench.prompt(14), scale.output_tokens)
    if scale is FULL:
        report.attempt("a launch never waits for the device", check_launch_never_waits, runner)
    prompt = bench.prompt(min(scale.prompt_tokens, runner.device_blocks // 3 * BLOCK_SIZE))
    report.attempt("the bytes of copies between the tiers", check_tier_copies, runner, prompt)
    for batch in (1, scale.batch):
        report.measure(f"decode steps of {batch}", bench.decode_step, runner, weight_bytes, batch)
    report.measure("a prefill", bench.prefill, runner)
    if runner.device_blocks > 2 * scale.batch * blocks_for(scale.context_tokens):
        report.measure("a mixed step", bench.mixed_step, runner)
        report.measure("hits on both tiers", bench.hits, runner)
        report.measure("the server under mixed load", mixed_load, runner, scale)
    else:
        print(f"skipped hits and the server: this card has room for {runner.device_blocks * BLOCK_SIZE} tokens")


def run(scale, device, card, fast):
    report = Report()
    report.attempt("a checkpoint on disk, against the CPU", check_checkpoint, device)
    if bench := report.attempt("the card's copy and matmul rates", Bench, scale, device):
        check_kernels_alone(report, bench, card, fast.backend())
        if loaded := report.attempt("loading the model", load_model, scale, device, fast):
            check_model(report, bench, *loaded)
        if scale is FULL:
            print(f"\ncopy: {bench.bytes_per_s / 1e9:.0f} GB/s; matmul: {bench.flops_per_s / 1e12:.0f} TFLOP/s")
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="use the interpreter even if there is a GPU")
    torch.manual_seed(0)
    if parser.parse_args().toy or not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before triton is imported
        torch.set_num_threads(1)
        title = "NOT A MEASUREMENT: toy size, in Triton's interpreter, with graphs emulated"
        print(title, flush=True)
        scale, device, card = TOY, torch.device("cpu"), Card(90, 1)
        fast = FastPaths(partial(triton_backend, card), lambda: lambda step: step, triton_draw, Buckets((1, 2), (12,)))
    else:
        scale, device = FULL, torch.device("cuda", 0)
        title, card = torch.cuda.get_device_name(device), card_of(device)
        fast = FastPaths(partial(triton_backend, card), CudaCapture, triton_draw)
        if torch.cuda.get_device_capability(device) < (8, 0) or torch.cuda.mem_get_info(device)[0] < 20 * 2**30:
            parser.error(f"{title} is too small: this needs sm_80 or newer, and 20 GiB free")
    with torch.inference_mode():
        report = run(scale, device, card, fast)
    report.print_table(title, measured=scale is FULL)
    return bool(report.failures or ("H100" in title and not all(row.met for row in report.rows)))


if __name__ == "__main__":
    raise SystemExit(main())
