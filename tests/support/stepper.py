"""Drives a scheduler and a runner step by step, with no thread and no clock."""

from tests.support.checked_runner import CheckedRunner
from worker.cache.blocks import TokenChain
from worker.cache.pool import BlockPool
from worker.engine.plan import Sampling
from worker.engine.request import Request
from worker.engine.scheduler import Limits, Scheduler


class Stepper:
    def __init__(
        self, device_blocks=16, host_blocks=0, block_size=4, runner=None, eviction="adaptive", overlap=False, **limits
    ):
        self.runner = runner or CheckedRunner(block_size, device_blocks, host_blocks)
        self.pool = BlockPool(block_size, self.runner.device_blocks, self.runner.host_blocks, eviction)
        self.scheduler = Scheduler(self.pool, Limits(self.runner.max_context_tokens, **limits))
        self.now_s = 0.0
        self.outputs = []
        self._overlap, self._in_flight = overlap, None

    def add(self, prompt, max_tokens=1, salt=None, **options):
        chain = TokenChain(prompt, self.pool.block_size, salt)
        request = Request(chain, sampling=Sampling(temperature=0), max_tokens=max_tokens, **options)
        self.scheduler.add(request, self.now_s)
        return request

    def step(self):
        step = self.scheduler.schedule(self.now_s)
        done = step, self.runner.run(step.plan)
        if self._overlap:
            done, self._in_flight = self._in_flight, done
        if done:
            self.outputs += self.scheduler.commit(*done, self.now_s)
        return step

    def drain(self):
        for _ in range(10_000):
            if not self.scheduler.busy:
                if self._in_flight:
                    self.step()
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def run(self, prompt, max_tokens=1, **options):
        request = self.add(prompt, max_tokens, **options)
        self.drain()
        return request

    def stats(self):
        return self.scheduler.hits.stats(self.scheduler.pins.pinned_blocks, self.now_s)


def output(request):
    return request.chain.tokens[request.prompt_tokens :].tolist()
