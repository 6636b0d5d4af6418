"""Starts and stops pools as revisions come and go, each with its tokenizer and its way of finding workers."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from worker.net.shortage import is_own_shortage
from worker.protocol.errors import SetupError
from worker.rendering.model_files import HubUnavailableError, NoTokenizerError, fetch_model
from worker.rendering.refetch import refetch
from worker.rendering.renderer import Renderer

from ..config.schema import ModelSpec, PoolSpec, TokenizerMode
from .discovery.dns import watch_dns
from .discovery.endpoints import Presence
from .discovery.kubernetes import watch_kubernetes
from .discovery.local import LocalWorkers
from .pool import Pool
from .transitions import continues

log = logging.getLogger("warmroute.fleet")


class RendererSource(Struct, frozen=True):
    """All that it takes to load a tokenizer and a chat template."""

    model: str
    revision: str | None = None
    chat_template: str | None = None


class Pools:
    """The running pools, each with the task that discovers its workers.

    `default_renderer` serves pools that name no source. Only with `local` may pools start processes. `tokenizer`
    overrides each model's own setting, and `max_concurrent` is for the pools that have none.
    """

    def __init__(
        self,
        default_renderer: Renderer | None,
        tokenizer: TokenizerMode | None,
        has_redis: bool,
        local: LocalWorkers | None,
        max_concurrent: int | None = None,
    ) -> None:
        self._max_concurrent = max_concurrent
        self._tokenizer = tokenizer
        self.running: dict[Pool, asyncio.Task[None] | None] = {}
        self._default_renderer = default_renderer
        self._has_redis = has_redis
        self._local = local
        self._renderers: dict[RendererSource, Renderer | None] = {}
        self._default_source: RendererSource | None = None  # set only if it could not be loaded at start
        self._missing: dict[RendererSource, str] = {}  # why each could not be loaded yet
        self._refetches: dict[RendererSource, asyncio.Task[None]] = {}

    def note_missing_default(self, source: RendererSource, problem: str) -> None:
        """The hub could not supply the default renderer. It is fetched again once the pools run."""
        self._default_source = source
        self._note_missing(source, problem)

    async def prepare(self, specs: Iterable[PoolSpec], *, must_go_on: bool = False) -> None:
        """Loads their tokenizers, or raises SetupError.

        A router that is starting, or `must_go_on`, does without one that the hub cannot supply now.
        """
        for spec in specs:
            if spec.local and not self._local:
                raise SetupError(f"pool {spec.name} has local workers, which only `warmroute up` starts")
            if spec.leases is not None and not self._has_redis:
                raise SetupError(f"pool {spec.name} finds its workers by their leases, which needs redis.url")
            source = _source_of(spec)
            if not spec.source or source in self._renderers or source in self._missing:
                continue
            try:
                self._renderers[source] = await asyncio.to_thread(load_renderer, source)
            except SetupError as error:
                may_pass = isinstance(error, HubUnavailableError) or is_own_shortage(error)
                if not may_pass or (self.running and not must_go_on):
                    raise
                self._note_missing(source, str(error))

    async def fatal_errors(self, specs: Iterable[PoolSpec]) -> dict[PoolSpec, str]:
        """Like `prepare`, but returns the errors: another router has accepted these specs, so this one must go on."""
        found = {}
        for spec in specs:
            try:
                await self.prepare([spec], must_go_on=True)
            except SetupError as error:
                found[spec] = str(error)
        return found

    def take(self, model: ModelSpec, spec: PoolSpec, taken: list[Pool], on_change: Callable[[], None]) -> Pool:
        """The running pool that `spec` continues, or else a new one."""
        free = (pool for pool in self.running if pool.model == model.name and pool not in taken)
        pool = next((pool for pool in free if continues(pool.spec, spec)), None) or Pool(model.name, spec, on_change)
        pool.tokenizer = self._tokenizer or model.tokenizer or "auto"
        pool.spec = spec
        pool.kv_transfer = model.kv_transfer
        pool.max_concurrent = spec.max_concurrent or self._max_concurrent
        self._give_renderer(pool)
        if not (pool.renderer or pool.tokenizer_problem) and pool.tokenizer != "engine" and pool not in self.running:
            unless = ", unless a worker has a feed and a /tokenize" if pool.tokenizer == "auto" else ""
            log.warning("pool %s has no tokenizer (--model or source), so it is matched on text%s", spec.name, unless)
        if spec.urls is not None:
            pool.endpoints = dict.fromkeys(spec.urls, Presence.READY)
        return pool

    def source_of(self, renderer: Renderer) -> RendererSource | None:
        """None for a default renderer that was loaded at start."""
        return next((source for source, each in self._renderers.items() if each is renderer), None)

    def close(self, tasks: asyncio.TaskGroup) -> None:
        if self._local:
            self._local.stopping = True
        self.keep([], tasks)

    def keep(self, wanted: list[Pool], tasks: asyncio.TaskGroup) -> None:
        """Runs discovery for the `wanted` pools, and stops it for all others."""
        for pool in self.running.keys() - set(wanted):
            if task := self.running.pop(pool):
                task.cancel()
        self.running = {pool: self.running.get(pool) or self._start_discovery(pool, tasks) for pool in wanted}
        self._renderers = {
            source: renderer
            for source, renderer in self._renderers.items()
            if any(pool.renderer is renderer for pool in wanted)
        }
        used = {self._wanted_source(pool) for pool in wanted}
        for source in self._refetches.keys() - used:
            self._refetches.pop(source).cancel()
        self._missing = {
            source: problem
            for source, problem in self._missing.items()
            if source in used or source == self._default_source
        }
        for source in self._missing:
            if source in used and source not in self._refetches:
                self._refetches[source] = tasks.create_task(self._refetch(source))

    def _note_missing(self, source: RendererSource, problem: str) -> None:
        self._missing[source] = f"{problem}. Until another try succeeds, prompts are matched without the tokenizer"
        log.warning("%s", self._missing[source])

    async def _refetch(self, source: RendererSource) -> None:
        """Each worker takes the renderer up at its next health check."""
        renderer = await refetch(partial(load_renderer, source))
        log.info("%s has been downloaded", source.model)
        self._renderers[source] = renderer
        if source == self._default_source:
            self._default_renderer = renderer
        del self._missing[source]
        del self._refetches[source]
        for pool in self.running:
            self._give_renderer(pool)

    def _wanted_source(self, pool: Pool) -> RendererSource | None:
        return _source_of(pool.spec) if pool.spec.source else self._default_source

    def _give_renderer(self, pool: Pool) -> None:
        source = self._wanted_source(pool)
        pool.renderer = self._renderers.get(_source_of(pool.spec)) if pool.spec.source else self._default_renderer
        pool.tokenizer_problem = self._missing.get(source) if source else None

    def _start_discovery(self, pool: Pool, tasks: asyncio.TaskGroup) -> asyncio.Task[None] | None:
        if pool.spec.dns:
            return tasks.create_task(watch_dns(pool.spec.dns, pool.report))
        if pool.spec.kubernetes:
            return tasks.create_task(watch_kubernetes(pool.spec.kubernetes, pool.report))
        if pool.spec.local and self._local:
            return tasks.create_task(self._local.run(pool))
        return None


def _source_of(spec: PoolSpec) -> RendererSource:
    return RendererSource(str(spec.source), spec.revision, spec.chat_template)


def load_renderer(source: RendererSource) -> Renderer | None:
    """None for a model whose tokenizer only an engine can load."""
    try:
        folder = fetch_model(source.model, weights=False, revision=source.revision)
        return Renderer.load(folder, source.chat_template, routing=True)
    except NoTokenizerError as error:
        log.warning("%s", error)
        return None
