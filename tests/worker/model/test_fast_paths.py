"""The GPU's control flow, on a CPU: static buffers and padding, overlap, the copy stream and the self-check."""

import contextlib
import json
import queue
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import gpu_serving
from tests.support.stepper import Stepper, output
from tests.worker.kernels.attention_checks import tiny_transformer
from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import Sampling
from worker.engine.request import Request
from worker.engine.scheduler import Limits
from worker.kernels.torch_kernels import TorchKernels
from worker.model import kv_memory
from worker.model.graphs import Buckets
from worker.model.loading import FastPaths, Sizes, start_runner
from worker.protocol.errors import SetupError

CASES = json.loads((Path(__file__).parents[2] / "fixtures" / "greedy.json").read_text())["qwen3"]
BLOCK_SIZE = 8


class LateKernels(TorchKernels):
    """Like Triton's kernels once they are fixed, these follow the step that was loaded last, and skip its padding."""

    def __init__(self, cache, paging, batch, heads):
        super().__init__(cache, paging, batch, heads)
        self._given, self._real = (cache, batch, heads), len(paging.tokens)

    def fix(self, prefills):
        def load(paging):
            assert (paging.query_tokens > 1).sum() <= prefills
            cache, batch, heads = self._given
            self.__init__(cache, paging, batch, heads)

        return load

    def write(self, layer, qkv, rotation, head_norm):
        count, (_, batch, heads) = self._real, self._given
        assert (batch.positions >= 0).sum() == count
        queries = torch.full_like(qkv[:, :heads], torch.nan)
        if count:
            cut = type(rotation)(rotation.cos[:count], rotation.sin[:count])
            queries[:count] = super().write(layer, qkv[:count], cut, head_norm)
        return queries

    def attend(self, layer, queries):
        attended = torch.full_like(queries, torch.nan)
        if self._real:
            attended[: self._real] = super().attend(layer, queries[: self._real])
        return attended


class Recorder:
    """A capture whose replays all overwrite one output, as a graph's do."""

    def __init__(self):
        self.replayed = []

    def __call__(self, run):
        static = run()

        def replay():
            self.replayed.append(len(static))
            return static.copy_(run())

        return replay


def start(backend=lambda: LateKernels, capture=Recorder, draw=None, **sizes):
    sizes = Sizes(BLOCK_SIZE, **{"cache_tokens": 2048} | sizes)
    return start_runner(
        tiny_transformer("qwen3"), sizes, FastPaths(backend, capture, draw, Buckets((1, 2, 4), (8, 40))), threads=1
    )


@pytest.mark.parametrize("sizes", [{}, {"cache_tokens": 200, "host_cache_tokens": 2048}])
def test_overlapped_steps_in_graphs_give_transformers_output(sizes):
    recorder = Recorder()
    runner = start(capture=lambda: recorder, **sizes)
    assert (runner.compute.path, runner.compute.fallbacks) == ("graphs", ())
    recorder.replayed.clear()
    stepper = Stepper(block_size=BLOCK_SIZE, runner=runner, overlap=True, step_tokens=40)
    counts = [len(case["output"]) - 3 * index for index, case in enumerate(CASES)]
    requests = [stepper.add(case["prompt"], count) for case, count in zip(CASES, counts, strict=True)]
    stepper.drain()
    assert [output(each) for each in requests] == [c["output"][:n] for c, n in zip(CASES, counts, strict=True)]
    assert {1, 2, 40} <= set(recorder.replayed) and (sizes or 4 in recorder.replayed)


def test_the_step_loop_launches_ahead_and_penalties_count_the_token_in_flight(monkeypatch):
    runner, outputs, sources = start(), [], []
    launch, sampling = runner.launch, Sampling(0, frequency_penalty=2, logit_bias=((5, 12.0),))
    monkeypatch.setattr(runner, "launch", lambda plan: sources.extend(c.source for c in plan.chunks) or launch(plan))
    for runner.overlaps in (False, True):
        engine, delivered = Engine(runner, BlockPool(BLOCK_SIZE, 8), Limits(1000)), queue.SimpleQueue()
        engine.submit("id", [Request(engine.chain([5, 6, 7]), sampling=sampling, max_tokens=12)], delivered.put)
        outputs.append([delivered.get(timeout=30).token for _ in range(12)])
        engine.close()
    assert outputs[0] == outputs[1] and 3 < outputs[0].count(5) < 9
    assert sources == [-1] * 13 + [0] * 11


