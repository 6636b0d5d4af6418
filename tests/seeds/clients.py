"""Clients that take their requests through a router's real dispatcher, and meet every outcome on the way."""

import asyncio
import itertools
import time

from router.dispatch.contract import Arrival, Breakage, Ending, Facts
from tests.support.placing import tokenized
from worker.protocol.errors import RequestError
from worker.protocol.stream_events import Usage

# What a broken pool answers to everything, and any worker now and then.
WORKER_FAULTS = {
    "server_error": lambda: Facts(500),
    "error_event": lambda: Facts(200, Breakage("an error event", named_status=500)),
    "error_event_400": lambda: Facts(200, Breakage("an error event", named_status=400)),
    "empty_stream": lambda: Facts(200, Breakage("no answer")),
    "timed_out": lambda: Facts(None, Breakage("no answer in time", timed_out=True)),
    "unauthorized": lambda: Facts(401),
    "busy": lambda: Facts(429),
    "asleep": lambda: Facts(503, retry_after_s=1),
}
REQUEST_FAULTS = {"bad_request": 400, "not_implemented": 501, "fails_everywhere": 500}
OTHER_OUTCOMES = ("served", "unreachable", "broken_midway", "client_left", "own_fault", "held", "retried")
OUTCOMES = (*WORKER_FAULTS, *REQUEST_FAULTS, *OTHER_OUTCOMES)


class Clients:
    """Those of one router."""

    def __init__(self, network, dispatcher):
        self.sent = 0
        self.running = 0
        self._network = network
        self._dispatcher = dispatcher
        self._numbers = itertools.count()

    async def request(self, prompt, session):
        network = self._network
        patience_s = network.rng.uniform(0, 0.2) if self._is_unlucky() else None
        own_fault = network.rng.choice(list(REQUEST_FAULTS)) if self._is_unlucky() else None
        self.sent += 1
        opened = await self._dispatcher.open(Arrival(str(next(self._numbers)), "/v1/completions", time.monotonic()))
        self.running += 1
        ending = Ending()
        try:
            async with asyncio.timeout(patience_s):
                ending = await self._attempts(opened, prompt, session, own_fault)
        except TimeoutError:
            network.counts["client_left"] += 1
        except RequestError as error:
            ending = Ending.of_status(error.status)
        finally:
            opened.close(ending)
            self.running -= 1

    async def _attempts(self, opened, prompt, session, own_fault):
        counts = self._network.counts
        request = tokenized(prompt, session=session, model="m")
        tried = []
        while True:
            asked_s = time.monotonic()
            attempt = await opened.next(request)
            [leg] = attempt.legs
            assert leg.worker_id not in tried, "a request went to one worker twice"
            counts["held"] += time.monotonic() > asked_s
            counts["retried"] += bool(tried)
            tried.append(leg.worker_id)
            await asyncio.sleep(self._network.rng.uniform(0, 0.1))
            name, facts = await self._answer(attempt, leg.url, prompt, own_fault)
            counts[name] += 1
            attempt.end(facts)
            if name in ("served", "broken_midway", "own_fault"):
                return Ending({"served": "served", "broken_midway": "broken", "own_fault": "failed"}[name])

    async def _answer(self, attempt, url, prompt, own_fault):
        network = self._network
        worker = network.workers.get(url)
        if worker is None:
            return "unreachable", Facts(None, Breakage("refused", unreachable=True))
        fault = network.broken.get(url) or (self._is_unlucky() and network.rng.choice(list(WORKER_FAULTS)))
        if fault:
            if network.rng.random() < 0.5:  # it had sent its preamble
                attempt.prefill_done()
            return fault, WORKER_FAULTS[fault]()
        if own_fault:
            return own_fault, Facts(REQUEST_FAULTS[own_fault])
        usage = Usage(len(prompt), worker.serve(prompt), 2)
        attempt.prefill_done()
        attempt.output()
        await asyncio.sleep(network.rng.uniform(0, 0.3))
        if not self._is_unlucky():
            return "served", Facts(200, usage=usage)
        if network.rng.random() < 0.5:
            return "broken_midway", Facts(200, Breakage("no proper end"))
        return "own_fault", Facts(200, own_fault=True)

    def _is_unlucky(self):
        return self._network.rng.random() < self._network.mishap_rate

    def violations(self):
        """Once all is calm."""
        core = self._dispatcher.core
        if self.running or core.queue:
            yield "a request has not ended"
        if core.log.outcomes.total() != self.sent:
            yield f"{self.sent} requests were opened, and {core.log.outcomes.total()} closed"
        if any(core.tenants.running.values()):
            yield "a tenant's count of requests is not zero"
        if any(breaker.probe or breaker.suspected for breaker in core.placer.breakers._by_worker.values()):
            yield "an attempt was never judged"
