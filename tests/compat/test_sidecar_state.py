"""A current sidecar takes over from a released one through its state file."""

import pytest
import warmroute

from tests.compat.engines import prompt
from tests.compat.versions import CURRENT, RELEASED
from tests.support.processes import wait_for
from tests.support.zmq_engine import ZmqEngine

pytestmark = pytest.mark.compat

BLOCK_SIZE = 32
PLAIN, SALTED, ADAPTED, LATER = (prompt(seed, 64) for seed in range(4))


def listed(sidecar):
    return {block["hash"] for block in sidecar.get("/cache/blocks")["blocks"]}


def hashes(tokens, **scope):
    return {warmroute.format_hash(each) for each in warmroute.block_hashes(tokens, BLOCK_SIZE, **scope)}


def settles_on(sidecar, expected):
    wait_for(lambda: sidecar.status()["coverage"] == "exact" and listed(sidecar))
    sidecar.caught_up()
    assert (sidecar.status()["coverage"], listed(sidecar)) == ("exact", expected)


@pytest.mark.parametrize(("dialect", "page_tokens"), [("vllm", BLOCK_SIZE), ("sglang", 1)])
def test_the_map_of_a_released_sidecar_is_restored_whole_and_keeps_following(start, tmp_path, dialect, page_tokens):
    # The engine can replay only its last two batches, so the earlier blocks can come from the file alone.
    options = {"capacity_tokens": 320, "buffer_steps": 2, "adapters": {"lora": "/weights"}}
    engine = start(ZmqEngine(dialect, block_size=page_tokens, **options))
    flags = "--state-dir", tmp_path, "--min-block-size", BLOCK_SIZE
    released = start(RELEASED.sidecar(engine, *flags)).ready()
    engine.complete(PLAIN)
    engine.complete(SALTED, cache_salt="salt")
    engine.complete(ADAPTED, model="lora")
    saved = hashes(PLAIN) | hashes(SALTED, salt="salt") | hashes(ADAPTED, adapter="lora")
    settles_on(released, saved)
    released.process.terminate()
    assert released.process.wait() == 0

    engine.complete(LATER)
    current = start(CURRENT.sidecar(engine, *flags)).ready()
    settles_on(current, saved | hashes(LATER))

    # A branch inside a block needs that block's saved tokens, and an eviction the engine's saved hashes.
    branch = SALTED[:48] + prompt("branch", 16)
    engine.complete(branch, cache_salt="salt")
    settles_on(current, saved | hashes(LATER) | hashes(branch, salt="salt"))
    flood = prompt("flood", 320)
    engine.complete(flood)
    settles_on(current, hashes(flood))
