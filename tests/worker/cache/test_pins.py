import math

import pytest

from tests.support.stepper import Stepper, output
from tests.support.traffic import tokens
from worker.cache.pins import PinSpec
from worker.protocol.errors import RequestError


def pin(stepper, prompt, name=None, ttl_s=math.inf):
    return stepper.run(prompt, pin=PinSpec(len(prompt), name, ttl_s))


def test_the_unused_budget_is_ordinary_cache():
    stepper = Stepper(device_blocks=16)
    pin(stepper, tokens(1, 8), "a")
    stepper.run(tokens(2, 53))
    assert stepper.run(tokens(2, 53)).hit.tokens == 52


def test_overlapping_pins_share_blocks_until_the_last_one_ends():
    stepper = Stepper()
    pins = stepper.scheduler.pins
    pin(stepper, tokens(1, 16), "first")
    pin(stepper, tokens(1, 8) + tokens(2, 8), "vanishes", ttl_s=5)
    assert pins.pinned_blocks == 6
    assert [pins.remove("first", 0), pins.remove("first", 0), pins.pinned_blocks] == [True, False, 4]
    pins.expire(5)
    assert (pins.pinned_blocks, stepper.pool.free_blocks) == (0, 16)


def test_a_pin_aborted_midway_pins_nothing():
    stepper = Stepper(step_tokens=8)
    request = stepper.add(tokens(1, 24), pin=PinSpec(24, "a"))
    stepper.step()
    stepper.scheduler.abort(request, 0)
    assert (stepper.scheduler.pins.pinned_blocks, stepper.scheduler.pins.held, stepper.pool.free_blocks) == (0, {}, 16)


def test_a_pin_over_budget_gets_the_numbers_and_displaces_nothing():
    stepper = Stepper()
    pin(stepper, tokens(1, 16), "a")
    pin(stepper, tokens(2, 8))
    with pytest.raises(RequestError, match=r"pinning 20 tokens .* budget of 32 tokens by 4; 24 are pinned") as caught:
        pin(stepper, tokens(3, 20), "b")
    assert caught.value.status == 409
    assert len(stepper.scheduler.pins.held) == 2


def test_request_pins_are_evicted_for_later_pins_least_recently_used_first():
    stepper = Stepper()
    pin(stepper, tokens(1, 16))
    stepper.now_s = 1
    pin(stepper, tokens(2, 16))
    stepper.now_s = 2
    newest = pin(stepper, tokens(3, 8))
    assert stepper.scheduler.pins.pinned_blocks == 6
    stepper.now_s = 3
    pin(stepper, tokens(4, 16), "named")
    assert set(stepper.scheduler.pins.held) == {newest.pin.name, "named"}


def test_a_request_pin_never_displaces_a_named_one_even_one_that_came_later():
    stepper = Stepper()
    stepper.add(tokens(1, 16), pin=PinSpec(16))
    pin(stepper, tokens(2, 24), "named")
    assert (list(stepper.scheduler.pins.held), stepper.scheduler.pins.pinned_blocks) == (["named"], 6)
    with pytest.raises(RequestError, match="what named pins leave"):
        pin(stepper, tokens(1, 16))


def test_only_the_request_pins_whose_room_is_needed_are_evicted():
    stepper = Stepper()
    shared = pin(stepper, tokens(1, 8))
    stepper.now_s = 1
    pin(stepper, tokens(2, 8))
    stepper.now_s = 2
    newest = pin(stepper, tokens(3, 8))
    stepper.run(tokens(1, 8) + tokens(4, 48))
    assert set(stepper.scheduler.pins.held) == {shared.pin.name, newest.pin.name}


@pytest.mark.parametrize("overlap", [False, True])
def test_nobody_waits_or_is_preempted_for_a_request_pin(overlap):
    stepper = Stepper(overlap=overlap)
    pin(stepper, tokens(1, 16))
    pin(stepper, tokens(2, 16))
    requests = [stepper.add(tokens(seed, 20), 13) for seed in (3, 4)]
    stepper.step()
    assert not stepper.scheduler.has_queue
    stepper.drain()
    assert ([len(output(request)) for request in requests], stepper.scheduler.preemptions) == ([13, 13], 0)


def test_a_request_pin_stays_if_its_room_would_not_be_enough():
    stepper = Stepper()
    pin(stepper, tokens(1, 8))
    stepper.add(tokens(2, 33), 3)
    stepper.step()
    stepper.add(tokens(3, 40))
    stepper.drain()
    assert stepper.scheduler.pins.pinned_blocks == 2


