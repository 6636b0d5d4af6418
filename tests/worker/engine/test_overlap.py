"""Planning a step while the one before is in flight changes no output, and loses no block."""

import random

import pytest

from tests.support.checked_runner import expected_output
from tests.support.stepper import Stepper, output
from tests.support.traffic import tokens
from worker.cache.pins import PinSpec


def test_a_decode_is_planned_before_its_token_is_known():
    stepper = Stepper(overlap=True)
    requests = [stepper.add(tokens(seed, 5), 3) for seed in range(2)]
    stepper.step()
    assert [chunk.source for chunk in stepper.step().plan.chunks] == [0, 1]
    stepper.drain()
    assert [output(request) for request in requests] == [expected_output(tokens(seed, 5), 3) for seed in range(2)]
    assert stepper.runner.computed_tokens == 2 * (5 + 2)


def test_generated_tokens_are_cached_as_without_overlap():
    stepper = Stepper(overlap=True)
    first = stepper.run(tokens(1, 6), 11)
    assert stepper.run([*first.chain.tokens, 5]).hit.tokens == 16


def test_a_request_that_pins_have_crowded_out_ends():
    stepper = Stepper(device_blocks=6, overlap=True)
    request = stepper.add(tokens(1, 4), 20)
    stepper.add(tokens(2, 8), pin=PinSpec(8, "name"))
    stepper.drain()
    assert output(request) == expected_output(tokens(1, 4), 13)


@pytest.mark.parametrize("seed", range(60))
def test_stops_aborts_preemption_and_the_host_tier(seed):
    rng = random.Random(seed)
    stepper = Stepper(10, rng.choice([0, 8]), step_tokens=rng.choice([3, 9, 100]), overlap=True)
    wanted, aborted = {}, set()
    for _ in range(80):
        if rng.random() < 0.3:
            prompt = tokens(rng.randrange(3), rng.randrange(1, 20))
            expected, stops = expected_output(prompt, rng.randrange(1, 20)), frozenset(rng.choice([(), (), (0,)]))
            request = stepper.add(prompt, len(expected), stop_token_ids=stops)
            wanted[request] = expected[: expected.index(0) + 1] if stops and 0 in expected else expected
        if wanted and rng.random() < 0.1:
            aborted.add(victim := rng.choice(list(wanted)))
            stepper.scheduler.abort(victim, 0)
        stepper.step()
    stepper.drain()
    for request, expected in wanted.items():
        delivered = [each.token for each in stepper.outputs if each.request is request]
        assert delivered == (expected[: len(delivered)] if request in aborted else expected)
    assert stepper.pool.free_blocks == 10
