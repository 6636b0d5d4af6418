import pytest

from tests.support.checked_runner import expected_output
from tests.support.stepper import Stepper, output
from tests.support.traffic import tokens
from worker.cache.pins import PinSpec
from worker.engine.waiting import MAX_DELAY_S


def served(stepper):
    stepper.drain()
    return [output.request for output in stepper.outputs if output.finish_reason]


def test_the_shortest_prefill_goes_first_and_equals_keep_their_order():
    stepper = Stepper(64, running_requests=1)
    stepper.run(tokens(1, 60))
    long, short, twin, cached = (stepper.add(tokens(*each)) for each in [(2, 40), (3, 12), (4, 12), (1, 62)])
    assert served(stepper)[1:] == [cached, short, twin, long]


def test_a_stream_of_short_requests_starves_nobody():
    stepper = Stepper(64, running_requests=1, step_tokens=4)
    long = stepper.add(tokens(0, 200))
    for seed in range(1, 1000):
        stepper.add(tokens(seed, 2))
        stepper.step()
        if long.table:
            break
        stepper.now_s += 0.1
    assert MAX_DELAY_S / 2 < stepper.now_s <= MAX_DELAY_S


def test_a_preempted_request_goes_before_a_shorter_one():
    stepper = Stepper(8, running_requests=2)
    _, preempted = (stepper.add(tokens(seed, 12), 12) for seed in (1, 2))
    while not stepper.scheduler.preemptions:
        stepper.step()
    short = stepper.add(tokens(3, 1))
    while not (preempted.table or short.finished):
        stepper.step()
    assert preempted.table


def test_of_two_pins_with_one_name_the_later_holds():
    stepper = Stepper(64, running_requests=1)
    stepper.add(tokens(1, 41), pin=PinSpec(40, "name"))
    later = stepper.add(tokens(2, 9), pin=PinSpec(8, "name"))
    stepper.drain()
    assert stepper.scheduler.pins.held["name"] is later.pin


def test_a_step_matches_only_the_first_waiting_request():
    stepper = Stepper(8)
    stepper.add(tokens(0, 20), 10)
    stepper.step()
    waiting = [stepper.add(tokens(seed, 20)) for seed in range(1, 50)]
    matched, match = [], stepper.pool.match
    stepper.pool.match = lambda chain, limit: matched.append(chain) or match(chain, limit)
    stepper.step()
    assert matched == [waiting[0].chain]


def during_a_cold_prefill(**options):
    stepper = Stepper(block_size=16, step_tokens=512, **{"device_blocks": 1024} | options)
    stepper.run(tokens(1, 1000))
    cold = stepper.add(tokens(2, 4000))
    stepper.step()
    return stepper, cold


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("new_tokens", [0, 8, 500])
def test_a_hit_passes_a_cold_prefill_and_those_that_wait_for_it(new_tokens, overlap):
    stepper, cold = during_a_cold_prefill(overlap=overlap)
    second_cold = stepper.add(tokens(3, 4000))
    stepper.now_s += MAX_DELAY_S
    prompt = tokens(1, 1000) + tokens(4, new_tokens)
    hit = stepper.add(prompt, 3)
    assert stepper.step().sampled == [hit]
    assert served(stepper)[1:] == [hit, cold, second_cold]
    assert output(hit) == expected_output(prompt, 3) and output(cold) == expected_output(tokens(2, 4000), 1)


def test_a_hit_on_the_host_tier_passes_too():
    stepper = Stepper(300, 300, 16, step_tokens=512)
    for seed, count in ((1, 200), (5, 4790)):
        stepper.run(tokens(seed, count))
    stepper.add(tokens(2, 4000))
    stepper.step()
    hit = stepper.add(tokens(1, 200))
    stepper.step()
    stepper.step()
    assert (hit.hit.host, output(hit)) == (192, expected_output(tokens(1, 200), 1))


def test_a_stream_of_hits_leaves_a_cold_prefill_every_other_step():
    stepper, cold = during_a_cold_prefill()
    for seed in range(2 * 7):
        stepper.add(tokens(1, 1000) + tokens(10 + seed, 4))
        stepper.step()
    assert cold.finished


def test_a_request_does_not_pass_the_prefill_that_computes_its_prefix():
    stepper, _ = during_a_cold_prefill()
    stepper.add(tokens(2, 4000)[:800])
    stepper.drain()
    assert stepper.runner.computed_tokens == 1000 + 4000 + 16
