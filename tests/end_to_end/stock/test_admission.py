"""Agents that outgrow two caches, through two real routers, Redis and real sidecars."""

import asyncio
import itertools
import random

import aiohttp
import pytest

from tests.support.processes import Router, http, wait_for
from tests.support.timed_engine import TimedFleet, Timing

AGENTS, FIRST_TOKENS, TURN_TOKENS, CACHE_TOKENS = 20, 800, 2, 4096


class Agents:
    """Each turn goes to a random router. They run until `stopping` is set."""

    def __init__(self, routers, session):
        self.stopping = False
        self.open_requests = {}  # the router of each, by id
        self.hits = []
        self._routers, self._session = routers, session

    async def converse(self, agent):
        rng = random.Random(agent)
        prompt = [rng.randrange(100, 40_000) for _ in range(FIRST_TOKENS)]
        for turn in itertools.count():
            if self.stopping:
                return
            router, request_id = rng.choice(self._routers), f"agent-{agent}-{turn}"
            self.open_requests[request_id] = router
            body, headers = {"prompt": prompt, "max_tokens": 2}, {"x-request-id": request_id}
            async with self._session.post(f"{router.url}/v1/completions", json=body, headers=headers) as reply:
                assert reply.status == 200
                usage = (await reply.json())["usage"]
            del self.open_requests[request_id]
            self.hits.append(usage["prompt_tokens_details"]["cached_tokens"] > len(prompt) / 2)
            prompt += [7] * TURN_TOKENS
            await asyncio.sleep(0.2)

    def long_paused(self):
        """A request that has been paused for a second, with its router."""
        for request_id, router in list(self.open_requests.items()):
            record = router.get(f"/requests/{request_id}")
            if record.get("paused") and record["paused_s"] > 1:
                return request_id, router
        return None


def metric(router, name):
    lines = http.get(f"{router.admin_url}/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"warmroute_{name}"))


def observe(agents, routers):
    wait_for(agents.long_paused, 60)
    wait_for(lambda: sum(agents.hits[-50:]) > 45, 60)
    for each in routers:
        assert metric(each, 'cache_demand_ratio{model="m"}') == pytest.approx(
            AGENTS * FIRST_TOKENS / (2 * CACHE_TOKENS), rel=0.25
        )
        assert 9 <= metric(each, 'paused_conversations{model="m"}') <= 14
        assert 6 <= metric(each, 'resident_conversations{model="m"}') <= 11
    assert "conversations are paused" in routers[0].cli("status").stdout
    request_id, router = wait_for(agents.long_paused)
    assert "It has been paused for" in router.cli("explain", request_id).stdout
    assert router.explain({"prompt": list(range(100, 3000))})["paused"] is True
    return request_id, router


async def test_replicas_admit_together_and_operators_see_it(start, redis, smollm2, tmp_path):
    fleet = start(TimedFleet(smollm2, 2, tmp_path, Timing(4000, step_s=0.005, cache_tokens=CACHE_TOKENS)))
    flags = "--worker-urls", *fleet.sidecar_urls, "--model", smollm2, "--redis-url", redis.url
    routers = [start(Router(*flags)) for _ in range(2)]
    for router in routers:
        wait_for(lambda: router.ready(2).get("/stats")["routers"] == 2)  # noqa: B023
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        agents = Agents(routers, session)
        for agent in range(AGENTS):
            tasks.create_task(agents.converse(agent))
        request_id, router = await asyncio.to_thread(observe, agents, routers)
        agents.stopping = True
    record = router.get(f"/requests/{request_id}")
    assert (record["outcome"], record["paused"], record["paused_s"] > 1) == ("served", False, True)
    assert record["explanation"][1].startswith("It was paused for")
    wait_for(lambda: not any(metric(each, "paused_conversations") for each in routers))
