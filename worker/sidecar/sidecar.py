"""A running sidecar: watches its engine, and keeps a subscriber, a feed and a state file for each of its ranks."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

import zmq.asyncio
from msgspec import Struct
from msgspec.structs import replace

from ..protocol.feed import Announcement
from ..publisher.redis_writer import RedisWriter, redis_health
from ..rendering.renderer import Renderer
from .engine_watch import EngineWatch
from .rank import Rank
from .settings import SidecarSettings
from .state_checkpointer import StateCheckpointer
from .state_file import StateError, read_state, state_path
from .subscriber import Subscriber

log = logging.getLogger("warmroute.sidecar")

POLL_S = 0.5
WAITING_POLL_S = 0.2
REFRESH_S = 1.0
REPORT_AFTER_S = 1.0  # many problems pass by themselves while the sockets connect


class _Running(Struct):
    """One rank, with the tasks that feed it, save it and publish it."""

    rank: Rank
    checkpointer: StateCheckpointer
    writer: RedisWriter | None
    tasks: list[asyncio.Task[None]]


class Sidecar:
    """Polls the engine twice a second, and starts or stops ranks to match the number that the engine reports."""

    def __init__(
        self,
        settings: SidecarSettings,
        worker: Announcement,
        engine: EngineWatch,
        state_folder: Path,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.renderer: Renderer | None = None
        self._worker = worker
        self._state_folder = state_folder
        self._tasks = tasks
        self._context = zmq.asyncio.Context.instance()
        self._running: list[_Running] = []
        self._poll_wanted = asyncio.Event()
        self._waiters: list[asyncio.Event] = []
        self._problem_since_s: dict[str, float | None] = {}  # None once it is logged

    @property
    def ranks(self) -> list[Rank]:
        return [running.rank for running in self._running]

    @property
    def redis(self) -> str:
        return redis_health([running.writer for running in self._running if running.writer])

    def problems(self) -> list[str]:
        problems = list(self.engine.problems)
        for running in self._running:
            prefix = f"rank {running.rank.number}: " if len(self._running) > 1 else ""
            if running.rank.problem and self.engine.up:
                problems.append(prefix + running.rank.problem)
            if running.checkpointer.problem:
                problems.append(running.checkpointer.problem)
        return problems

    def redis_problems(self) -> list[str]:
        return sorted({each.writer.problem for each in self._running if each.writer and each.writer.problem})

    def set_renderer(self, renderer: Renderer | None) -> None:
        """The feed has its fingerprint from the next poll on."""
        self.renderer = renderer
        self._worker = replace(self._worker, fingerprint=renderer.fingerprint if renderer else None)

    async def start(self) -> None:
        await self._set_ranks(self.settings.ranks or 1)

    async def watch(self) -> None:
        while True:
            waiters = self._waiters
            self._waiters = []
            self._poll_wanted.clear()
            await self._poll()
            for waiter in waiters:
                waiter.set()
            self._log_problems()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S if self.engine.up else WAITING_POLL_S):
                    await self._poll_wanted.wait()

    async def refresh(self) -> None:
        """Returns once the engine has been polled anew, or soon in any case."""
        polled = asyncio.Event()
        self._waiters.append(polled)
        self._poll_wanted.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_S):
                await polled.wait()

    def stop(self) -> None:
        for running in self._running:
            _stop(running)

    async def _poll(self) -> None:
        was_up = self.engine.up
        await self.engine.poll()
        if self.engine.up and not was_up:
            log.info("the engine at %s answers", self.settings.engine_url)
        if self.engine.cards is not None:
            self._worker = replace(self._worker, models=tuple(card.id for card in self.engine.cards))
        await self._set_ranks(self.settings.ranks or len(self.engine.ranks) or len(self._running))
        for rank in self.ranks:
            rank.note_engine(self.engine, replace(self._worker, rank=rank.number))

    async def _set_ranks(self, count: int) -> None:
        self._worker = replace(self._worker, ranks=count)
        while len(self._running) > count:
            running = self._running.pop()
            _stop(running)
            await asyncio.wait(running.tasks)
        while len(self._running) < count:
            self._running.append(await self._start_rank(len(self._running)))

    async def _start_rank(self, number: int) -> _Running:
        settings = self.settings
        path = state_path(self._state_folder, settings, number)
        try:
            saved = await asyncio.to_thread(read_state, path, settings.rules)
        except StateError as error:
            log.warning("ignoring %s: %s", path, error)
            saved = None
        rank = Rank(settings, replace(self._worker, rank=number), saved)
        checkpointer = StateCheckpointer(rank, path)
        writer = RedisWriter(settings.redis_url, rank.feed, settings.fleet) if settings.redis_url else None
        loops = [Subscriber(self._context, settings, rank).run(), checkpointer.run()]
        if writer:
            loops.append(writer.run())
        return _Running(rank, checkpointer, writer, [self._tasks.create_task(loop) for loop in loops])

    def _log_problems(self) -> None:
        now_s = time.monotonic()
        self._problem_since_s = {problem: self._problem_since_s.get(problem, now_s) for problem in self.problems()}
        for problem, since_s in self._problem_since_s.items():
            if since_s is not None and now_s - since_s >= REPORT_AFTER_S:
                log.warning("%s", problem)
                self._problem_since_s[problem] = None


def _stop(running: _Running) -> None:
    running.rank.close()
    for task in running.tasks:
        task.cancel()
