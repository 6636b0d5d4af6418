"""The CPU that the step loop spends on a step of 256 running requests, beyond the model.

The shipped loop, scheduler, runner, graph buffers and split planner run overlapped, as on a GPU, and outputs go to an
event loop.

Only the model is absent: its forward pass does nothing, and its logits are for a vocabulary of eight. The target is
for greedy steps: a random draw adds arithmetic that runs here on the same thread, and on a GPU is device work.
"""

import asyncio
import statistics
import time
from functools import partial
from itertools import pairwise

import torch
import uvloop
from msgspec.structs import replace

from benchmarks.gpu_check import SMALL
from tests.support.traffic import tokens
from tests.worker.kernels.test_tiling import H100
from worker.cache.blocks import TokenChain
from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import Sampling
from worker.engine.request import Request
from worker.engine.scheduler import Limits
from worker.kernels.triton_kernels import TritonKernels
from worker.model.graphs import Buckets, StepGraphs
from worker.model.kv_memory import KVMemory
from worker.model.runner import ModelRunner
from worker.server.mailbox import Mailbox

RUNNING, PROMPT_TOKENS, OUTPUT_TOKENS, BLOCK_SIZE = 256, 2000, 600, 16
BLOCKS = RUNNING * 200
RUNS, TARGET_S = 5, 1e-3


class NoModel:
    config = replace(SMALL, layers=1, head_dim=2, vocab_size=8)
    device, dtype = torch.device("cpu"), torch.float32
    weights_digest = 0

    def __init__(self):
        self.full_steps_s = []  # the step loop's CPU clock at each step that decodes for every request
        self._hidden = torch.zeros(RUNNING, self.config.vocab_size)

    def forward(self, batch, kernels, wanted=None):
        if wanted is None and len(batch.tokens) == RUNNING:
            self.full_steps_s.append(time.thread_time())
        return self._hidden if wanted is None else self._hidden[: len(wanted)]

    def logits(self, hidden):
        return hidden


# Plans the attention's splits for an H100. No kernel is launched, since the model never calls one.
KERNELS = partial(TritonKernels, H100)


async def seconds_per_step(sampling):
    model = NoModel()
    memory = KVMemory(model, BLOCK_SIZE, BLOCKS)
    graphs = StepGraphs(model, memory, KERNELS, lambda run: run, Buckets((RUNNING - 1, RUNNING), ()))
    runner = ModelRunner(model, memory, KERNELS, graphs=graphs, threads=1)
    runner.overlaps = True
    engine = Engine(runner, BlockPool(BLOCK_SIZE, BLOCKS), Limits(8192, 8192, RUNNING))
    chains = [TokenChain(tokens(seed, PROMPT_TOKENS + seed), BLOCK_SIZE) for seed in range(RUNNING)]
    requests = [Request(chain, sampling=replace(sampling), max_tokens=OUTPUT_TOKENS) for chain in chains]
    outputs = asyncio.Queue()
    engine.submit("id", requests, partial(Mailbox().post, asyncio.get_running_loop(), outputs))
    for _ in range(RUNNING * OUTPUT_TOKENS):
        if error := (await outputs.get()).error:
            raise error
    engine.close()
    assert len(model.full_steps_s) > OUTPUT_TOKENS / 2
    return statistics.mean(after - before for before, after in pairwise(model.full_steps_s))


def main():
    runs_s = [[uvloop.run(seconds_per_step(each)) for each in (Sampling(0), Sampling(0.7))] for _ in range(RUNS)]
    greedy_s, drawing_s = map(statistics.median, zip(*runs_s, strict=True))
    print("greedy runs, µs:", *(f"{each[0] * 1e6:.0f}" for each in runs_s))
    print(
        f"a step of {RUNNING} requests, beyond the model: {greedy_s * 1e6:.0f} µs of CPU "
        f"(target: under {TARGET_S * 1e6:.0f}); with the tensor operations of random draws, {drawing_s * 1e6:.0f} µs"
    )
    return greedy_s >= TARGET_S


if __name__ == "__main__":
    raise SystemExit(main())
