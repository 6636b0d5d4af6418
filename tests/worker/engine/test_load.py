"""What the engine reports of its queue and its prefills."""

import queue
from types import SimpleNamespace

from tests.support.checked_runner import CheckedRunner
from tests.support.stepper import Stepper
from tests.support.traffic import tokens
from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import Sampling
from worker.engine.request import Request
from worker.engine.scheduler import Limits


def prefills(stepper):
    load = stepper.scheduler.load()
    return load.prefills, load.prefill_tokens, load.prefill_s


def test_a_prefill_counts_from_admission_to_first_token_and_without_its_hit():
    stepper = Stepper(step_tokens=8)
    stepper.run(tokens(1, 8))
    stepper.add(tokens(1, 8) + tokens(2, 12), max_tokens=3)
    totals = []
    for stepper.now_s in (5.0, 7.0, 8.0, 9.0):
        stepper.step()
        totals.append(prefills(stepper))
    assert totals == [(1, 8, 0.0), (2, 20, 2.0), (2, 20, 2.0), (2, 20, 2.0)]


def test_a_preempted_request_counts_one_prefill():
    stepper = Stepper(device_blocks=6)
    for seed in range(2):
        stepper.add(tokens(seed, 8), max_tokens=12)
    stepper.drain()
    assert stepper.scheduler.preemptions
    assert prefills(stepper) == (2, 16, 0.0)


def test_the_loop_tells_when_requests_are_left_waiting_and_when_none_are():
    told = queue.SimpleQueue()
    observer = SimpleNamespace(publish=lambda moves, reset: None, note_queue=told.put)
    engine = Engine(CheckedRunner(4, 32), BlockPool(4, 32), Limits(1000, running_requests=1), observer)
    requests = [Request(engine.chain(tokens(n, 8)), sampling=Sampling(temperature=0), max_tokens=1) for n in range(2)]
    with engine.loop.scheduler():
        while not told.empty():  # from the idle loop
            told.get()
        engine.submit("two", requests, lambda _: None)
    assert [told.get(timeout=10), told.get(timeout=10)] == [True, False]
    engine.close()