def spoiled(method, spoil):
    def wrong(self, *arguments):
        return spoil(getattr(LateKernels, method)(self, *arguments))

    return lambda: type("Spoiled", (LateKernels,), {method: wrong})


def fails():
    raise ImportError("no triton\nsecond line")


def frozen(run):
    static = run()
    return lambda: static


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (fails, "ImportError: no triton"),
        (spoiled("attend", lambda result: result.index_fill(0, torch.tensor(-1), 0)), "attention"),
        (spoiled("write", lambda result: result * 1.01), "RoPE"),
        (spoiled("gate", lambda result: result * torch.nan), "SiLU"),
        (spoiled("add_norm", torch.neg), "RMSNorm"),
    ],
)
def test_kernels_that_fail_their_check_stop_the_start(backend, cause):
    with pytest.raises(SetupError, match=f"{cause}.*--gpu-path torch"):
        start(backend)


def frozen_if_mixed(run):
    return frozen(run) if len(run()) == 40 else run


@pytest.mark.parametrize(
    ("options", "path", "cause"),
    [
        ({"capture": fails}, "triton", "CUDA graphs"),
        ({"capture": lambda: frozen}, "triton", "the graph of 1 rows"),
        ({"capture": lambda: frozen_if_mixed}, "triton", "the mixed graph of 40 rows"),
        ({"draw": lambda: lambda logits, *_: logits.argmax(1)}, "graphs", "the fused sampler"),
    ],
)
def test_a_part_that_fails_its_check_is_named_and_not_used(options, path, cause, caplog):
    runner = start(**options)
    [reason] = runner.compute.fallbacks
    assert runner.compute.path == path and cause in reason and "\n" not in reason
    assert [record.levelname for record in caplog.records if "FALLING BACK" in record.message] == ["ERROR"]
    case = CASES[2]
    assert output(Stepper(block_size=BLOCK_SIZE, runner=runner).run(case["prompt"], 8)) == case["output"][:8]


def test_a_spoiled_device_stops_the_start_and_names_the_way_out(monkeypatch):
    def synchronize():
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(torch.cpu, "synchronize", synchronize)
    with pytest.raises(SetupError, match="--gpu-path triton"):
        start(capture=fails)


@pytest.mark.parametrize(
    ("offloads", "restores", "awaited"), [([(0, 0)], [(1, 1)], 1), ([(2, 0)], [], 2), ([], [(0, 3)], 2)]
)
def test_copies_wait_for_the_step_in_flight_only_if_it_uses_their_blocks(monkeypatch, offloads, restores, awaited):
    steps, calls = [], []

    class Event:
        def record(self):
            steps.append(self)

        def wait(self, stream):
            calls.append(f"{stream} waits for step {steps.index(self) + 1}")

    @contextlib.contextmanager
    def on(stream):
        calls.append(f"on {stream}")
        yield
        calls.append("back")

    compute = SimpleNamespace(wait_stream=lambda stream: calls.append(f"compute waits for {stream}"))
    streams = SimpleNamespace(Stream=lambda: "copier", Event=Event, stream=on, current_stream=lambda: compute)
    monkeypatch.setattr(torch, "get_device_module", lambda device: streams)
    monkeypatch.setattr(kv_memory, "_copy_blocks", lambda source, target, moves: calls.append(moves))
    memory = kv_memory.KVMemory(tiny_transformer("qwen3"), BLOCK_SIZE, 4, 2)
    memory.note_step(np.array([0, 1]))
    memory.note_step(np.array([2, 3]))
    memory.move(offloads, restores)
    first, last = f"copier waits for step {awaited}", "compute waits for copier"
    assert calls == [first, "on copier", offloads, restores, "back", last]


@pytest.mark.parametrize("dropped_call", [None, 0, 1, 2])
def test_gpu_checks_comparison_of_bytes_sees_one_dropped_copy(monkeypatch, dropped_call):
    runner, copy, calls = start(host_cache_tokens=2048), kv_memory._copy_blocks, []
    monkeypatch.setattr(gpu_serving, "BLOCK_SIZE", BLOCK_SIZE)

    def dropping(source, target, moves):
        calls.extend([moves] if moves else [])
        copy(source, target, moves[1:] if len(calls) - 1 == dropped_call else moves)

    monkeypatch.setattr(kv_memory, "_copy_blocks", dropping)
    with contextlib.nullcontext() if dropped_call is None else pytest.raises(AssertionError, match="changed the KV"):
        gpu_serving.check_tier_copies(runner, list(range(3 if dropped_call is None else dropped_call, 400)))
