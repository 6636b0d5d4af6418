"""One seeded run: a storm of faults, then calm, in which everything must come right."""

import asyncio
import random
import time
from functools import partial

from msgspec.json import encode

from router.replication.state_file import FleetPin
from tests.seeds.actors import Router, Worker
from tests.seeds.clients import WORKER_FAULTS
from tests.seeds.clock import run_virtually
from tests.seeds.network import Link, Network
from tests.support.placing import tokenized
from tests.support.rollouts import models
from worker.protocol.pins import NamedPin
from worker.protocol.redis_layout import FleetKeys

TICK_S = 0.2
HEALING_S = 40
WORKERS = ("blue-1", "blue-2", "green")
SESSIONS = range(3)
FAULTS = ["worker", "router", "fail_over", "fail_over", "empty", "redis", "http", "reset"]
ORDERS = ["apply", "apply", "roll_back", "drain", "pin", "pin"]
RULES = {"steps": [50, 100], "step_s": 0.2, "ready_timeout_s": 2, "gates": {"min_samples": 1}}
BLUE = models({"name": "blue", "leases": {"id_prefix": "blue"}}, rollout=RULES)
GREEN = models({"name": "green", "urls": ["http://green:1"]}, rollout=RULES)
SMALL_LIMITS = {  # so that a short run meets them
    "worker.publisher.log.CHANGE_BLOCKS": 4,
    "worker.publisher.log.KEPT_CHANGES": 6,
    "worker.publisher.log.SNAPSHOT_PAGE_BLOCKS": 4,
    "worker.publisher.redis_writer.KEPT_CHANGES": 5,
    "worker.publisher.redis_writer.CHANGES_PER_WRITE": 3,
    "router.fleet.feeds.redis_reader.READ_CHANGES": 2,
    "router.fleet.feeds.redis_reader.LOADS_AT_ONCE": 1,
    "router.fleet.feeds.redis_reader.TURN_BYTES": 500,
}


