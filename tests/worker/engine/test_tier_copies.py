"""Copies between the tiers delay only the request that needs them."""

from tests.support.checked_runner import expected_output
from tests.support.stepper import Stepper, output

LONG, OTHER = list(range(100, 261)), list(range(300, 461))


def with_long_prompt_on_the_host(host_blocks=100):
    stepper = Stepper(device_blocks=60, host_blocks=host_blocks, step_tokens=16, eviction="lru")
    for prompt in (LONG, OTHER, list(range(500, 580))):
        stepper.run(prompt)
    return stepper


def test_a_stream_gets_a_token_at_every_step_while_a_long_hit_is_restored():
    stepper = with_long_prompt_on_the_host()
    stream = stepper.add([1, 2], max_tokens=40)
    stepper.step()
    hit = stepper.add(LONG, max_tokens=3)
    restores = []
    while not output(hit):
        before = len(output(stream))
        restores.append(len(stepper.step().plan.restores))
        assert len(output(stream)) == before + 1
    stepper.drain()
    assert restores == [4] * 10 and hit.hit.host == 160
    assert output(hit) == expected_output(LONG, 3)


def test_a_short_request_passes_one_that_is_loading():
    stepper = with_long_prompt_on_the_host()
    stepper.add([1, 2], max_tokens=40)
    stepper.step()
    hit = stepper.add(LONG)
    stepper.step()
    short = stepper.add([7, 8, 9])
    stepper.step()
    assert output(short) and not output(hit)


def test_a_cold_prompt_offloads_only_what_each_chunk_overwrites():
    stepper = with_long_prompt_on_the_host()
    cold = stepper.add(list(range(700, 860)))
    while not cold.finished:
        assert len(stepper.step().plan.offloads) <= 4


def test_a_restored_block_is_not_copied_out_again_while_the_host_has_room():
    stepper = with_long_prompt_on_the_host(host_blocks=400)
    stepper.run(LONG)
    stepper.run(OTHER)
    again = stepper.add(LONG)
    plan = stepper.step().plan
    assert again.hit.host and plan.restores and not plan.offloads
