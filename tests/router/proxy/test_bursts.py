"""A burst, or a stall of the router's own, is no worker's fault."""

import asyncio
import json
import time
from collections import Counter

import aiohttp
import pytest

from router.config.limits import Limits
from router.proxy.http.pacing import Pacer
from tests.support.processes import Router
from tests.support.stand_in import StandIn, live_router, open_stream, sse
from tests.support.timed_engine import TimedFleet, Timing
from tests.support.traffic import tokens
from worker.net.http import allow_many_sockets
from worker.net.timeouts import running_timeout


def stall(seconds):
    time.sleep(seconds)


async def test_a_timeout_leaves_out_a_stall_and_still_ends_a_real_silence():
    async with running_timeout(0.1):
        for _ in range(3):
            stall(0.11)
            await asyncio.sleep(0.001)
    with pytest.raises(TimeoutError):
        async with running_timeout(0.05):
            await asyncio.Event().wait()


async def test_a_stall_ends_no_stream(renderer):
    async def answer(request):
        reply = await open_stream(request)
        stall(1.2)
        await asyncio.sleep(0.02)
        await reply.write(sse({"choices": [{"text": "a"}]}, b"[DONE]"))
        return reply

    limits = Limits(first_token_timeout_s=0.6)
    async with StandIn() as worker, live_router([worker], renderer, limits=limits) as router:
        worker.answer = answer
        assert (await router.post({"prompt": "a", "stream": True})).data.endswith(b"[DONE]\n\n")


async def test_a_burst_is_let_in_in_order_over_many_turns_of_the_loop_and_a_lone_request_at_once():
    pacer, entered = Pacer(), []

    async def enter(number):
        if turn := pacer.wait(1000):
            await turn
        entered.append(number)

    tasks = [asyncio.create_task(enter(number)) for number in range(2000)]
    await asyncio.sleep(0)
    assert 0 < len(entered) < 20
    tasks[500].cancel()
    await asyncio.wait(tasks)
    await asyncio.sleep(0)
    assert entered == [number for number in range(2000) if number != 500]
    assert pacer.wait(1000) is None


async def test_two_thousand_requests_at_once_are_all_served_with_a_short_connect_timeout(start, smollm2, tmp_path):
    allow_many_sockets()
    fleet = start(TimedFleet(smollm2, 2, tmp_path))
    fleet.restart(Timing(prefill_tokens_per_s=1e6, step_s=0.005))
    router = start(Router("--worker-urls", *fleet.sidecar_urls, "--model", smollm2, "--connect-timeout-s", 0.5)).ready(
        2
    )
    prompt = tokens(0, 1000)

    async def send(number):
        body = json.dumps({"prompt": [number, *prompt], "max_tokens": 4})
        async with session.post(f"{router.url}/v1/completions", data=body) as reply:
            return reply.status

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        assert Counter(await asyncio.gather(*map(send, range(2000)))) == {200: 2000}
    assert " is down" not in router.log
