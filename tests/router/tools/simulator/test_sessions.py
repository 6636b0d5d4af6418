"""Closed-loop sessions: how a trace names them, and how they are played."""

import json

import pytest

from router.tools.simulator.engine import Timing
from router.tools.simulator.results import Study
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.trace import as_lines, read_trace, shrink
from router.tools.simulator.workloads import generate
from worker.protocol.errors import SetupError


def row(blocks, **fields):
    sizes = {"input_length": 16 * blocks + 1, "output_length": 21, "block_size": 16}
    return sizes | {"hash_ids": list(range(blocks))} | fields


@pytest.fixture
def read(tmp_path):
    def write_and_read(*rows):
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
        return read_trace(tmp_path / "trace")

    return write_and_read


def simulate(trace, **settings):
    scenario = Scenario(workers=1, timing=Timing().at_rates(600, 20), **settings)
    return Simulation(trace, scenario, "cache_aware").run().result()


def turns(trace):
    return [(len(each.blocks), each.session, each.delay_s) for each in trace.requests]


TWO_SESSIONS = [
    row(1, session_id="a", timestamp=0),
    row(2, session_id="a", delay=4000),
    row(3, session_id="a", delay=0),
    row(4, session_id=7, timestamp=1000),
    row(5, session_id="7", delay=500),
    row(6, timestamp=2000),
]


@pytest.mark.parametrize("speed", [1, 4])
def test_a_turn_is_sent_its_delay_after_the_reply_before(read, speed):
    run = simulate(read(*TWO_SESSIONS), speed=speed)
    a1, a2, a3, b1, b2, lone = sorted(run.served, key=lambda each: each.prompt_tokens)
    assert (a1.arrival_s, b1.arrival_s, lone.arrival_s) == (0, 1 / speed, 2 / speed)
    pauses_s = [a2.arrival_s - a1.end_s, a3.arrival_s - a2.end_s, b2.arrival_s - b1.end_s]
    assert pauses_s == pytest.approx([4 / speed, 0, 0.5 / speed])
    figures = run.document()
    assert figures["makespan_s"] == a3.end_s
    assert figures["session_mean_s"] == pytest.approx((a3.end_s + b2.end_s - b1.arrival_s) / 2)
    assert figures["ttft_max_s"] == max(each.ttft_s for each in run.served)


def test_time_per_output_token_leaves_out_the_first_token(read):
    figures = simulate(read(row(60, timestamp=0), row(1, timestamp=9000, output_length=1))).document()
    assert figures["tpot_mean_s"] == figures["tpot_p99_s"] == pytest.approx(1 / 20, rel=0.02)
    assert figures["session_mean_s"] is None


def test_a_failed_turn_ends_its_session_and_is_reported(read):
    trace = read(TWO_SESSIONS[0], row(900, session_id="a", delay=0), *TWO_SESSIONS[1:])
    run = simulate(trace, engine="warmroute", cache_tokens=1024)
    figures = run.document()
    assert run.failures == {"too_large_for_cache": 1, "session_abandoned": 2}
    assert (figures["completed"], figures["sessions_completed"], figures["sessions_failed"]) == (4, 1, 1)
    assert "leaves out 1 sessions" in Study("", trace, "", {"ours": run}, 1).notes()[1]


def test_sessions_survive_shrinking_and_writing(read):
    trace = read(*TWO_SESSIONS)
    assert turns(read(*map(json.loads, as_lines(shrink(trace, 2))))) == turns(trace)


def test_timestamps_order_a_session_that_has_them_all(read):
    rows = [row(3, timestamp=90, delay=7), row(1, timestamp=10, delay=5), row(2, timestamp=50, delay=6)]
    assert turns(read(*(each | {"session_id": 1} for each in rows))) == [(1, 0, None), (2, 0, 0.006), (3, 0, 0.007)]


def test_a_session_without_delays_keeps_its_times(read):
    trace = read(row(1, session_id=1, timestamp=0), row(2, session_id=1, timestamp=10))
    assert turns(trace) == [(1, 0, None), (2, 0, None)]


def test_joined_files_may_use_the_same_ids(read):
    assert simulate(read(*TWO_SESSIONS, *TWO_SESSIONS)).document()["sessions_completed"] == 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"session_id": "new", "delay": 5}, "first row of its session"),
        ({"delay": 5}, "no `session_id`"),
        ({"session_id": "a"}, "no `timestamp`"),
        ({"session_id": "a", "delay": -1}, "delay"),
    ],
)
def test_a_row_with_no_time_of_its_own_is_named(read, fields, cause):
    with pytest.raises(SetupError, match=f"line 2.*{cause}"):
        read(TWO_SESSIONS[0], row(1, **fields))


def test_generated_agents_wait_for_their_replies():
    trace = generate("agent_sessions", 100)
    sessions = {each.session for each in trace.requests}
    assert len(trace.next_turns()) == 100 - len(sessions) > 80
    for index, following in trace.next_turns().items():
        blocks = trace.requests[index].blocks
        assert trace.requests[following].blocks[: len(blocks)] == blocks
