"""Trying the router without risk: the observing mode, and recording a trace."""

import json
import os

import pytest
from aiohttp import web

from router.tools.simulator.trace import read_trace
from tests.support.processes import run_cli
from tests.support.stand_in import StandIn, live_router, until
from tests.support.traffic import tokens
from worker.protocol.hashing import block_hashes


def cache_prompts(worker, output_tokens=7):
    """Gives the stand-in an endless cache of 16-token blocks."""
    seen = set()

    async def answer(request):
        prompt = tuple((await request.json())["prompt"])
        prefixes = [prompt[:end] for end in range(16, len(prompt), 16)]
        details = {"cached_tokens": 16 * len(seen.intersection(prefixes))}
        seen.update(prefixes)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": output_tokens, "prompt_tokens_details": details}
        return web.json_response({"usage": usage})

    worker.answer = answer


async def play(router):
    for length in range(200, 1001, 200):
        for chat in range(4):
            assert (await router.post({"prompt": tokens(chat, length)})).status == 200
    return await router.admin("/stats")


async def test_observing_reports_what_cache_aware_then_delivers(fleet):
    stats = []
    for settings in ({"policy": "round_robin", "observe": True}, {}):
        router, *workers = await fleet(3, **settings)
        for worker in workers:
            cache_prompts(worker, None)  # so that no rate is learned from this machine's jitter
        stats.append(await play(router))
    baseline, real = stats
    assert (baseline["observed"]["cached_tokens"], real["observed"]) == (baseline["cached_tokens"], None)
    gain = real["cached_tokens"] - baseline["cached_tokens"]
    assert gain > 3000 and baseline["observed"]["added_tokens"] == pytest.approx(gain, rel=0.05)


async def test_a_recorded_trace_has_the_sharing_and_nothing_that_confirms_a_prompt(enter, renderer, tmp_path):
    worker = await enter(StandIn())
    cache_prompts(worker)
    path = tmp_path / "trace.jsonl"
    for key in ("secret", "secret", None):
        async with live_router([worker], renderer, record_trace=path, record_key=key) as router:
            await play(router)
    trace = read_trace(path)
    first, second, unkeyed = (trace.requests[start : start + 20] for start in (0, 20, 40))
    assert (trace.block_size, first[4].prompt_tokens, first[4].output_tokens) == (64, 400, 7)
    assert first[4].blocks[:3] == first[0].blocks == second[0].blocks != unkeyed[0].blocks
    ids = json.loads(path.read_text().splitlines()[0])["hash_ids"]
    assert len(ids) == 4 and not {each % (1 << 48) for each in block_hashes(tokens(0, 200), 64)} & set(ids)


async def test_a_failing_disk_costs_records_and_no_request(fleet, tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    router, _ = await fleet(record_trace=path)
    os.close(reader)
    await play(router)
    await until(lambda: router.app.recorder.dropped == 20)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--observe", "--policy", "cache_aware"], "another policy"),
        (["--record-trace", "/nowhere/trace.jsonl"], "cannot write"),
        (["--session-sources", "x-user"], "header:NAME"),
        (["--session-sources", "header:x-user", "--session-cookie"], "cookie:NAME"),
    ],
)
def test_flags_that_cannot_work_are_named(flags, message):
    result = run_cli("router", "--worker-urls", "127.0.0.1:1", "--port", 0, "--admin-port", 0, *flags)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False)
