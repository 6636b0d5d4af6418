"""One policy on one trace: routers, workers and the messages between them.

A router here learns only what a live one does: the feed, load reports, its peers' reports, first tokens and ends.
"""

import math
import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from worker.engines.transfers import NIXL
from worker.protocol.feed import Announcement, Change, Load, Moves
from worker.protocol.hashing import TOKEN_BYTES, chain_root
from worker.publisher.log import FeedLog

from ...config.policy_loading import PolicyLoader
from ...config.schema import SplitMode
from ...scheduling.index import BlockIndex
from ...scheduling.peering import Peering
from ...scheduling.placer import Placer
from ...scheduling.policies import Policies
from ...scheduling.replicas import Replicas, Report
from ...scheduling.request import TokenizedRequest, Traits
from ...scheduling.worker_view import WorkerView
from ...telemetry.miss_attribution import Misses
from .client import Client
from .clock import Clock
from .engine import SimulatedEngine, Timing
from .network import Network
from .own_engine import OwnEngine
from .results import Run, Served, session_turns
from .routers import SimulatedRouter
from .stock_engine import StockEngine
from .trace import Trace, TraceRequest
from .turns import ABANDONED, Turns

CONVERSATION_BLOCKS = 2  # how much of a prompt names its conversation, for `consistent_hash`


class Scenario(Struct, frozen=True, kw_only=True):
    """The simulated fleet: its workers, their speed and caches, and its routers."""

    workers: int = 8
    cache_tokens: int = 430_080
    host_cache_tokens: int = 0
    engine: str = "stock"
    eviction: str = "adaptive"
    timing: Timing = Timing()
    slowdowns: tuple[float, ...] = ()  # of the first workers; the others have 1
    own_cache_tokens: tuple[int, ...] = ()  # of the first workers; the others have `cache_tokens`
    speed: float = 1.0
    streamed: bool = True  # if not, the router sees nothing of a reply until its end
    routers: int = 1
    feed_delay_s: float = 0.0
    report_interval_s: float = 1.0  # between an engine's load reports
    peer_delay_s: float = 0.01
    resizes: tuple[tuple[float, int], ...] = ()  # when, and how many workers join or (below 0) drain
    link_gb_per_s: float = 0.0  # with host tiers, workers copy prefixes from each other
    prefill_workers: int = 0  # the first workers only compute prompts; for the stock engine
    split: SplitMode = "auto"
    seed: int = 0

    def cache_tokens_of(self, number: int) -> int:
        return self.own_cache_tokens[number] if number < len(self.own_cache_tokens) else self.cache_tokens


def user_policies(policy: str) -> dict[str, Any]:
    """A new instance, unless `policy` is one of ours. Raises SetupError."""
    loader = PolicyLoader([Path.cwd()])
    loader.load_from_flag(policy)
    return loader.loaded