class World:
    """Three workers, two routers and a Redis. The seed decides every fault and every delay."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.network = Network(self.rng)
        self.events = []
        self.history = {}  # each worker's cache, by epoch and change number
        self.routers = {}
        self._processes = {}

    def run(self):
        link = partial(Link, self.network)
        patches = {"router.fleet.feeds.leases.RedisLink": link, "worker.publisher.redis_writer.RedisLink": link}
        patches["secrets.token_hex"] = lambda _: f"{self.rng.getrandbits(64):016x}"
        run_virtually(self._main, SMALL_LIMITS | patches)

    async def _main(self):
        async with asyncio.TaskGroup() as self._tasks:
            for name in (*WORKERS, "router-1", "router-2"):
                self._start(name)
            await self._storm()
            await self._heal()
            for name in list(self._processes):
                self._stop(name)
        for wait_s, allowed in (
            (65, {FleetKeys().pins, FleetKeys().rollout, FleetKeys().sessions}),
            (1800, {FleetKeys().pins, FleetKeys().rollout}),
        ):
            await asyncio.sleep(wait_s)
            left = self.network.redis.live_keys() - allowed
            assert not left, f"left in Redis: {left}"

    async def _storm(self):
        self.network.mishap_rate = self.rng.choice([0, 0.02, 0.05, 0.2])
        if self.rng.random() < 1 / 3:
            self.network.broken["http://green:1"] = self.rng.choice(list(WORKER_FAULTS))
        faults = self.rng.sample(FAULTS, self.rng.randint(1, len(FAULTS)))
        for _ in range(self.rng.randint(8, 20)):
            await self._tick()
            self.network.replicate()
            if self.rng.random() < 0.3:
                self._inject(self.rng.choice(faults))
            if self.rng.random() < 0.25:
                self._order(self.rng.choice(ORDERS))
            for _ in range(self.rng.choice([1, 1, 3])):
                self._send_request()

    async def _heal(self):
        network = self.network
        network.mishap_rate = 0
        network.http_down = False
        self._note("calm")
        until_s = time.monotonic() + HEALING_S
        while network.redis_state != "well":
            wrong = next(self._wrong_indexes(), None)
            if not wrong:
                break
            assert time.monotonic() < until_s, f"without Redis, {wrong}"
            await self._tick()
        network.redis_state = "well"
        while wrong := next(self._violations(), None):
            assert time.monotonic() < until_s, f"{HEALING_S} s after the last fault, {wrong}"
            for router in self.routers.values():
                for name in router.store.state.drained:
                    router.start(lambda router, name=name: router.operations.drain(name, False))
            if any(router.store.state.rollout for router in self.routers.values()):
                self._send_request()
            await self._tick()
        self._note("healed")
        self.network.counts.update(entry.outcome for entry in self.routers["router-1"].store.state.history[1:])

    async def _tick(self):
        """At any time, an index that is at some change equals the cache as it was at that change."""
        await asyncio.sleep(TICK_S * self.rng.uniform(0.5, 1.5))
        for router in self.routers.values():
            stable = router.store.state.stable
            if stable and self.network.broken:
                assert stable.models[0].pools[0].name == "blue", "a broken pool was promoted"
            for view in router.placer.workers:
                assert view.in_flight >= 0 and view.requests >= 0
                index = view.kv_cache.index
                cache = self.history.get((index.epoch, index.seq)) if index else None
                if cache is not None:
                    assert dict(index.tiers.items()) == cache, f"the index of {view.id} is wrong at {index.seq}"

    def _send_request(self):
        prompt = [token for _ in range(self.rng.randint(1, 4)) for token in [self.rng.randrange(2)] * 4] + [9]
        session = self.rng.choice([None, *SESSIONS])
        self._any_router(lambda router: router.clients.request(prompt, session))

    def _any_router(self, call):
        if self.routers:
            self.rng.choice(list(self.routers.values())).start(call)

    def _inject(self, fault):
        rng = self.rng
        network = self.network
        if fault in ("worker", "router"):
            name = rng.choice(WORKERS if fault == "worker" else ("router-1", "router-2"))
            if name in self._processes:
                self._stop(name)
                asyncio.get_running_loop().call_later(rng.choice([0, 0.3, 2]), self._start, name)
        elif fault in ("fail_over", "empty"):
            network.fail_over(empty=fault == "empty")
        elif fault == "redis":
            network.redis_state = rng.choice(["down", "frozen", "full"]) if network.redis_state == "well" else "well"
        elif fault == "http":
            network.http_down = not network.http_down
        elif network.workers:
            rng.choice(list(network.workers.values())).reset()
        self._note(fault, network.redis_state if fault == "redis" else "")

    def _order(self, order):
        rng = self.rng
        pin = FleetPin(NamedPin(rng.choice("ab"), prompt="text"), rng.random())
        calls = {
            "apply": lambda router: router.operations.apply(rng.choice([GREEN, GREEN, BLUE]), None),
            "roll_back": lambda router: router.operations.roll_back(rng.choice([None, None, 1]), None, False),
            "drain": lambda router: router.operations.drain(rng.choice(WORKERS), True),
            "pin": lambda router: router.pins.put(pin) if rng.random() < 0.7 else router.pins.delete(pin.pin.name),
        }
        self._any_router(calls[order])
        self._note(order)

    def _start(self, name):
        if name in WORKERS:
            process = self.network.workers[f"http://{name}:1"] = Worker(name, self.history)
        else:
            process = self.routers[name] = Router(self.network, BLUE)
        self._processes[name] = process, self._tasks.create_task(process.run())
        self._note("start", name)

    def _stop(self, name):
        process, task = self._processes.pop(name)
        process.link.killed = self.rng.random() < 0.5
        self.routers.pop(name, None)
        self.network.workers.pop(f"http://{name}:1", None)
        task.cancel()
        self._note("kill" if process.link.killed else "stop", name)

    def _note(self, event, detail=""):
        self.network.counts[event] += 1
        self.events.append(f"{time.monotonic() - 1000:9.6f} {event} {detail}")

    def _violations(self):
        if len(self._processes) < len(WORKERS) + 2 or not all(router.serving for router in self.routers.values()):
            yield "a process has not started"
        if len(self.network.servers) > 1:
            yield "the old master is still there"
        first, second = self.routers.values()
        stored = self.network.redis.run("HGET", FleetKeys().rollout, "state")
        if first.store.state != second.store.state or stored != encode(first.store.state):
            yield "the routers and Redis disagree on the revisions"
        if first.store.state.rollout:
            yield f"the rollout still runs: {first.controller.report()['message']}"
        if first.pins.pins != second.pins.pins:
            yield "the routers disagree on the pins"
        homes = [[router.placer.sessions.home(key, time.monotonic()) for key in SESSIONS] for router in (first, second)]
        if homes[0] != homes[1]:
            yield f"the routers disagree on the sessions: {homes}"
        yield from self._wrong_indexes()
        for router in (first, second):
            yield from router.clients.violations()
            yield from self._router_violations(router)

    def _wrong_indexes(self):
        for router in self.routers.values():
            for view in router.placer.workers:
                index = view.kv_cache.index
                worker = self.network.workers.get(view.url)
                if worker and (
                    not index or (index.epoch, dict(index.tiers.items())) != (worker.feed.log.epoch, worker.cache)
                ):
                    yield f"the index of {view.id} is not its cache"

    def _router_violations(self, router):
        colour = router.store.state.stable.models[0].pools[0].name
        if sorted(view.id for view in router.placer.workers) != [name for name in WORKERS if name.startswith(colour)]:
            yield f"a router's workers are not those of the pool {colour}"
        if len(router.placer.replicas) != 2:
            yield "a router counts a dead peer, or misses a live one"
        for member in router.fleet.members.values():
            view = member.view
            kv_cache = view.kv_cache
            speculative = kv_cache.speculative
            if (member.state, member.feed_source, kv_cache.current) != ("ready", "redis", True):
                yield f"{view.id} is {member.state}, with its feed from {member.feed_source}"
            kv_cache.match(tokenized([]), time.monotonic())  # which lets pending blocks expire
            counters = (
                view.in_flight,
                view.requests,
                view.context_tokens,
                view.step_work,
                view.queued_s(time.monotonic()),
            )
            if any(
                (
                    *counters,
                    view.kv_in_use.private_tokens,
                    view.kv_in_use.sampled_hashes,
                    speculative._entries,
                    speculative.pending,
                )
            ):
                yield f"a counter of {view.id} is not zero"
