"""The step loop's thread, beside a grammar that is slow or fails, and a step that hangs."""

import queue
import threading

import pytest

from tests.support.checked_runner import CheckedRunner, expected_output
from tests.support.processes import wait_for
from worker.cache.pool import BlockPool
from worker.engine import loop
from worker.engine.engine import Engine
from worker.engine.plan import Sampling
from worker.engine.request import Constraint, Request
from worker.engine.scheduler import Limits
from worker.protocol.errors import RequestError


@pytest.fixture(params=[False, True], ids=["plain", "overlapped"])
def engine(request):
    runner = CheckedRunner(4, 64)
    runner.overlaps = request.param
    engine = Engine(runner, BlockPool(4, 64), Limits(1000, step_timeout_s=0.5))
    yield engine
    engine.close()


def submit(engine, advance):
    outputs = queue.SimpleQueue()
    constraint = Constraint(b"first", advance)
    engine.submit(
        "id", [Request(engine.chain([7]), sampling=Sampling(0), max_tokens=9, constraint=constraint)], outputs.put
    )
    return outputs


def test_a_slow_grammar_delays_only_its_own_stream_and_each_token_has_its_mask(engine):
    go_on, seen, masks, run = threading.Event(), [], [], engine.runner.run
    engine.runner.run = lambda plan: masks.extend(chunk.mask for chunk in plan.chunks if chunk.mask) or run(plan)
    outputs = submit(engine, lambda token: go_on.wait(30) and (seen.append(token) or bytes([len(seen)])))
    first = outputs.get(timeout=30).token
    assert engine.generate([1, 2], 40).tokens == expected_output([1, 2], 40)
    assert outputs.empty() and engine.failure is None
    go_on.set()
    assert [first] + [outputs.get(timeout=30).token for _ in range(8)] == expected_output([7], 9)
    assert seen == expected_output([7], 8) and masks == [b"first", *(bytes([count]) for count in range(1, 9))]


@pytest.mark.parametrize(("error", "status"), [(RequestError("too complex"), 400), (SystemExit(), 500)])
def test_a_grammar_that_fails_ends_only_its_request(engine, error, status):
    def advance(_):
        raise error

    outputs = submit(engine, advance)
    assert [outputs.get(timeout=30) for _ in range(2)][1].error.status == status
    assert engine.generate([1], 2).tokens == expected_output([1], 2)
    assert engine.current_load().running == 0


def test_a_hung_step_shows_until_it_ends_and_does_not_keep_the_engine_open(engine, monkeypatch):
    go_on, run = threading.Event(), engine.runner.run
    engine.runner.run = lambda plan: go_on.wait(30) and run(plan)
    outputs = submit(engine, lambda _: b"")
    assert "hung" in wait_for(lambda: engine.failure)
    with pytest.raises(RequestError, match="hung"):
        engine.generate([1], 1)
    go_on.set()
    assert [outputs.get(timeout=30) for _ in range(9)][-1].finish_reason == "length"
    assert engine.failure is None

    go_on.clear()
    submit(engine, lambda _: b"")
    wait_for(lambda: engine.failure)
    monkeypatch.setattr(loop, "CLOSE_WAIT_S", 0.01)
    engine.close()
    assert not engine.loop.has_stopped
    go_on.set()
