"""What statistics and the feed add to a worker's step.

The difference is far below the noise of a real step, so it is isolated: the same evicting workload runs with and
without them on a model that only sleeps, and the extra CPU of the whole process is set beside the real step's time.
"""

import asyncio
import statistics
import time

import uvloop

from tests.support.processes import Redis
from tests.support.traffic import tokens
from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import Sampled, Sampling
from worker.engine.request import Request
from worker.engine.scheduler import Limits
from worker.model.loading import load_runner
from worker.model.sizing import default_step_tokens
from worker.protocol.feed import Announcement, Load
from worker.publisher.feed import Feed
from worker.publisher.redis_writer import RedisWriter
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model

CACHE_BLOCKS, RUNNING, ROUNDS = 128, 8, 5
PROMPTS = [tokens(seed % 12, 200 + seed) for seed in range(24)]
SLEEP_S = 0.01
TARGET_SHARE = 0.03


class CountingRunner:
    overlaps = False

    def __init__(self, model=None):
        self.steps = 0
        self._model = model

    def launch(self, plan):
        self.steps += 1
        if self._model:
            return self._model.launch(plan)
        time.sleep(SLEEP_S)
        return lambda: Sampled([1 for chunk in plan.chunks if chunk.sampling])


def switch_statistics_off(scheduler):
    def nothing(*_):
        pass

    history = scheduler.pool.history
    history.add = history.forget = scheduler.hits.record = scheduler.hits.recoverable_blocks = nothing


async def run(runner, redis_url=None):
    """Seconds of CPU and of wall clock for each step. With a Redis, statistics and the feed are on."""
    runner.vocab_size = 1 << 16
    feed = Feed(Announcement("w", "http://127.0.0.1:1", ("m",), 16, 16 * CACHE_BLOCKS), Load) if redis_url else None
    engine = Engine(runner, BlockPool(16, CACHE_BLOCKS), Limits(8192, default_step_tokens("torch"), RUNNING), feed)
    loop, ended, writing = asyncio.get_running_loop(), asyncio.Semaphore(0), None
    if redis_url:
        writer = RedisWriter(redis_url, feed)
        writing = asyncio.create_task(writer.run())
        while writer.problem:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    else:
        with engine.loop.scheduler() as scheduler:
            switch_statistics_off(scheduler)
    requests = [Request(engine.chain(each), sampling=Sampling(0), max_tokens=24 + len(each) % 17) for each in PROMPTS]
    cpu_s, wall_s = time.process_time(), time.perf_counter()
    engine.submit("id", requests, lambda output: output.finish_reason and loop.call_soon_threadsafe(ended.release))
    for _ in requests:
        await ended.acquire()
    result = (time.process_time() - cpu_s) / runner.steps, (time.perf_counter() - wall_s) / runner.steps
    engine.close()
    if writing:
        writing.cancel()
        await asyncio.wait([writing])
    return result


async def measure(redis_url):
    extra_s = [(await run(CountingRunner(), redis_url))[0] - (await run(CountingRunner()))[0] for _ in range(ROUNDS)]
    model = load_runner(fetch_model(DEFAULT_MODEL, weights=True), cache_tokens=16 * CACHE_BLOCKS)
    return statistics.median(extra_s), (await run(CountingRunner(model)))[1], model.compute.device


def main():
    with Redis() as redis:
        extra_s, step_s, device = uvloop.run(measure(redis.url))
    print(
        f"statistics and feed: {extra_s * 1e6:.0f} µs of CPU a step; a real step on {device}: {step_s * 1e3:.0f} ms; "
        f"share {extra_s / step_s:.2%} (target: under {TARGET_SHARE:.0%})"
    )
    return extra_s / step_s >= TARGET_SHARE


if __name__ == "__main__":
    raise SystemExit(main())
