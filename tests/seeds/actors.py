"""Workers and routers, put together from the shipped parts. Only their engines and their clients are stand-ins."""

import asyncio
import contextlib
import secrets

from router.config.policy_loading import PolicyLoader
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.live import LiveDispatcher
from router.fleet.feeds.leases import Leases
from router.fleet.fleet import Fleet
from router.fleet.pools import Pools
from router.fleet.runner import FleetRunner
from router.replication.canary_reports import CanaryReports
from router.replication.peers import Peers
from router.replication.pin_store import PinStore
from router.replication.revision_store import RolloutStore
from router.rollout.controller import Controller
from router.rollout.operations import Operations
from router.scheduling.index import ON_DEVICE, ON_HOST
from router.scheduling.placer import Placer
from router.scheduling.replicas import Replicas
from router.scheduling.tenants import Tenants
from router.telemetry.request_log import RequestLog
from tests.seeds.clients import Clients
from tests.seeds.network import Control
from worker.net.redis_link import REDIS_FAULTS
from worker.protocol.errors import RequestError
from worker.protocol.feed import Announcement, Load, Tier
from worker.protocol.hashing import block_hashes
from worker.publisher.feed import Feed
from worker.publisher.redis_writer import RedisWriter

REDIS_URL = "redis+sentinel://sentinel/master"
BLOCK_SIZE = 4
CACHE_TOKENS = 32  # so that a second request may have to wait in the router's queue
PLACES = {Tier.DEVICE: ON_DEVICE, Tier.HOST: ON_HOST}


class Tokenizer:
    """Stands in for a renderer. The simulated requests are token ids already."""

    fingerprint = "same"

    def chat_model(self, _rules):
        return None


class Worker:
    """It keeps its last two prompts on the device, and the one before on the host."""

    def __init__(self, name, history):
        self.id = name
        self.url = f"http://{name}:1"
        self.feed = Feed(Announcement(name, self.url, ("m",), BLOCK_SIZE, CACHE_TOKENS, fingerprint="same"), Load)
        self.writer = RedisWriter(REDIS_URL, self.feed)
        self.link = self.writer._redis
        self.cache = {}
        self._chains = []
        self._history = history
        self._publish(reset=False)

    async def run(self):
        try:
            await self.writer.run()
        finally:
            self.feed.close()

    def serve(self, prompt):
        chain = block_hashes(prompt, BLOCK_SIZE)
        cached_tokens = BLOCK_SIZE * sum(block in self.cache for block in chain[: (len(prompt) - 1) // BLOCK_SIZE])
        self._chains = [*self._chains[-2:], chain]
        self._publish(reset=False)
        return cached_tokens

    def reset(self):
        self._chains = []
        self._publish(reset=True)

    def _publish(self, reset):
        tiers = {block: Tier.HOST for chain in self._chains[:-2] for block in chain}
        tiers |= {block: Tier.DEVICE for chain in self._chains[-2:] for block in chain}
        before = self.cache
        self.cache = {block: PLACES[tier] for block, tier in tiers.items()}
        moves = {block: tiers.get(block) for block in before | tiers if before.get(block) != self.cache.get(block)}
        if moves:
            self.feed.record(moves, reset)
        self._history[self.feed.log.epoch, self.feed.log.seq] = self.cache


def unwarmed_runner(fleet, placer, network, leases, pools, tasks):
    async def warm(_):
        pass

    return FleetRunner(fleet, placer, Control(network), leases, pools, tasks, warm, abandon=lambda *_: None)


class Router:
    """A router's fleet, dispatcher, stores and rollout controller, without its proxy."""

    def __init__(self, network, models):
        self.leases = Leases(REDIS_URL)
        self.link = self.leases.redis
        self._load_changed = asyncio.Event()
        self.placer = Placer("cache_aware", Replicas(secrets.token_hex(8), self._load_changed.set))
        self.store = RolloutStore(self.link)
        self.pins = PinStore(self.link)
        self.serving = False
        self._network = network
        self._models = models

    async def run(self):
        async with asyncio.TaskGroup() as self.tasks:
            pools = Pools(Tokenizer(), None, True, None)
            self.fleet = Fleet(self.placer)
            core = Dispatcher(self.fleet, self.placer, Tenants(), RequestLog(self.placer, compares_prompts=False))
            self.clients = Clients(self._network, LiveDispatcher(core, None, None))
            runner = unwarmed_runner(self.fleet, self.placer, self._network, self.leases, pools, self.tasks)
            self.controller = Controller(
                runner, self.store, self.placer.replicas, self._models, "file", PolicyLoader(), CanaryReports(self.link)
            )
            self.operations = Operations(self.controller, self.fleet)
            await self.controller.start()
            peers = Peers(self.placer, self.leases, self._load_changed, lambda: None)
            self.tasks.create_task(self.leases.run(runner.follow_leases))
            self.tasks.create_task(peers.run())
            self.tasks.create_task(self.controller.run())
            self.serving = True
            while True:
                with contextlib.suppress(*REDIS_FAULTS):
                    await self.pins.refresh()
                await asyncio.sleep(1)

    def start(self, call):
        """An operator's or a client's call, which may be refused."""

        async def attempt():
            with contextlib.suppress(RequestError):
                await call(self)

        if self.serving:
            self.tasks.create_task(attempt())