def test_routers_are_told_that_the_room_of_request_pins_is_free():
    stepper = Stepper()
    pin(stepper, tokens(1, 8), "named")
    pin(stepper, tokens(1, 24))
    load = stepper.scheduler.load()
    assert (load.pinned_tokens, load.free_tokens) == (8, 56)


def test_use_renews_a_request_pin_but_not_a_named_one():
    stepper = Stepper()
    unnamed = pin(stepper, tokens(1, 8), ttl_s=10)
    pin(stepper, tokens(2, 8), "named", ttl_s=10)
    stepper.now_s = 9
    for seed in (1, 2):
        stepper.run(tokens(seed, 11))
    stepper.scheduler.pins.expire(18)
    assert list(stepper.scheduler.pins.held) == [unnamed.pin.name]
    stepper.scheduler.pins.expire(19)
    assert not stepper.scheduler.pins.held


def test_a_client_cannot_cut_anothers_pin_short():
    stepper = Stepper()
    pin(stepper, tokens(1, 8))
    pin(stepper, tokens(1, 8), ttl_s=1)
    stepper.scheduler.pins.expire(100)
    assert stepper.scheduler.pins.pinned_blocks == 2


def test_a_named_pin_can_be_replaced_when_both_would_not_fit():
    stepper = Stepper()
    pin(stepper, tokens(1, 32), "a")
    replacement = pin(stepper, tokens(2, 32), "a")
    assert stepper.scheduler.pins.held == {"a": replacement.pin}


def test_a_request_that_cannot_fit_beside_the_pins_fails_at_once():
    stepper = Stepper()
    pin(stepper, tokens(1, 32), "a")
    with pytest.raises(RequestError, match="room for 32 tokens beside 32 pinned"):
        stepper.add(tokens(2, 33))
    assert stepper.run(tokens(1, 64)).hit.tokens == 32


def test_a_waiting_request_that_a_pin_crowds_out_fails_instead_of_hanging():
    stepper = Stepper()
    stepper.run(tokens(1, 32))
    waiting = stepper.add(tokens(2, 60))
    chain = stepper.add(tokens(1, 32)).chain
    pins = stepper.scheduler.pins
    pins.activate(pins.reserve(PinSpec(32, "a"), chain.hashes, 0), stepper.pool.match(chain, 8), 0)
    stepper.drain()
    assert [each.error.status for each in stepper.outputs if each.request is waiting] == [400]


@pytest.mark.parametrize("displaced", ["a", None])
def test_a_named_pin_that_fails_midway_displaces_nothing(displaced):
    stepper = Stepper(step_tokens=8)
    earlier = pin(stepper, tokens(1, 32), displaced).pin
    failing = stepper.add(tokens(2, 32), pin=PinSpec(32, "a"))
    stepper.step()
    stepper.scheduler.abort(failing, 0)
    pins = stepper.scheduler.pins
    assert (list(pins.held.values()), pins.pinned_blocks, pins.named_blocks) == ([earlier], 8, 8 if displaced else 0)


def test_a_pin_and_its_replacement_are_not_both_counted_against_a_request():
    stepper = Stepper()
    pin(stepper, tokens(1, 32), "a")
    stepper.add(tokens(2, 32), pin=PinSpec(32, "a"))
    request = stepper.add(tokens(3, 32))
    assert stepper.scheduler.load().pinned_tokens == 32
    stepper.drain()
    assert len(output(request)) == 1


def test_the_room_of_a_pin_is_not_given_out_while_its_replacement_may_fail():
    stepper = Stepper()
    pin(stepper, tokens(1, 32), "a")
    stepper.add(tokens(2, 8), pin=PinSpec(8, "a"))
    with pytest.raises(RequestError, match="pin budget"):
        stepper.add(tokens(3, 16), pin=PinSpec(16, "b"))
    stepper.drain()
    assert pin(stepper, tokens(3, 16), "b").pin.blocks


def test_a_pin_is_replaced_even_if_the_cache_cannot_hold_both():
    stepper = Stepper(pin_budget=0.9)
    pin(stepper, tokens(1, 48), "a")
    replacement = stepper.run(tokens(2, 48), pin=PinSpec(48, "a"), warming=True)
    assert stepper.scheduler.pins.held == {"a": replacement.pin}
