"""Steady traffic through a real router, while every engine and Redis fail in turn. CHAOS_S shortens it."""

import asyncio
import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from statistics import median

import aiohttp
import psutil
import pytest
import redis as redis_client

from tests.support.processes import Router
from tests.support.quick_engine import TROUBLES, QuickEngines
from tests.support.traffic import words

DURATION_S = float(os.environ.get("CHAOS_S", 600))
REQUESTS_PER_S, ENGINES, OUTPUT_TOKENS = 200, 4, 12
WHOLE_TEXT = "".join(f"{number} " for number in range(OUTPUT_TOKENS))


class Chaos:
    def __init__(self, stack, redis, model):
        self.faults = Counter()
        self.troubled_seats = set()
        self._troubled = set()
        self._stack, self._redis, self._random = stack, redis, random.Random(0)
        self._flags = "--model", model, "--redis-url", redis.url, "--cache-tokens", 50_000
        self._engines = [self._start() for _ in range(ENGINES)]

    def _start(self):
        return self._stack.enter_context(QuickEngines(1, *self._flags))

    async def trouble_engines(self, session):
        """Any engine may be next. Two of these run at once, so some worker can always serve."""
        while True:
            await asyncio.sleep(self._random.uniform(1, 5))
            seat = self._random.choice([seat for seat in range(ENGINES) if seat not in self._troubled])
            fault = self._random.choice([*TROUBLES, *["killed", "frozen"] * 2])
            self.faults[f"engine {fault}"] += 1
            self.troubled_seats.add(seat)
            self._troubled.add(seat)
            await self._trouble(session, seat, fault)
            self._troubled.remove(seat)

    async def _trouble(self, session, seat, fault):
        engine = self._engines[seat]
        if fault == "killed":  # its replacement has a new address
            engine.kill()
            self._engines[seat] = self._start()
            await asyncio.to_thread(self._engines[seat].ready)
        elif fault == "frozen":
            await self._freeze(engine, self._random.choice([2, 8, 25]))
        else:
            await session.post(f"{engine.urls[0]}/trouble/{fault}", raise_for_status=True)
            await asyncio.sleep(self._random.uniform(1, 10))
            await session.post(f"{engine.urls[0]}/trouble/none", raise_for_status=True)

    async def trouble_redis(self):
        while True:
            await asyncio.sleep(self._random.uniform(10, 30))
            if self._random.random() < 0.5:
                self.faults["Redis killed"] += 1
                self._redis.kill()
                await asyncio.sleep(self._random.uniform(0, 6))
                await asyncio.to_thread(self._redis.start)
            else:
                self.faults["Redis frozen"] += 1
                await self._freeze(self._redis, self._random.uniform(1, 12))

    async def _freeze(self, process, seconds):
        process.signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            process.signal(signal.SIGCONT)


async def outcome(session, url, number):
    messages = [{"role": "system", "content": words(number % 20, 60)}, {"role": "user", "content": words(number, 40)}]
    body = {"messages": messages, "max_tokens": OUTPUT_TOKENS, "stream": number % 2 == 0}
    headers = {"x-request-id": f"{number};gap=0.01", "x-session-id": f"session {number // 3}"}
    async with session.post(f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
        text = await reply.text()
    if reply.status != 200:
        return f"HTTP {reply.status}: {text}"
    if not body["stream"]:
        return "whole" if json.loads(text)["choices"][0]["message"]["content"] == WHOLE_TEXT else "wrong text"
    *events, last = [event.removeprefix("data: ") for event in text.split("\n\n") if event]
    if last != "[DONE]":
        return "broken, and said so" if "worker_failed" in last else "broken silently"
    said = "".join(choice["delta"].get("content", "") for event in events for choice in json.loads(event)["choices"])
    return "whole" if said == WHOLE_TEXT else "broken, and looks finished"


async def watch(session, router, redis, samples):
    process = psutil.Process(router.process.pid)
    while True:
        async with session.get(f"{router.admin_url}/metrics") as reply:
            samples["metric series"].append(sum(line[0] != "#" for line in (await reply.text()).splitlines()))
        samples["memory, MB"].append(process.memory_info().rss / 1e6)
        with contextlib.suppress(redis_client.RedisError):
            samples["Redis keys"].append(await asyncio.to_thread(redis.client.dbsize))
        await asyncio.sleep(1)


@pytest.mark.chaos
@pytest.mark.timeout(DURATION_S + 240)
async def test_nothing_is_lost_and_nothing_grows(start, redis, smollm2):
    outcomes, samples = Counter(), {"memory, MB": [], "Redis keys": [], "metric series": []}

    async def send(number):
        outcomes.update([await outcome(session, router.url, number)])

    with contextlib.ExitStack() as stack:
        chaos = Chaos(stack, redis, smollm2)
        flags = "--session-limit", 5000, "--first-token-timeout-s", 5, "--reply-timeout-s", 5
        router = start(Router("--redis-url", redis.url, "--model", smollm2, *flags)).ready(ENGINES)
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
            asyncio.TaskGroup() as tasks,
        ):
            others = [chaos.trouble_redis(), watch(session, router, redis, samples)]
            others = [tasks.create_task(each) for each in (*others, *map(chaos.trouble_engines, [session] * 2))]
            started_s = time.monotonic()
            for number in range(round(DURATION_S * REQUESTS_PER_S)):
                await asyncio.sleep(started_s + number / REQUESTS_PER_S - time.monotonic())
                tasks.create_task(send(number))
            for task in others:
                task.cancel()
    print(dict(chaos.faults), dict(outcomes))
    assert set(outcomes) <= {"whole", "broken, and said so"}  # a stream whose engine dies under it cannot be saved
    assert outcomes["broken, and said so"] < outcomes["whole"] / 100
    assert len(chaos.troubled_seats) == ENGINES
    assert router.get("/stats")["hit_rate"] > 0.3
    for name, values in samples.items():
        third = len(values) // 3
        middle, late = median(values[third : 2 * third]), median(values[2 * third :])
        print(f"{name}: {middle:.0f} in the second third, and {late:.0f} in the last")
        assert late <= 1.05 * middle + (0 if name == "memory, MB" else 8), name
    assert {worker["in_flight"] for worker in router.workers().values()} == {0}
