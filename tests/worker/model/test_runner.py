"""The runner gives transformers' greedy output, however a plan arranges the work."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import TINY_MODELS, VOCAB_SIZE, write_tiny_model
from worker.engine.plan import NO_TOKEN, Chunk, Plan, Sampling
from worker.model.loading import load_runner
from worker.model.transformer import Transformer

CASES = json.loads((Path(__file__).parents[2] / "fixtures" / "greedy.json").read_text())
GREEDY = Sampling(temperature=0)
CACHE_TOKENS = 2048


class Request:
    def __init__(self, case, block_ids, sampling=GREEDY):
        self.case = case
        self.tokens = list(case["prompt"])
        self.block_ids = block_ids
        self.sampling = sampling
        self.computed = 0

    @property
    def output(self):
        return self.tokens[len(self.case["prompt"]) :]

    def next_chunk(self, limit):
        start, self.computed = self.computed, min(self.computed + limit, len(self.tokens))
        sampling = self.sampling if self.computed == len(self.tokens) else None
        return Chunk(self.tokens[start : self.computed], start, self.block_ids, sampling)


class Bench:
    """A runner whose blocks are handed out in a shuffled order."""

    def __init__(self, folder, block_size=16, **options):
        self.block_size = block_size
        self.runner = load_runner(
            folder, device="cpu", block_size=block_size, cache_tokens=CACHE_TOKENS, threads=1, **options
        )
        self.free = random.Random(0).sample(range(self.runner.device_blocks), self.runner.device_blocks)

    def request(self, case, sampling=GREEDY):
        blocks = -(-(len(case["prompt"]) + len(case["output"])) // self.block_size)
        return Request(case, [self.free.pop() for _ in range(blocks)], sampling)

    def share_prefix(self, owner, request):
        """Let `request` start after the full blocks that it has in common with `owner`."""
        pairs = zip(owner.tokens, request.tokens[:-1], strict=False)
        common = next((index for index, (a, b) in enumerate(pairs) if a != b), len(request.tokens) - 1)
        blocks = common // self.block_size
        request.block_ids[:blocks] = owner.block_ids[:blocks]
        request.computed = blocks * self.block_size

    def step(self, requests, limit=CACHE_TOKENS, **moves):
        chunks = [request.next_chunk(limit) for request in requests]
        sampling = [request for request, chunk in zip(requests, chunks, strict=True) if chunk.sampling]
        for request, token in zip(sampling, self.runner.run(Plan(chunks, **moves)), strict=True):
            request.tokens.append(token)

    def finish(self, requests, limit=CACHE_TOKENS):
        while running := [request for request in requests if len(request.output) < len(request.case["output"])]:
            self.step(running, limit)
        return [request.output for request in requests]

    def generate(self, cases, limit=CACHE_TOKENS):
        return self.finish([self.request(case) for case in cases], limit)


def outputs(cases):
    return [case["output"] for case in cases]


@pytest.fixture(autouse=True)
def fresh_memory_holds_nan():
    """In this mode `torch.empty` fills with NaN, so any read of a slot that was never written spoils the output."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=TINY_MODELS)
def tiny(request, tmp_path):
    return write_tiny_model(request.param, tmp_path), CASES[request.param]


def test_cold_prompts_one_at_a_time(tiny):
    folder, cases = tiny
    bench = Bench(folder)
    assert [bench.generate([case])[0] for case in cases] == outputs(cases)


@pytest.mark.parametrize("block_size", [1, 4, 6, 16, 32])
def test_chunked_prefill_batched_with_decode(tiny, block_size):
    folder, cases = tiny
    assert Bench(folder, block_size).generate(cases, limit=13) == outputs(cases)


@pytest.mark.parametrize("block_size", [4, 6, 32])
def test_a_chunk_reads_blocks_that_the_same_plan_fills(tiny, block_size):
    folder, cases = tiny
    bench = Bench(folder, block_size)
    cases = sorted(cases, key=lambda case: -len(case["prompt"]))
    owner, *others = requests = [bench.request(case) for case in cases]
    for request in others:
        bench.share_prefix(owner, request)
    assert sum(request.computed >= 32 for request in others) == 3
    assert bench.finish(requests) == outputs(cases)


