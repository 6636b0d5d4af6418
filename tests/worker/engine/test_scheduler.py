import pytest

from tests.support.checked_runner import expected_output
from tests.support.stepper import Stepper, output
from tests.support.traffic import tokens
from worker.cache import blocks
from worker.cache.statistics import Hit
from worker.protocol.errors import RequestError


def test_a_hit_skips_the_compute():
    stepper, prompt = Stepper(), tokens(1, 18)
    stepper.run(prompt)
    again = stepper.run(prompt, 5)
    assert again.hit == Hit(device=16)
    assert stepper.runner.computed_tokens == 18 + 2 + 4
    assert output(again) == expected_output(prompt, 5)


def test_a_prompt_of_whole_blocks_computes_its_last_block_again():
    stepper = Stepper()
    stepper.run(tokens(1, 16))
    assert stepper.run(tokens(1, 16)).hit.tokens == 12
    assert stepper.pool.free_blocks == 16


def test_generated_tokens_are_cached():
    stepper = Stepper()
    first = stepper.run(tokens(1, 6), 11)
    assert stepper.run([*first.chain.tokens, 5]).hit.tokens == 16


def test_a_request_loses_its_last_block_first():
    stepper = Stepper(device_blocks=6)
    stepper.run(tokens(1, 17))
    stepper.run(tokens(2, 12))
    assert stepper.run(tokens(1, 17)).hit.tokens == 12


def test_the_least_recently_used_prompt_goes_first():
    stepper = Stepper(device_blocks=5)
    for seed in (1, 2, 1, 3):
        stepper.run(tokens(seed, 9))
    assert [len(stepper.scheduler.lookup(blocks.TokenChain(tokens(seed, 9), 4))) for seed in (1, 2, 3)] == [2, 0, 2]


def test_salts_keep_equal_prompts_apart():
    stepper = Stepper()
    assert [stepper.run(tokens(1, 9), salt=salt).hit.tokens for salt in ("a", "b", None, "a")] == [0, 0, 0, 8]


@pytest.mark.parametrize("step_tokens", [7, 2048])
def test_requests_that_arrive_together_compute_their_prefix_once(step_tokens):
    stepper = Stepper(device_blocks=32, step_tokens=step_tokens)
    prompts = [tokens(0, 40) + tokens(seed, 3) for seed in range(1, 5)]
    requests = [stepper.add(prompt) for prompt in prompts]
    stepper.drain()
    assert stepper.runner.computed_tokens == 40 + 4 * 3
    assert [output(request) for request in requests] == [expected_output(prompt, 1) for prompt in prompts]


def test_a_long_prefill_does_not_stop_decoding():
    stepper = Stepper(device_blocks=32, step_tokens=8)
    stepper.add(tokens(1, 4), 20)
    stepper.step()
    stepper.add(tokens(2, 40))
    assert [[len(chunk.tokens) for chunk in stepper.step().plan.chunks] for _ in range(3)] == [[1, 7]] * 3


def test_preempted_requests_finish_with_the_same_output():
    stepper = Stepper(device_blocks=10)
    requests = [stepper.add(tokens(seed, 6), 20) for seed in range(4)]
    stepper.drain()
    assert stepper.scheduler.preemptions > 0
    assert [output(request) for request in requests] == [expected_output(tokens(seed, 6), 20) for seed in range(4)]
    assert stepper.stats().miss_tokens == 24


def test_abort_during_a_step_frees_the_blocks():
    stepper = Stepper()
    request = stepper.add(tokens(1, 10), 20)
    step = stepper.scheduler.schedule(0)
    stepper.scheduler.abort(request, 0)
    assert stepper.scheduler.commit(step, stepper.runner.run(step.plan), 0) == []
    assert (stepper.pool.free_blocks, stepper.scheduler.busy) == (16, False)


def test_a_request_that_can_never_fit_is_refused_at_once():
    stepper = Stepper(device_blocks=4)
    with pytest.raises(RequestError, match="room for 16 tokens"):
        stepper.add(tokens(1, 10), 8)
    assert len(output(stepper.run(tokens(1, 10), None))) == 7


def test_colliding_hashes_never_serve_another_prompts_kv(monkeypatch):
    monkeypatch.setattr(blocks, "hash_chain", lambda _, packed, size: list(range(len(packed) // size)))
    stepper, shared_tail = Stepper(), tokens(9, 5)
    for prompt, salt, hit_tokens in [
        (tokens(1, 4) + shared_tail, None, 0),
        (tokens(2, 4) + shared_tail, None, 0),
        (tokens(1, 4) + shared_tail, "other", 0),
        (tokens(1, 4) + tokens(3, 5), None, 4),
    ]:
        request = stepper.run(prompt, 2, salt=salt)
        assert (request.hit.tokens, output(request)) == (hit_tokens, expected_output(prompt, 2))


def test_blocks_come_back_from_the_host():
    stepper = Stepper(device_blocks=6, host_blocks=8)
    stepper.run(tokens(1, 17))
    stepper.run(tokens(2, 16))
    again = stepper.run(tokens(1, 17), 4)
    assert again.hit == Hit(device=8, host=8)
    assert output(again) == expected_output(tokens(1, 17), 4)
    assert stepper.stats().evicted_blocks == 0
