"""How much faster a cached 900-token prompt answers than a cold one, through the router."""

import statistics
import time

from tests.support.processes import Router, Worker
from tests.support.traffic import cached, tokens
from worker.rendering.model_files import DEFAULT_MODEL

PROMPT_TOKENS = 900
PROMPTS = 5
TARGET_RATIO = 0.15


def timed_s(router, prompt, expected_hit):
    started_s = time.perf_counter()
    assert cached(router.complete(prompt)) == expected_hit
    return time.perf_counter() - started_s


def main():
    with Worker(DEFAULT_MODEL) as worker, Router("--worker-urls", worker.url, "--model", DEFAULT_MODEL) as router:
        router.ready().complete(tokens("warm-up", PROMPT_TOKENS))
        prompts = [tokens(seed, PROMPT_TOKENS) for seed in range(PROMPTS)]
        cold_s, cached_s = (statistics.median(timed_s(router, each, hit) for each in prompts) for hit in (0, 896))
    ratio = cached_s / cold_s
    print(f"cold {cold_s:.3f} s, cached {cached_s:.3f} s, ratio {ratio:.3f} (target: under {TARGET_RATIO})")
    return ratio >= TARGET_RATIO


if __name__ == "__main__":
    raise SystemExit(main())