def test_two_requests_swap_blocks_through_the_host_tier_in_one_plan(tiny):
    folder, cases = tiny
    bench = Bench(folder, host_cache_tokens=1024)
    first, second = bench.request(cases[4]), bench.request(cases[5])
    bench.step([first, second])

    ours, theirs = first.block_ids[:7], second.block_ids[:7]
    host_blocks = range(3, 17)
    first.block_ids[:7], second.block_ids[:7] = theirs, ours
    offloads = list(zip(ours + theirs, host_blocks, strict=True))
    restores = list(zip(host_blocks, theirs + ours, strict=True))
    bench.step([first, second], offloads=offloads, restores=restores)
    assert bench.finish([first, second]) == outputs(cases[4:6])


def test_offloaded_blocks_outlive_the_reuse_of_their_device_blocks(tiny):
    folder, cases = tiny
    bench = Bench(folder, host_cache_tokens=1024)
    # Runs of neighbours on both tiers, on one only, and in reverse.
    device_blocks, host_blocks = [0, 1, 2, 3, 4, 9, 8, 7, 20, 22, 24, 25], [5, 6, 7, 0, 1, 12, 11, 10, 30, 31, 32, 34]
    request = Request(cases[4], device_blocks)
    bench.step([request])
    assert bench.runner.run(Plan(offloads=list(zip(device_blocks, host_blocks, strict=True)))) == []
    assert bench.finish([Request(cases[1], device_blocks)]) == [cases[1]["output"]]

    request.block_ids = list(range(40, 52))
    bench.step([request], restores=list(zip(host_blocks, request.block_ids, strict=True)))
    assert bench.finish([request]) == [cases[4]["output"]]


def test_a_prompt_that_overflows_spoils_no_other_in_its_batch(tmp_path):
    path, cases = write_tiny_model("qwen3", tmp_path) / "model.safetensors", CASES["qwen3"][:3]
    poison = min(set(range(VOCAB_SIZE)).difference(*(case["prompt"] + case["output"] for case in cases)))
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    weights["model.embed_tokens.weight"][poison] = torch.inf
    save_file(weights, path)
    bench = Bench(tmp_path)
    bad, good = bench.request(cases[1] | {"prompt": [poison, *cases[1]["prompt"][1:]]}), map(bench.request, cases)
    good = list(good)
    for _ in range(2):
        bench.step([bad, *good])
        assert bad.tokens[-1] == NO_TOKEN
        bad.tokens[-1] = 0
    assert bench.finish(good) == outputs(cases)


def test_smollm2_cold_cached_chunked_and_batched():
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    bench = Bench(Path(folder))
    cold, same_plan, later, chunked = requests = [bench.request(case) for case in CASES["smollm2"]]
    bench.share_prefix(cold, same_plan)
    bench.share_prefix(cold, later)
    assert (same_plan.computed, later.computed, chunked.computed) == (32, 32, 0)
    bench.step([cold, same_plan])
    assert bench.finish(requests, limit=17) == outputs(CASES["smollm2"])
    assert (bench.runner.compute.dtype, bench.runner.eos_token_ids) == ("float32", {2})


def test_more_sampling_chunks_than_are_sampled_at_once(tmp_path):
    bench = Bench(write_tiny_model("llama3", tmp_path), block_size=4)
    case = CASES["llama3"][0]
    owner = bench.request(case)
    bench.finish([owner])
    # Each chunk computes a position again, which rewrites its slot with the same values.
    positions = random.Random(0).choices(range(4, 36), k=300)
    chunks = [Chunk([owner.tokens[position]], position, owner.block_ids, GREEDY) for position in positions]
    assert bench.runner.run(Plan(chunks)) == [owner.tokens[position + 1] for position in positions]


