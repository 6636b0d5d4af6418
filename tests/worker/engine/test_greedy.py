"""Greedy fp32 output through the scheduler and the real model equals transformers'."""

import json
from pathlib import Path

import pytest

from tests.support.stepper import Stepper, output
from tests.support.tiny_models import write_tiny_model
from worker.model.loading import load_runner

RECORDED = json.loads((Path(__file__).parents[2] / "fixtures" / "greedy.json").read_text())
BLOCK_SIZE = 8


@pytest.fixture(scope="module", params=list(RECORDED))
def model(request, smollm2, tmp_path_factory):
    """The recorded cases, and a runner whose cache holds the longest of them and little more."""
    cases = RECORDED[request.param]
    folder = smollm2 if request.param == "smollm2" else write_tiny_model(request.param, tmp_path_factory.mktemp("m"))
    runner = load_runner(folder, device="cpu", block_size=BLOCK_SIZE, cache_tokens=2048, host_cache_tokens=2048)
    return cases, runner


def stepper_for(runner, device_blocks=256, host_blocks=0, **limits):
    runner.device_blocks, runner.host_blocks = device_blocks, host_blocks
    return Stepper(block_size=BLOCK_SIZE, runner=runner, **limits)


def run_cases(stepper, cases, together):
    start = stepper.add if together else stepper.run
    requests = [start(case["prompt"], len(case["output"])) for case in cases]
    stepper.drain()
    assert [output(request) for request in requests] == [case["output"] for case in cases]
    return requests


def tight_blocks(cases):
    return -(-max(len(case["prompt"]) + len(case["output"]) for case in cases) // BLOCK_SIZE)


def test_cold_and_then_cached(model):
    cases, runner = model
    stepper = stepper_for(runner)
    assert run_cases(stepper, cases, together=False)[0].hit.tokens == 0
    for request in run_cases(stepper, cases, together=True):
        assert request.hit.tokens == (request.prompt_tokens - 1) // BLOCK_SIZE * BLOCK_SIZE


@pytest.mark.parametrize("step_tokens", [13, 2048])
def test_batched_and_chunked(model, step_tokens):
    cases, runner = model
    assert any(request.hit.tokens for request in run_cases(stepper_for(runner, step_tokens=step_tokens), cases, True))


def test_preempted(model):
    cases, runner = model
    stepper = stepper_for(runner, tight_blocks(cases))
    run_cases(stepper, sorted(cases, key=lambda case: len(case["prompt"])), together=True)
    assert stepper.scheduler.preemptions > 0


def test_restored_from_the_host(model):
    cases, runner = model
    stepper = stepper_for(runner, tight_blocks(cases), host_blocks=256)
    for case in cases:
        stepper.run(case["prompt"])
    assert any(request.hit.host for request in run_cases(stepper, cases, together=True))
