"""One policy on one trace: routers, workers and the messages between them.

A router here learns only what a live one does: the feed, load reports, its peers' reports, first tokens and ends.
"""

import math
import random
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from worker.protocol.errors import RequestError
from worker.protocol.feed import Announcement, Change, Load, Moves
from worker.protocol.hashing import TOKEN_BYTES, chain_root
from worker.publisher.log import FeedLog

from ..placement.index import BlockIndex
from ..placement.job import Job, Traits
from ..placement.ledger import Ledger, Outlook, account
from ..placement.placer import Counts, Placer
from ..placement.queue import HoldQueue, Placed, Priority, QueueLimits, Ticket
from ..placement.replicas import Report
from ..placement.view import WorkerView
from .clock import Clock
from .engine import SimulatedEngine, Timing
from .own_engine import OwnEngine
from .results import Run, Served
from .stock_engine import StockEngine
from .trace import Trace, TraceRequest

REPORT_INTERVAL_S = 1.0
OPENING_BLOCKS = 2  # how much of a prompt names its conversation, for `consistent_hash`


class Scenario(Struct, frozen=True, kw_only=True):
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
    peer_delay_s: float = 0.01
    resizes: tuple[tuple[float, int], ...] = ()  # when, and how many workers join or (below 0) drain
    seed: int = 0

    def cache_tokens_of(self, number: int) -> int:
        return self.own_cache_tokens[number] if number < len(self.own_cache_tokens) else self.cache_tokens


class _Router:
    def __init__(self, simulation: "Simulation", placer: Placer) -> None:
        self.placer = placer
        self.queue = HoldQueue(placer, QueueLimits())
        self.views: dict[str, WorkerView] = {}
        self._simulation = simulation
        self._clock = simulation.clock
        self._tick_s = math.inf

    def workers(self) -> list[WorkerView]:
        return self.placer.workers

    def changed(self) -> None:
        if self.queue:
            self.queue.release(self._clock.now_s)
        self.settle()

    def settle(self) -> None:
        if self.queue and (due_s := self.queue.next_release_s(self._clock.now_s)) < self._tick_s:
            self._tick_s = due_s
            self._clock.at(due_s, self._tick)
        peers = self._simulation.routers
        if len(peers) > 1 and (report := self.placer.replicas.report(self._clock.now_s)):
            for peer in peers:
                if peer is not self:
                    self._clock.after(self._simulation.scenario.peer_delay_s, peer.hear, report)

    def hear(self, report: Report) -> None:
        self.placer.replicas.hear(report, self._clock.now_s)
        self.changed()

    def _tick(self) -> None:
        if self._clock.now_s == self._tick_s:
            self._tick_s = math.inf
            self.changed()


class _Call:
    """One request, from its router to its worker and back."""

    def __init__(self, simulation: "Simulation", router: _Router, request: TraceRequest, job: Job) -> None:
        self.job = job
        self.output_tokens = request.output_tokens
        self._simulation = simulation
        self._router = router
        self._arrival_s = simulation.clock.now_s
        self._cached_tokens = 0
        self._first_token_s = 0.0

    def settle(self, outcome: Placed | RequestError) -> None:
        if isinstance(outcome, RequestError):
            self._simulation.failures[outcome.code or "refused"] += 1
            self._simulation.count_end()
            return
        self._flight, decision = outcome.flight, outcome.decision
        self._outlook = Outlook.of(decision, self._router.placer.once_cached_tokens(decision))
        self._simulation.engines[self._flight.worker.id].receive(self)
        # Only its hashes are read from here on, and an overloaded fleet queues gigabytes of tokens.
        self.job.prompts = [b""]

    def first_token(self, cached_tokens: int) -> None:
        self._cached_tokens, self._first_token_s = cached_tokens, self._simulation.clock.now_s
        if self.job.traits.streamed:
            self._show_first_token()

    def _show_first_token(self) -> None:
        self._router.placer.first_token(self._flight, self._simulation.clock.now_s)
        self._simulation.clock.after(0, self._router.changed)

    def end(self) -> None:
        simulation, flight, now_s = self._simulation, self._flight, self._simulation.clock.now_s
        if not self.job.traits.streamed:
            self._show_first_token()
        times_s = self._arrival_s, self._first_token_s - self._arrival_s, now_s - self._arrival_s
        simulation.served.append(Served(*times_s, self.job.tokens, self._cached_tokens, flight.worker.id))
        entry = account(self._outlook, self.job.tokens, self._cached_tokens)
        simulation.ledger.book(self._outlook, entry, self._router.placer.capacity_tokens, now_s)
        self._finish(self.output_tokens)

    def refuse(self) -> None:
        self._simulation.failures["too_large_for_cache"] += 1
        self._finish(None)

    def _finish(self, output_tokens: int | None) -> None:
        self._router.placer.finish(
            self._flight, Counts(None, self._cached_tokens, output_tokens), self._simulation.clock.now_s
        )
        self._simulation.clock.after(0, self._router.changed)
        self._simulation.count_end()