def test_a_seeded_request_draws_the_same_alone_batched_and_recomputed(tmp_path):
    bench, cases = Bench(write_tiny_model("qwen3", tmp_path)), CASES["qwen3"]
    sampling = Sampling(temperature=0.8, top_p=0.95, seed=7)
    [alone] = bench.finish([bench.request(cases[2], sampling)])
    assert alone != cases[2]["output"]

    preempted = bench.request(cases[2], sampling)
    preempted.tokens += alone[:10]
    crowd = [bench.request(cases[4], Sampling(seed=1)), bench.request(cases[2], sampling), preempted]
    assert bench.finish(crowd, limit=9)[1:] == [alone, alone]


def test_another_thread_runs_with_the_thread_count_and_without_autograd(tmp_path, monkeypatch):
    bench, cases = Bench(write_tiny_model("qwen2", tmp_path)), CASES["qwen2"][:1]
    seen, logits = set(), Transformer.logits

    def spy(model, hidden):
        seen.add((torch.get_num_threads(), torch.is_inference_mode_enabled()))
        return logits(model, hidden)

    monkeypatch.setattr(Transformer, "logits", spy)
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(3,)) as thread:
        assert thread.submit(bench.generate, cases).result() == outputs(cases)
    assert seen == {(1, True)}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_mostly_agrees_with_float32(tiny, dtype):
    folder, cases = tiny
    bench = Bench(folder, dtype=dtype)
    case = cases[4]
    request, agreed = bench.request(case), 0
    for expected in case["output"]:
        bench.step([request])
        agreed += request.tokens[-1] == expected
        request.tokens[-1] = expected
    assert bench.runner.compute.dtype == dtype
    assert agreed >= 26


def test_the_runner_describes_its_model_and_rounds_down_to_blocks(tmp_path):
    folder = write_tiny_model("qwen2", tmp_path)
    runner = load_runner(folder, device="cpu", block_size=6, cache_tokens=100, host_cache_tokens=50)
    assert (runner.device_blocks, runner.host_blocks) == (16, 8)
    assert (runner.vocab_size, runner.max_context_tokens, runner.compute.device) == (VOCAB_SIZE, 8192, "cpu")
    assert load_runner(folder, device="cpu").device_blocks == 32768 // 16


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_llama3_scaling_in_the_newer_config_form(tmp_path):
    def modernise(config):
        config["rope_parameters"] = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}

    edit_config(write_tiny_model("llama3", tmp_path), modernise)
    assert Bench(tmp_path).generate(CASES["llama3"]) == outputs(CASES["llama3"])


@pytest.mark.parametrize(
    ("name", "key"), [("llama3", "rope_scaling"), ("qwen2", "rope_theta"), ("qwen3", "rope_parameters")]
)
def test_the_fixtures_depend_on_rope_settings(name, key, tmp_path):
    edit_config(write_tiny_model(name, tmp_path), lambda config: config.pop(key))
    assert Bench(tmp_path).generate(CASES[name]) != outputs(CASES[name])


@pytest.mark.parametrize(
    ("name", "weight", "neutral"),
    [
        ("qwen2", "q_proj.bias", 0.0),
        ("qwen2", "k_proj.bias", 0.0),
        ("qwen2", "v_proj.bias", 0.0),
        ("qwen3", "q_norm.weight", 1.5),
        ("qwen3", "k_norm.weight", 1.5),
    ],
)
def test_the_fixtures_depend_on_biases_and_head_norms(name, weight, neutral, tmp_path):
    path = write_tiny_model(name, tmp_path) / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    weights[f"model.layers.1.self_attn.{weight}"].fill_(neutral)
    save_file(weights, path)
    assert Bench(tmp_path).generate(CASES[name]) != outputs(CASES[name])


def test_the_fixtures_depend_on_every_cached_block(tiny):
    folder, cases = tiny
    bench, case = Bench(folder), cases[4]
    stranger = bench.request(cases[1])
    bench.step([stranger])
    for block in range(8):
        request = Request(case, bench.free[:12])
        bench.step([request], limit=144)
        request.block_ids[block] = stranger.block_ids[0]
        assert bench.finish([request]) != [case["output"]]
