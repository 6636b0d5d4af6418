"""Which recorded requests count as turns of one conversation."""

import json

import pytest

from router.scheduling.request import TokenizedRequest
from router.telemetry import recorded_sessions, recorder
from router.tools.simulator.trace import read_trace
from worker.protocol.hashing import chain_root, pack_tokens

SYSTEM = list(range(200))
FIRST = [*SYSTEM, *range(1000, 1020)]
SECOND = [*FIRST, *range(2000, 2100)]


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Takes each request's tokens, arrival and end, and gives the rows."""

    class Clock:
        time = None

    def record_all(*requests):
        recording = recorder.Recorder(tmp_path / "trace", "key")
        for tokens, arrival_s, end_s in requests:
            Clock.time = lambda end_s=end_s: end_s
            recording.record(TokenizedRequest([pack_tokens(tokens)], chain_root()), arrival_s, 5)
        recording.close()
        return [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]

    monkeypatch.setattr(recorder, "time", Clock)
    return record_all


@pytest.mark.parametrize("length", [16, 63, 64, 72, 73, 220])
def test_a_turn_has_the_pause_after_the_reply_before_and_keeps_its_timestamp(record, tmp_path, length):
    first = [*FIRST[: length - 4], 7, 7, 7, 7]  # as a template may end a prompt
    rows = record((first, 10, 12), (SECOND, 12.5, 20), ([*SECOND, 1], 23, 24))
    assert [(each["timestamp"], each.get("delay")) for each in rows] == [(10_000, None), (12_500, 500), (23_000, 3000)]
    assert read_trace(tmp_path / "trace").next_turns() == {0: 1, 1: 2}


@pytest.mark.parametrize(
    ("tokens", "arrival_s"),
    [([*SYSTEM, *range(3000, 3100)], 13), (FIRST, 13), (SECOND, 11)],
    ids=["another question", "the same prompt again", "sent before the reply"],
)
def test_a_request_that_follows_from_no_reply_starts_a_session(record, tokens, arrival_s):
    first, second = record((FIRST, 10, 12), (tokens, arrival_s, 14))
    assert first["session_id"] != second["session_id"]
    assert "delay" not in second


def test_a_second_branch_is_a_session_of_its_own(record):
    first, second, branch = record((FIRST, 1, 2), (SECOND, 3, 4), ([*FIRST, *range(50)], 5, 6))
    assert first["session_id"] == second["session_id"] != branch["session_id"]


def test_the_oldest_conversation_is_forgotten(record, monkeypatch):
    monkeypatch.setattr(recorded_sessions, "OPEN_TURNS", 1)
    assert "delay" not in record((FIRST, 1, 2), (range(500, 600), 3, 4), (SECOND, 5, 6))[-1]
