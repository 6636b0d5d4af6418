"""2,000 requests at once, with a connect timeout of 0.5 s, while another process polls /liveness. Exits 1 on a miss.

The engines are stand-ins with a GPU's timing. Each poll opens a new connection, as a kubelet's does.
"""

import asyncio
import json
import multiprocessing
import tempfile
import time
import urllib.request
from collections import Counter

import aiohttp
import uvloop

from tests.support.processes import Router
from tests.support.timed_engine import TimedFleet, Timing
from tests.support.traffic import tokens
from worker.net.http import allow_many_sockets
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model

ENGINES, REQUESTS, PROMPT_TOKENS, ROUNDS = 3, 2000, 2100, 3
TIMING = Timing(prefill_tokens_per_s=150_000, step_s=0.007, cache_tokens=131_072)
LIVENESS_S = 0.5


def poll(url, longest_s):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        started_s = time.monotonic()
        opener.open(f"{url}/liveness").read()
        longest_s.value = max(longest_s.value, time.monotonic() - started_s)
        time.sleep(0.02)


async def send_all(url, bodies):
    async def send(body):
        async with session.post(f"{url}/v1/completions", data=body) as reply:
            await reply.read()
            return reply.status

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return Counter(await asyncio.gather(*map(send, bodies)))


def measure(fleet, model, policy, bodies):
    fleet.restart(TIMING)
    flags = ["--model", model, "--policy", policy, "--connect-timeout-s", 0.5]
    with Router("--worker-urls", *fleet.sidecar_urls, *flags) as router:
        longest_s = multiprocessing.Value("d")
        poller = multiprocessing.Process(target=poll, args=(router.ready(ENGINES).url, longest_s), daemon=True)
        poller.start()
        started_s = time.monotonic()
        statuses = uvloop.run(send_all(router.url, bodies))
        elapsed_s, polled_throughout = time.monotonic() - started_s, poller.is_alive()
        poller.kill()
    met = statuses == {200: REQUESTS} and polled_throughout and longest_s.value <= LIVENESS_S
    served = f"{statuses[200]} of {REQUESTS} served in {elapsed_s:.1f} s"
    print(f"{policy:12} {served}; the slowest /liveness took {longest_s.value:.3f} s  {'ok' if met else 'MISS'}")
    return met


def main():
    allow_many_sockets()
    model = fetch_model(DEFAULT_MODEL, weights=False)
    bodies = [json.dumps({"prompt": tokens(seed, PROMPT_TOKENS), "max_tokens": 20}) for seed in range(REQUESTS)]
    with tempfile.TemporaryDirectory() as folder, TimedFleet(model, ENGINES, folder) as fleet:
        met = [measure(fleet, model, policy, bodies) for policy in ["cache_aware", "least_load"] * ROUNDS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
