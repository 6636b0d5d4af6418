"""Replaces every real worker under a workload of long shared system prompts, with warming and without.

Each request has one of a few system prompts and a question of its own, and is sent at a fixed rate.
"""

import itertools
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from tests.support.processes import Router, Worker
from tests.support.rollouts import model, pool, write_fleet
from tests.support.traffic import words
from worker.rendering.model_files import DEFAULT_MODEL

SYSTEM_PROMPTS, SYSTEM_WORDS, QUESTION_WORDS = 4, 400, 12
GAP_S, SETTLING_REQUESTS, MEASURED_REQUESTS, AFTER_REQUESTS = 0.8, 32, 24, 8
ROLLOUT = {
    "steps": [25, 50, 100],
    "step_s": 3,
    "gates": {"min_samples": 5, "max_ttft_ratio": 1000, "max_hit_rate_drop": 1},
}
TARGET_SHARE = 0.9


def ask(client, number):
    system = words(random.Random(number).randrange(SYSTEM_PROMPTS), SYSTEM_WORDS)
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": words(("q", number), QUESTION_WORDS)},
    ]
    started_s = time.perf_counter()
    *_, last = client.chat.completions.create(
        model="m", messages=messages, max_tokens=1, stream=True, stream_options={"include_usage": True}
    )
    return time.perf_counter() - started_s, last.usage.prompt_tokens, last.usage.prompt_tokens_details.cached_tokens


def figures(replies):
    waits_s = sorted(reply[0] for reply in replies)
    hit_rate = sum(reply[2] for reply in replies) / sum(reply[1] for reply in replies)
    return hit_rate, f"hit rate {hit_rate:.3f}, p99 first token {waits_s[len(waits_s) * 99 // 100]:.2f} s"


def roll_out(router, next_file):
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0)
    numbers = itertools.count()
    with ThreadPoolExecutor(64) as threads:

        def send(count):
            return [(threads.submit(ask, client, next(numbers)), time.sleep(GAP_S))[0] for _ in range(count)]

        for future in send(SETTLING_REQUESTS):
            future.result()
        before, during = send(MEASURED_REQUESTS), []
        applied = threads.submit(router.cli, "apply", next_file, "--wait")
        while not applied.done():
            during += send(1)
        during += send(AFTER_REQUESTS)
    assert applied.result().returncode == 0, applied.result().stderr
    return [[future.result() for future in futures] for futures in (before, during)]


def main():
    shares = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(DEFAULT_MODEL) as a,
        Worker(DEFAULT_MODEL) as b,
        Worker(DEFAULT_MODEL) as c,
        Worker(DEFAULT_MODEL) as d,
    ):
        files = [
            write_fleet(
                Path(folder, f"{name}.yaml"), model(pool(name, *workers), source=DEFAULT_MODEL, rollout=ROLLOUT)
            )
            for name, workers in (("blue", (a, b)), ("green", (c, d)))
        ]
        for label, flags in (("warmed", []), ("unwarmed", ["--no-warming"])):
            for worker in (a, b, c, d):
                worker.ready().post("/reset_prefix_cache")
            with Router("--config", files[0], *flags) as router:
                before, during = roll_out(router.ready(2), files[1])
            (level, before_words), (kept, during_words) = figures(before), figures(during)
            shares[label] = kept / level
            print(f"{label:9} before: {before_words}; rollout ({len(during)} requests): {during_words}", flush=True)
            print(f"{'':9} {shares[label]:.2f} of the hit rate before (target, when warmed: over {TARGET_SHARE})")
    return shares["warmed"] <= TARGET_SHARE


if __name__ == "__main__":
    raise SystemExit(main())