class Simulation:
    """Plays a trace through routers and simulated engines, on a clock of its own."""

    def __init__(self, trace: Trace, scenario: Scenario, policy: str) -> None:
        self.scenario = scenario
        self.clock = Clock()
        self.engines: dict[str, SimulatedEngine] = {}
        self.served: list[Served] = []
        self.failures: Counter[str] = Counter()
        self.moved: Counter[str] = Counter()
        self.network = Network(self.clock, scenario.link_gb_per_s or math.inf)
        self.trace = trace
        self._turns = Turns(trace, scenario.speed)
        self._timed = iter(self._turns.timed())
        self._random = random.Random(scenario.seed)
        self._ended = 0
        self._on_end: Callable[[], None] = lambda: None
        self.routers = [self._new_router(number, policy) for number in range(scenario.routers)]

    def run(self, on_end: Callable[[], None] = lambda: None) -> "Simulation":
        self._on_end = on_end
        self._resize(self.scenario.workers)
        for time_s, count in self.scenario.resizes:
            self.clock.at(time_s, self._resize, count)
        self.clock.at(-self.scenario.report_interval_s, self._report)
        self._schedule_timed()
        self.clock.run(until=lambda: self._ended == len(self.trace.requests))
        return self

    def result(self) -> Run:
        misses = [astuple(router.dispatcher.log.misses.total.missed_tokens) for router in self.routers]
        totals = [sum(of_cause) for of_cause in zip(*misses, strict=True)]
        return Run(
            self.served,
            dict(self.failures),
            list(self.engines),
            Misses(*totals),
            session_turns(self.trace),
            dict(self.moved),
        )

    def complete(self, index: int, served: Served) -> None:
        self.served.append(served)
        self._count_ends(1)
        if following := self._turns.after(index):
            next_index, pause_s = following
            self.clock.after(pause_s, self._send, next_index)

    def fail(self, index: int, cause: str) -> None:
        abandoned = self._turns.abandoned_by(index)
        self.failures += Counter({cause: 1, ABANDONED: abandoned})
        self._count_ends(1 + abandoned)

    def _count_ends(self, count: int) -> None:
        self._ended += count
        for _ in range(count):
            self._on_end()

    def _schedule_timed(self) -> None:
        """One at a time, which keeps the clock's heap small."""
        if timed := next(self._timed, None):
            index, arrival_s = timed
            self.clock.at(arrival_s, self._arrive, index)

    def _arrive(self, index: int) -> None:
        self._schedule_timed()
        self._send(index)

    def _send(self, index: int) -> None:
        router = self._random.choice(self.routers)
        Client(self, router, index, self._tokenized(self.trace.requests[index], index)).start()

    def _new_router(self, number: int, policy: str) -> SimulatedRouter:
        policies = Policies(user_policies(policy), self._random.getrandbits(64))
        placer = Placer(policy, Replicas(f"router-{number}"), policies=policies)
        return SimulatedRouter(self.clock, placer, self._share if self.scenario.routers > 1 else None)

    def _share(self, sender: SimulatedRouter, report: Report) -> None:
        for peer in self.routers:
            if peer is not sender:
                self.clock.after(self.scenario.peer_delay_s, peer.apply_report, report)

    def _tokenized(self, request: TraceRequest, index: int) -> TokenizedRequest:
        """Each block is its number, repeated. The partial last one is the request's own."""
        size = self.trace.block_size
        parts = [block.to_bytes(TOKEN_BYTES, "little") * size for block in request.blocks]
        parts.append((1 << 31 | index).to_bytes(TOKEN_BYTES, "little") * (request.prompt_tokens % size))
        prefix = request.blocks[:CONVERSATION_BLOCKS]
        traits = Traits(streamed=self.scenario.streamed, conversation=prefix[-1] if len(prefix) > 1 else None)
        return TokenizedRequest([b"".join(parts)], chain_root(), traits)

    def _resize(self, count: int) -> None:
        """Adds `count` workers, or drains the newest if it is negative. A draining worker finishes what it has."""
        for _ in range(count):
            self._add_worker(f"worker-{len(self.engines)}")
        for router in self.routers:
            for _ in range(-count):
                router.drained.update([router.views.popitem()])
            router.regroup(self.scenario.prefill_workers, self.scenario.split)

    def _add_worker(self, worker_id: str) -> None:
        scenario = self.scenario
        size = self.trace.block_size
        number = len(self.engines)
        cache_tokens = scenario.cache_tokens_of(number)
        timing = scenario.timing.slowed(scenario.slowdowns[number] if number < len(scenario.slowdowns) else 1.0)
        worker = Announcement(worker_id, "", (), size, cache_tokens, scenario.host_cache_tokens)
        publish = partial(self._publish, FeedLog(worker, ""))
        if scenario.engine == "stock":
            self.engines[worker_id] = StockEngine(self.clock, timing, publish, worker)
        else:
            self.engines[worker_id] = OwnEngine(self.clock, timing, publish, worker, scenario.eviction)
        for router in self.routers:
            view = router.views[worker_id] = WorkerView(worker_id)
            view.peering = Peering("", NIXL.name, copies=bool(scenario.link_gb_per_s and scenario.host_cache_tokens))
            kv_cache = view.kv_cache
            kv_cache.block_size = size
            kv_cache.capacity_tokens = cache_tokens // size * size
            kv_cache.host_capacity_tokens = scenario.host_cache_tokens
            kv_cache.install(BlockIndex("", 0), self.clock.now_s)

    def _publish(self, log: FeedLog, moves: Moves) -> None:
        seq = log.seq
        log.record(moves)
        for entry in log.since(seq) or ():
            self.clock.after(self.scenario.feed_delay_s, self._apply, log.worker.id, entry.change)

    def _apply(self, worker_id: str, change: Change) -> None:
        for router in self.routers:
            if view := router.views.get(worker_id) or router.drained.get(worker_id):
                router.placer.apply(view, change, self.clock.now_s)

    def _report(self) -> None:
        loads = {worker_id: engine.report() for worker_id, engine in self.engines.items()}
        self.clock.after(self.scenario.feed_delay_s, self._note_reports, loads)
        self.clock.after(self.scenario.report_interval_s, self._report)

    def _note_reports(self, loads: dict[str, Load]) -> None:
        for router in self.routers:
            for worker_id, view in router.views.items():
                router.placer.note_report(view, loads.get(worker_id, Load()), self.clock.now_s)
            router.changed()
