"""A fleet of 1,000 workers and 10 million blocks: one decision, the index, the feed, and a start. Exits 1 on a miss.

The first three run the shipped placement code in this process. The start is a real router beside a real Redis, into
which 1,000 stand-in engines have published.
"""

import gc
import random
import time
from statistics import median

import psutil

from tests.support.placing import Placing, tokenized
from tests.support.processes import Redis, Router, http, wait_for
from tests.support.quick_engine import BLOCK_SIZE, QuickEngines
from worker.net.http import allow_many_sockets
from worker.protocol.feed import Change, decode_message, encode_message
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model

WORKERS, WORKER_BLOCKS, PROMPT_TOKENS, OPENING_TOKENS = 1000, 10_000, 32_000, 2000
CHANGE_BLOCKS = 128  # stored, and as many evicted: the prefill of 2,048 tokens in a full cache
rng = random.Random(0)


def random_tokens(count):
    return [rng.randrange(50_000) for _ in range(count)]


def timed(function, *arguments):
    started_s = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started_s


def fill_and_churn(fleet):
    """Fills every cache through the feed, then replaces all that it holds, oldest first, twice over."""
    change_bytes, per_fill = 8 * CHANGE_BLOCKS, -(-WORKER_BLOCKS // CHANGE_BLOCKS)
    before_bytes, times_s = psutil.Process().memory_info().rss, []

    def apply(worker, line):
        fleet.placer.apply(worker, decode_message(line), fleet.now_s)

    for step in range(3 * per_fill):
        stored = random.Random(step).randbytes(WORKERS * change_bytes)
        gone = random.Random(step - per_fill).randbytes(WORKERS * change_bytes) if step >= per_fill else b""
        for number, worker in enumerate(fleet.placer.workers):
            part = slice(number * change_bytes, (number + 1) * change_bytes)
            change = Change(epoch="epoch", seq=step + 1, device=stored[part], gone=gone[part])
            times_s.append(timed(apply, worker, encode_message(change)))
    blocks = sum(worker.kv_cache.cached_blocks for worker in fleet.placer.workers)
    assert blocks >= WORKERS * WORKER_BLOCKS
    churn_s = times_s[per_fill * WORKERS :]
    return {
        "the index, bytes a block": ((psutil.Process().memory_info().rss - before_bytes) / blocks, 64),
        "its longest pause, ms": (1e3 * max(*times_s, timed(gc.collect)), 20),
        "the feed, µs a block change": (1e6 * sum(churn_s) / (len(churn_s) * 2 * CHANGE_BLOCKS), 1),
    }


def decide(fleet):
    """Every worker holds the opening and has up to eight requests. Half of the prompts return to a conversation."""
    branch_point, times_s = random_tokens(OPENING_TOKENS), []
    for name in fleet.workers:
        fleet.publish(name, branch_point)
        for _ in range(rng.randrange(9)):
            fleet.answer(fleet.send(branch_point + random_tokens(50), only=[name]))
    for number in range(200):
        prompt = branch_point + random_tokens(PROMPT_TOKENS - OPENING_TOKENS)
        if number % 2:
            fleet.publish(rng.choice(list(fleet.workers)), prompt[:-500])
        (asked := tokenized(prompt)).chains(BLOCK_SIZE)
        times_s.append(timed(fleet.placer.decide, asked, fleet.placer.workers, fleet.now_s))
    return {"one decision, ms": (1e3 * max(median(times_s[::2]), median(times_s[1::2])), 1)}


def in_process():
    gc.freeze()  # as the router does once it has loaded
    fleet = Placing([])
    for number in range(WORKERS):
        fleet.add(f"w{number}", capacity_tokens=WORKER_BLOCKS * BLOCK_SIZE)
    return fill_and_churn(fleet) | decide(fleet)


def start():
    folder, body = fetch_model(DEFAULT_MODEL, weights=False), {"messages": [{"role": "user", "content": "Hi"}]}

    def members(redis):
        return sum(map(redis.client.scard, redis.client.scan_iter(count=10_000, _type="set")))

    def exact(router):
        time.sleep(0.5)  # listing 1,000 workers is work for the router too
        found = [worker for worker in router.workers().values() if worker["index"] == "exact"]
        return sum(worker["cached_blocks"] >= WORKER_BLOCKS for worker in found) == WORKERS

    with Redis() as redis:
        flags = "--model", folder, "--redis-url", redis.url
        with QuickEngines(WORKERS, *flags, "--blocks", WORKER_BLOCKS):
            wait_for(lambda: time.sleep(2) or members(redis) >= WORKERS * WORKER_BLOCKS, 600)
            started_s, redis_bytes = time.perf_counter(), redis.client.info("memory")["used_memory"]
            with Router(*flags) as router:
                wait_for(lambda: http.post(f"{router.url}/v1/chat/completions", json=body).status_code == 200, 120)
                serving_s = time.perf_counter() - started_s
                wait_for(lambda: exact(router), 300)
                exact_s, process = time.perf_counter() - started_s, psutil.Process(router.process.pid)
                time.sleep(5)
                return {
                    "start: first reply, s": (serving_s, None),
                    "start: exact, s": (exact_s, 30),
                    "then idle: cores": (process.cpu_percent(10) / 100, None),
                    "then idle: router's MB": (process.memory_info().rss / 1e6, None),
                    "Redis, bytes a block": (redis_bytes / (WORKERS * WORKER_BLOCKS), None),
                }


def main():
    allow_many_sockets()
    missed = False
    for part in (in_process, start):
        for name, (value, limit) in part().items():
            verdict = "" if limit is None else f"  under {limit}: {'ok' if value < limit else 'MISS'}"
            missed |= verdict.endswith("MISS")
            print(f"{name:30}{value:10.2f}{verdict}", flush=True)
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