class Simulation:
    def __init__(self, trace: Trace, scenario: Scenario, policy: str) -> None:
        self.scenario = scenario
        self.clock = Clock()
        self.engines: dict[str, SimulatedEngine] = {}
        self.served: list[Served] = []
        self.failures: Counter[str] = Counter()
        self.ledger = Ledger()
        self._trace = trace
        self._random = random.Random(scenario.seed)
        self._ended = 0
        self._on_end: Callable[[], None] = lambda: None
        self.routers = [
            _Router(self, Placer(policy, f"router-{index}", seed=self._random.getrandbits(64)))
            for index in range(scenario.routers)
        ]

    def run(self, on_end: Callable[[], None] = lambda: None) -> "Simulation":
        self._on_end = on_end
        self._resize(self.scenario.workers)
        for time_s, count in self.scenario.resizes:
            self.clock.at(time_s, self._resize, count)
        self.clock.at(-REPORT_INTERVAL_S, self._report)
        self.clock.at(0, self._arrive, 0)
        self.clock.run(until=lambda: self._ended == len(self._trace.requests))
        return self

    def result(self) -> Run:
        return Run(self.served, dict(self.failures), list(self.engines), self.ledger.total.missed_tokens)

    def count_end(self) -> None:
        self._ended += 1
        self._on_end()

    def _arrive(self, index: int) -> None:
        requests = self._trace.requests
        if index + 1 < len(requests):
            self.clock.at(requests[index + 1].arrival_s / self.scenario.speed, self._arrive, index + 1)
        router = self._random.choice(self.routers)
        call = _Call(self, router, requests[index], self._job(requests[index], index))
        router.queue.submit(Ticket(call.job, Priority.STANDARD, router.workers, call.settle), self.clock.now_s)
        router.settle()

    def _job(self, request: TraceRequest, index: int) -> Job:
        """Each block is its number, repeated. The partial last one is the request's own."""
        size = self._trace.block_size
        parts = [block.to_bytes(TOKEN_BYTES, "little") * size for block in request.blocks]
        parts.append((1 << 31 | index).to_bytes(TOKEN_BYTES, "little") * (request.prompt_tokens % size))
        opening = request.blocks[:OPENING_BLOCKS]
        traits = Traits(streamed=self.scenario.streamed, conversation=opening[-1] if len(opening) > 1 else None)
        return Job([b"".join(parts)], chain_root(), traits)

    def _resize(self, count: int) -> None:
        """A worker that leaves takes nothing new, and finishes what it has."""
        for _ in range(count):
            self._add_worker(f"worker-{len(self.engines)}")
        for router in self.routers:
            for _ in range(-count):
                router.views.popitem()
            router.placer.set_workers(list(router.views.values()))

    def _add_worker(self, worker_id: str) -> None:
        scenario, size = self.scenario, self._trace.block_size
        number = len(self.engines)
        cache_tokens = scenario.cache_tokens_of(number)
        timing = scenario.timing.slowed(scenario.slowdowns[number] if number < len(scenario.slowdowns) else 1.0)
        worker = Announcement(worker_id, "", (), size, cache_tokens, scenario.host_cache_tokens)
        publish = partial(self._publish, FeedLog(worker, ""))
        if scenario.engine == "stock":
            self.engines[worker_id] = StockEngine(self.clock, timing, publish, size, cache_tokens)
        else:
            self.engines[worker_id] = OwnEngine(self.clock, timing, publish, worker, scenario.eviction)
        for router in self.routers:
            holdings = router.views.setdefault(worker_id, WorkerView(worker_id)).holdings
            holdings.block_size, holdings.capacity_tokens = size, cache_tokens // size * size
            holdings.host_capacity_tokens = scenario.host_cache_tokens
            holdings.install(BlockIndex("", 0), self.clock.now_s)

    def _publish(self, log: FeedLog, moves: Moves) -> None:
        seq = log.seq
        log.record(moves)
        for entry in log.since(seq) or ():
            self.clock.after(self.scenario.feed_delay_s, self._apply, log.worker.id, entry.change)

    def _apply(self, worker_id: str, change: Change) -> None:
        for router in self.routers:
            if view := router.views.get(worker_id):
                router.placer.apply(view, change, self.clock.now_s)

    def _report(self) -> None:
        loads = {worker_id: engine.load() for worker_id, engine in self.engines.items()}
        self.clock.after(self.scenario.feed_delay_s, self._note_reports, loads)
        self.clock.after(REPORT_INTERVAL_S, self._report)

    def _note_reports(self, loads: dict[str, Load]) -> None:
        for router in self.routers:
            for worker_id, view in router.views.items():
                router.placer.note_report(view, loads.get(worker_id, Load()), self.clock.now_s)
            router.changed()
