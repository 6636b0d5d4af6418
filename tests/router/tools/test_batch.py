"""`warmroute batch`, as a command, through a real router."""

import asyncio
import itertools
import json
import subprocess
from collections import Counter

import pytest
from aiohttp import web

from router.tools.batch.window import FIRST_REQUESTS, Window
from tests.support.processes import WARMROUTE, run_cli
from tests.support.stand_in import USAGE, until
from tests.support.traffic import words


def row(name, prompt="hello", **fields):
    body = {"model": "m", "prompt": prompt}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body} | fields)


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
async def batch(fleet, tmp_path):
    """Gives a function that runs lines, or the last ones again; the output's path; and the worker."""
    router, worker = await fleet()
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    async def run(lines=None, *flags):
        if lines is not None:
            source.write_bytes("\n".join(lines).encode())
        return await asyncio.to_thread(run_cli, *run.args, *flags)

    run.args, run.source = ["batch", source, "--output", output, "--url", router.url], source
    return run, output, worker


async def test_rows_that_share_a_prefix_go_together_and_bad_ones_get_their_line(batch):
    run, output, worker = batch
    sound = [row(f"r{number}", f"{words(number % 5, 300)} {number}") for number in range(20)]
    bad = ["{not json", row("stream", body={"stream": True}), row("elsewhere", url="//example.com/v1")]
    done = await run([f"\ufeff{sound[0]}\r", "", *bad, *sound[1:]], "--max-in-flight", 1, "--json")
    assert (done.returncode, json.loads(done.stdout)["served"]) == (1, 20)
    assert sorted(each["error"]["line"] for each in results(output) if each["error"]) == [3, 4, 5]
    prefixes = [json.loads(body)["prompt"][:100] for _, body in worker.received]
    assert sum(one != other for one, other in itertools.pairwise(prefixes)) == 4
    mended = await run([sound[0], "", row("a"), row("b"), row("c"), *sound[1:]])
    assert (mended.returncode, len(results(output)), len(worker.received)) == (0, 23, 23)


async def test_it_retries_what_may_pass_and_no_more(batch):
    run, output, worker = batch
    tries = Counter()

    async def answer(request):
        prompt = (await request.json())["prompt"]
        tries[prompt] += 1
        if prompt == "wrong" or tries[prompt] == 1:
            return web.json_response({"error": {"message": prompt}}, status=400 if prompt == "wrong" else 429)
        return web.json_response({"choices": [], "usage": USAGE})

    worker.answer = answer
    assert "The first: line 2: " in (await run([row("busy", "busy"), row("wrong", "wrong")])).stderr
    assert {each["custom_id"]: each["response"]["status_code"] for each in results(output)} == {
        "busy": 200,
        "wrong": 400,
    }
    assert tries == {"busy": 2, "wrong": 1}


async def test_repeated_ids_and_another_inputs_output_are_refused_and_nothing_is_lost(batch):
    run, output, worker = batch
    assert "line 3: the custom_id 'a' is also on line 1" in (await run([row("a"), row("b"), row("a")])).stderr
    assert worker.received == []
    await run([row("a")])
    for kept in (output.read_bytes(), b"my notes"):
        output.write_bytes(kept)
        assert "choose another --output" in (await run([row("a", "the same id, another prompt")])).stderr
        assert (output.read_bytes(), len(worker.received)) == (kept, 1)


@pytest.mark.parametrize("count", [300, pytest.param(100_000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
async def test_it_resumes_after_a_kill_and_a_torn_line(batch, count):
    run, output, worker = batch
    answered, limit = 0, count // 2

    async def answer(request):
        nonlocal answered
        worker.received.clear()
        if answered >= limit:
            await asyncio.Future()
        answered += 1
        return web.json_response({"choices": [{"text": (await request.json())["prompt"]}], "usage": USAGE})

    async def start():
        return await asyncio.create_subprocess_exec(*WARMROUTE, *map(str, run.args), stdout=subprocess.DEVNULL)

    worker.answer = answer
    run.source.write_text("\n".join(row(f"r{number}", f"r{number}") for number in range(count)))
    process = await start()
    await until(lambda: answered >= limit and output.stat().st_size > 1000, 600)
    process.kill()
    await process.wait()
    await until(lambda: not worker.open_requests)
    output.write_bytes(output.read_bytes()[:-20])
    whole_lines, answered, limit = output.read_bytes().count(b"\n"), 0, count
    assert (await (await start()).wait(), answered) == (0, count - whole_lines)
    pairs = sorted((each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in results(output))
    assert pairs == sorted((f"r{number}", f"r{number}") for number in range(count))


def test_the_window_grows_until_requests_wait_and_halves_once_for_a_burst_of_refusals():
    window = Window(100)
    for _ in range(24):
        window.note_reply(2.0, 0.0)
    window.note_reply(4.0, 2.0)
    assert window.size == FIRST_REQUESTS + 23
    for _ in range(5):
        window.note_refusal(10.0, 11.0)
    assert window.size == (FIRST_REQUESTS + 23) // 2
