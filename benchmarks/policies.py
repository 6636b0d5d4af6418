"""`cache_aware` beside `round_robin` on two real workers: hit rate, time to first token, and the router's memory."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil

from tests.support.processes import Redis, Router, Worker
from tests.support.traffic import words
from worker.protocol.model_files import DEFAULT_MODEL

CHATS, TURNS, CLIENTS = 8, 5, 2
DOCUMENT_WORDS, QUESTION_WORDS, REPLY_TOKENS = 300, 30, 8
TARGET_ROUTER_MB = 200


def take_turn(client, number, messages):
    messages.append({"role": "user", "content": words((number, len(messages)), QUESTION_WORDS)})
    started_s = time.perf_counter()
    stream = client.chat.completions.create(
        model="m", messages=messages, max_tokens=REPLY_TOKENS, temperature=0, stream=True
    )
    next(stream)
    first_token_s = time.perf_counter() - started_s
    messages.append({"role": "assistant", "content": "".join(chunk.choices[0].delta.content or "" for chunk in stream)})
    return first_token_s


def play(router):
    """Each round gives every chat one turn, in an order that is random but the same for each policy."""
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0)
    chats = [(number, [{"role": "system", "content": words(number, DOCUMENT_WORDS)}]) for number in range(CHATS)]
    rng, waits_s = random.Random(0), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(TURNS):
            waits_s += pool.map(lambda chat: take_turn(client, *chat), rng.sample(chats, CHATS))
    return waits_s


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
                waits_s = play(router.ready(2))
                memory_mb.append(psutil.Process(router.process.pid).memory_info().rss / 1e6)
                print(
                    f"{policy:12} hit rate {router.get('/stats')['hit_rate']:.3f}, first token: mean "
                    f"{statistics.fmean(waits_s):.2f} s, median {statistics.median(waits_s):.2f} s; "
                    f"router {memory_mb[-1]:.0f} MB (target: under {TARGET_ROUTER_MB})"
                )
    return max(memory_mb) >= TARGET_ROUTER_MB


if __name__ == "__main__":
    raise SystemExit(main())
