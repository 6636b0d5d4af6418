"""`cache_aware` beside `round_robin` on two real workers: hit rate, time to first token, and the router's memory."""

import asyncio

import psutil

from router.tools.demo.chats import play, rounds
from tests.support.processes import Redis, Router, Worker
from worker.rendering.model_files import DEFAULT_MODEL

CHATS, TURNS, CLIENTS = 8, 5, 2
TARGET_ROUTER_MB = 200


def main():
    memory_mb = []
    with (
        Redis() as redis,
        Worker(DEFAULT_MODEL, "--redis-url", redis.url) as first,
        Worker(DEFAULT_MODEL, "--redis-url", redis.url) as second,
    ):
        for policy in ("round_robin", "cache_aware"):
            for worker in (first, second):
                worker.ready().post("/reset_prefix_cache")
            with Router("--redis-url", redis.url, "--model", DEFAULT_MODEL, "--policy", policy) as router:
                figures = asyncio.run(play(router.ready(2).url, rounds(CHATS, TURNS), CLIENTS)).document()
                memory_mb.append(psutil.Process(router.process.pid).memory_info().rss / 1e6)
                print(
                    f"{policy:12} hit rate {router.get('/stats')['hit_rate']:.3f}, first token: mean "
                    f"{figures['ttft_mean_s']:.2f} s, median {figures['ttft_p50_s']:.2f} s; "
                    f"router {memory_mb[-1]:.0f} MB (target: under {TARGET_ROUTER_MB})"
                )
    return max(memory_mb) >= TARGET_ROUTER_MB


if __name__ == "__main__":
    raise SystemExit(main())
