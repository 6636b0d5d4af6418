"""One data-parallel rank: applies its batches to its mirror, and publishes the result and how far to trust it."""

import logging
import time
from itertools import islice

from msgspec.structs import replace

from ..protocol.feed import Announcement, Coverage, HitLimits, Load, Moves, Tier
from ..publisher.feed import Feed
from ..publisher.log import CHANGE_BLOCKS
from .block_map import BlockMap
from .checkpoints import Checkpoints
from .churn import Churn, ChurnCounts
from .engine_report import Process, RankReport
from .engine_watch import EngineWatch
from .events import DEVICE_MEDIUM, Batch, Removed, Stored
from .load import LoadGauge
from .mirror import Mirror
from .sequence import Position, Sequencer, Signal, Step
from .settings import SidecarSettings, rank_endpoint
from .state_file import Header

log = logging.getLogger("warmroute.sidecar")

_NO_BLOCKS = BlockMap(counts_copies=False)
_NO_CHECKPOINTS = Checkpoints()


class Rank:
    """One data-parallel rank's sequencer, mirror and feed.

    While the engine may have restarted unseen, the feed withholds the mirror's blocks.
    """

    def __init__(self, settings: SidecarSettings, worker: Announcement, saved: tuple[Header, Mirror] | None) -> None:
        header = saved[0] if saved else None
        self.mirror = saved[1] if saved else Mirror(settings.rules)
        self.number = worker.rank
        self.sequencer = Sequencer(settings.replay is not None, header.position if header else None)
        self.churn = Churn(header.churn if header else None)
        self.connected = False
        self.replay_answers: bool | None = None  # None until it has been asked
        self._settings = settings
        self._worker = worker
        self._report = RankReport()
        self._gauge = LoadGauge()
        self._process = header.process if header else Process()
        self._saved_process = self._process
        self._adapters = header.adapters if header else {}
        self._hit_tokens: int | None = None
        self._engine_up = False
        self._moves: Moves = {}
        self._publishes_blocks = True  # false while the feed withholds the mirror's blocks
        self._needs_new_epoch = saved is not None
        self.feed = Feed(worker, self._load)
        self.publish()

    @property
    def announced(self) -> Announcement:
        """The rank as routers currently know it."""
        return self.feed.worker

    @property
    def coverage(self) -> Coverage:
        return self.feed.log.coverage

    @property
    def problem(self) -> str | None:
        """Why the coverage is less than exact, and what to do about it."""
        return self.feed.log.problem

    @property
    def blocks(self) -> BlockMap:
        """The blocks that the feed lists."""
        return self.mirror.blocks if self._publishes_blocks else _NO_BLOCKS

    @property
    def checkpoints(self) -> Checkpoints:
        """The checkpoints that the feed lists."""
        listed = self._publishes_blocks and self.announced.hit_limits.checkpoints
        return self.mirror.checkpoints if listed else _NO_CHECKPOINTS

    def count(self, name: str) -> int:
        """One of the counters that `/metrics` shows, such as `lost_batches`."""
        return self.sequencer.counts[name]

    def apply(self, steps: list[Step]) -> None:
        """`publish` must follow, once for any number of calls."""
        for step in steps:
            if isinstance(step, Batch):
                self._apply_batch(step)
            elif step is Signal.LOST:
                self._invalidate(None)
            else:
                if len(self.mirror.blocks):  # a first contact looks like a restart too
                    log.info("rank %d: the engine has restarted, so its cache is empty", self.number)
                self.mirror = Mirror(self._settings.rules)
                self.churn = Churn()
                self._needs_new_epoch = True
                self._size_mirror()

    def note_engine(self, engine: EngineWatch, worker: Announcement) -> None:
        """Takes in one poll of the engine's HTTP routes: restarts, sizes, load and adapters."""
        self._worker = worker
        self._engine_up = engine.up
        if engine.metrics_fresh:
            self._note_process(engine.metrics.process)
            self._note_hits(engine.metrics.hit_tokens // worker.ranks)
        reports = engine.ranks
        self._report = reports[self.number] if self.number < len(reports) else RankReport()
        self._size_mirror()
        if engine.metrics_fresh:
            self._gauge.note(self._report, time.monotonic())
            self.feed.note_queue(bool(self._report.waiting))
        else:
            self._gauge.expire()
        if engine.cards is not None:
            adapters = {card.id: card.root for card in engine.cards if card.parent}
            for name, _ in self._adapters.items() - adapters.items():
                log.info(
                    "rank %d: the adapter %r was unloaded or reloaded, so its blocks are invalidated", self.number, name
                )
                self._invalidate(name)
            self._adapters = adapters
        self.publish()

    def publish(self) -> None:
        """Sends the pending moves to the feed, in a new epoch if routers must discard what they have."""
        page_tokens = self.mirror.facts.page_tokens or self._report.page_tokens
        block_size = self._settings.rules.block_size(page_tokens)
        limits = HitLimits(
            hybrid=self._report.hybrid or self.mirror.hybrid,
            checkpoints=self.mirror.knows_checkpoints,
            speculative=self._report.speculative,
        )
        capacity_tokens = self._report.capacity_tokens
        worker = replace(self._worker, block_size=block_size, capacity_tokens=capacity_tokens, hit_limits=limits)
        announced = self.announced
        trusted = self.sequencer.possible_restart is None
        shape_changed = block_size != announced.block_size or limits != announced.hit_limits
        if self._needs_new_epoch or shape_changed or trusted != self._publishes_blocks:
            self._needs_new_epoch = False
            self._publishes_blocks = trusted
            self._moves = {}
            self._start_epoch(worker)
        self._flush()
        self.feed.describe(worker, *self._coverage())

    def close(self) -> None:
        """Ends the feed's HTTP streams."""
        self.feed.close()

    def version(self) -> tuple[object, ...] | None:
        """A value that changes whenever the state to save does.

        None while the engine may have restarted: the file that was saved before is then the better one to keep.
        """
        if self.sequencer.possible_restart:
            return None
        return self.sequencer.position, self._process, self._adapters

    def export(self) -> tuple[Header, list[bytes]]:
        mirror, records = self.mirror.export()
        counts = self.churn.counts
        churn = ChurnCounts(counts.evicted_blocks, list(counts.recoverable_tokens))
        return Header(self.sequencer.position, self._process, self._adapters, churn, mirror), records

    def _load(self) -> Load:
        return replace(self._gauge.load(time.monotonic()), checkpoints=len(self.checkpoints))

    def _size_mirror(self) -> None:
        self.mirror.set_capacity(self._report.capacity_tokens, self._report.pool_pages)

    def _start_epoch(self, worker: Announcement) -> None:
        self.feed.renew(worker)
        self._take_checkpoints()
        blocks = self.blocks
        hashes = iter(self.blocks)
        while page := {block_hash: blocks.tier(block_hash) for block_hash in islice(hashes, CHANGE_BLOCKS)}:
            self.feed.record(page, False)
        self._moves = dict.fromkeys(self.checkpoints, Tier.DEVICE)

    def _take_checkpoints(self) -> Moves:
        if not self.mirror.checkpoints.groups:
            return {}
        moves = self.mirror.checkpoints.take_moves(self.mirror.blocks)
        return moves if self.announced.hit_limits.checkpoints else {}

    def _apply_batch(self, batch: Batch) -> None:
        mirror = self.mirror
        block_size = mirror.block_size
        removed: set[int] = set()
        for event in batch.events:
            if isinstance(event, Stored):
                if event.medium == DEVICE_MEDIUM and not removed.isdisjoint(event.keys):
                    self._take_delta()  # or the eviction and the return would cancel out
                    removed.clear()
                self.sequencer.counts["unplaced_blocks"] += mirror.store(event)
            elif isinstance(event, Removed):
                mirror.remove(event)
                removed.update(event.keys)
            else:
                self._take_delta()
                self._withdraw(dict.fromkeys(mirror.clear()))
                self.churn.forget()
        if mirror.check_counts():
            log.warning("rank %d: the engine does not remove every copy that it stores; see --removals", self.number)
        if block_size not in (0, mirror.block_size):
            self._needs_new_epoch = True
        self._take_delta()

    def _take_delta(self) -> None:
        delta = self.mirror.blocks.take_delta()
        block_size = self.mirror.block_size
        if delta.moves:
            cache_blocks = max(self.mirror.capacity_tokens // block_size, len(self.mirror.blocks))
            self.churn.record(delta, block_size, cache_blocks, time.monotonic())
            if not self._moves.keys().isdisjoint(delta.arrived):
                self._flush()  # a router must see the eviction, or it would count the miss that followed as drift
            self._moves |= delta.moves
        self._moves |= self._take_checkpoints()

    def _invalidate(self, adapter: str | None) -> None:
        self.mirror.invalidate(adapter)
        self._withdraw(self.mirror.blocks.take_delta().moves)

    def _withdraw(self, moves: Moves) -> None:
        """Publishes removals that are not evictions as a reset, so that no router counts a return as thrash."""
        self._flush()
        self._moves = moves | self._take_checkpoints()
        self._flush(reset=True)

    def _flush(self, reset: bool = False) -> None:
        moves = self._moves
        self._moves = {}
        in_this_epoch = not self._needs_new_epoch and self.mirror.block_size == self.announced.block_size
        if moves and self._publishes_blocks and in_this_epoch:
            self.feed.record(moves, reset)

    def _note_process(self, process: Process) -> None:
        if process.replaces(self._process):
            # A start in the future would make every batch look late.
            started_s = process.started_s if (process.started_s or 0) <= time.time() else None
            self.apply(self.sequencer.process_changed(started_s))
        self._process = process
        unchanged = process == self._saved_process and bool(process.started_s or process.prompt_tokens)
        if unchanged and (self._settings.replay is None or self.replay_answers is False):
            self.sequencer.process_idle()

    def _note_hits(self, hit_tokens: int) -> None:
        """Hits store nothing, so the feed alone would overstate the share of thrash."""
        if self._hit_tokens is not None and hit_tokens > self._hit_tokens:
            self.churn.window.record(hit_tokens - self._hit_tokens, 0, self.mirror.capacity_tokens, time.monotonic())
        self._hit_tokens = hit_tokens

    def _coverage(self) -> tuple[Coverage, str | None]:
        if problem := self._why_none():
            return Coverage.NONE, problem
        if problem := self._why_partial():
            return Coverage.PARTIAL, problem
        return Coverage.EXACT, None

    def _why_none(self) -> str | None:
        settings = self._settings
        if self.sequencer.unreadable:
            return (
                f"the engine's events are in an unknown format ({self.sequencer.decode_problem}), so matching is "
                "approximate: check that --events names its KV events, or upgrade warmroute"
            )
        if not self.connected and not self._engine_up:
            return f"waiting for the engine at {settings.engine_url}"
        if not self.connected:
            if settings.events_bind:
                side = "drop --events-bind if the engine binds"
            else:
                side = "add --events-bind if it connects"
            return (
                f"no KV events are published at {rank_endpoint(settings.events, self.number)}: start the engine with "
                f"--kv-events-config and that endpoint, and {side}"
            )
        if not self.announced.block_size:
            return "the engine's block size is unknown until its metrics or its first event give it: send it a request"
        return None

    def _why_partial(self) -> str | None:
        sequencer = self.sequencer
        if sequencer.possible_restart:
            return "the engine may have restarted, so its blocks are withheld until it answers" + self._replay_remedy()
        if sequencer.behind:
            return "a batch of events is missing or corrupt" + self._replay_remedy()
        unused = sequencer.position == Position() and self._process.prompt_tokens == 0
        if not sequencer.synced and not unused:
            return "the engine may have cached blocks before the sidecar subscribed" + self._replay_remedy()
        if not self.mirror.facts.complete:
            return (
                "some of the engine's events were missed, so it holds more than is listed until its cache turns over "
                "or is reset" + (self._replay_remedy() or "; raise its `buffer_steps`, and keep --state-dir")
            )
        if self.mirror.only_windows:
            return "the engine reports only sliding-window or state-space blocks, which prove no cached prefix"
        return None

    def _replay_remedy(self) -> str:
        if self._settings.replay is None:
            return "; give the engine a `replay_endpoint`, and the sidecar --replay"
        if self.replay_answers is False:
            endpoint = rank_endpoint(self._settings.replay, self.number)
            return f"; nothing answers at --replay {endpoint}, so check the engine's `replay_endpoint`"
        return ""
