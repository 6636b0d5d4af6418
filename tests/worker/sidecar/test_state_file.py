import asyncio
import signal
import sys

import msgspec
import pytest

from tests.support.mirrored import Mirrored
from tests.support.traffic import tokens
from worker.sidecar.mirror import MirrorFacts, MirrorRules
from worker.sidecar.state_file import StateError, read_state, write_state

PROMPT, OTHER = tokens(1, 40), tokens(2, 40)
REPLAY = "tcp://127.0.0.1:1"  # never opened


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rank.state"


@pytest.mark.parametrize(
    ("dialect", "page_tokens", "rules"), [("vllm", 8, MirrorRules()), ("sglang", 1, MirrorRules(False, 8))]
)
async def test_a_restored_map_is_withheld_until_the_engine_confirms_it_and_then_carries_on(
    path, dialect, page_tokens, rules
):
    before = Mirrored(dialect, page_tokens, rules=rules)
    last = before.batch(before.stored(PROMPT[:20]), before.stored(OTHER), before.stored(OTHER, medium="CPU"))
    before.deliver(0, last)
    write_state(path, *before.rank.export())
    assert path.stat().st_mode & 0o077 == 0

    after = Mirrored(dialect, page_tokens, rules=rules, replay=REPLAY, saved=read_state(path, rules))
    assert (after.tiers(PROMPT), after.coverage) == ("-----", "partial")
    missed = before.batch(after.stored(PROMPT, 20 // page_tokens), after.removed(OTHER, 24 // page_tokens))
    after.replay({0: last, 1: missed})
    assert (after.tiers(PROMPT), after.tiers(OTHER), after.coverage) == ("ddddd", "dddhh", "exact")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda data: data[:-20], "damaged"),
        (lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:], "damaged"),
        (lambda data: b"", "not a state file"),
        (lambda data: data.replace(b"state 1", b"state 2", 1), "this release reads version 1"),
        (lambda data: data, "another --min-block-size"),
    ],
)
async def test_a_file_that_cannot_be_used_is_refused_with_the_reason(path, change, problem):
    engine = Mirrored("sglang", 1, rules=MirrorRules(False, 8))
    engine.send(engine.stored(PROMPT))
    write_state(path, *engine.rank.export())
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(StateError, match=problem):
        read_state(path, MirrorRules(False, 16))


# The first record is larger than the file's buffer, so that it is on disk when the writer dies.
KILLED_WRITER = """
import os, pathlib, signal, sys
from worker.sidecar.mirror import MirrorFacts, MirrorRules
from worker.sidecar.state_file import read_state, write_state

def records():
    yield bytes(1 << 20)
    os.kill(os.getpid(), signal.SIGKILL)

path = pathlib.Path(sys.argv[1])
write_state(path, read_state(path, MirrorRules(False, 8))[0], records())
"""


async def test_a_kill_in_mid_write_leaves_the_last_file_and_nothing_that_others_can_read(path):
    engine = Mirrored("sglang", 1, rules=MirrorRules(False, 8))
    engine.send(engine.stored(PROMPT))
    write_state(path, *engine.rank.export())
    whole = path.read_bytes()
    writer = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED_WRITER, path, umask=0)
    assert await writer.wait() == -signal.SIGKILL
    assert path.read_bytes() == whole
    assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600, 0o600]
    write_state(path, *engine.rank.export())
    assert list(path.parent.iterdir()) == [path]


def test_the_count_of_evictions_since_an_invalidation_keeps_its_released_name():
    stored = b'{"evicted_since_doubt":7}'
    facts = msgspec.json.decode(stored, type=MirrorFacts)
    assert facts.evicted_since_invalidation == 7
    assert stored[1:-1] in msgspec.json.encode(facts)
