"""Starts and stops pools as revisions come and go, each with its tokenizer and its way of finding workers."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from msgspec import Struct

from worker.protocol.errors import SetupError
from worker.rendering.model_files import NoTokenizerError, fetch_model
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
    overrides each model's own setting.
    """

    def __init__(
        self,
        default_renderer: Renderer | None,
        tokenizer: TokenizerMode | None,
        has_redis: bool,
        local: LocalWorkers | None,
    ) -> None:
        self._tokenizer = tokenizer
        self.running: dict[Pool, asyncio.Task[None] | None] = {}
        self._default_renderer = default_renderer
        self._has_redis = has_redis
        self._local = local
        self._renderers: dict[RendererSource, Renderer | None] = {}

    async def prepare(self, specs: Iterable[PoolSpec]) -> None:
        """Loads their tokenizers, or raises SetupError."""
        for spec in specs:
            if spec.local and not self._local:
                raise SetupError(f"pool {spec.name} has local workers, which only `warmroute up` starts")
            if spec.leases is not None and not self._has_redis:
                raise SetupError(f"pool {spec.name} finds its workers by their leases, which needs redis.url")
            if spec.source and _source_of(spec) not in self._renderers:
                self._renderers[_source_of(spec)] = await asyncio.to_thread(load_renderer, _source_of(spec))

    async def fatal_errors(self, specs: Iterable[PoolSpec]) -> dict[PoolSpec, str]:
        """Like `prepare`, but returns the errors: another router has accepted these specs, so this one must go on."""
        found = {}
        for spec in specs:
            try:
                await self.prepare([spec])
            except SetupError as error:
                found[spec] = str(error)
        return found

    def take(self, model: ModelSpec, spec: PoolSpec, taken: list[Pool], on_change: Callable[[], None]) -> Pool:
        """The running pool that `spec` continues, or else a new one."""
        free = (pool for pool in self.running if pool.model == model.name and pool not in taken)
        pool = next((pool for pool in free if continues(pool.spec, spec)), None) or Pool(model.name, spec, on_change)
        renderer = self._renderers.get(_source_of(spec)) if spec.source else self._default_renderer
        pool.tokenizer = self._tokenizer or model.tokenizer or "auto"
        if renderer is None and pool.tokenizer != "engine" and pool not in self.running:
            unless = ", unless a worker has a feed and a /tokenize" if pool.tokenizer == "auto" else ""
            log.warning("pool %s has no tokenizer (--model or source), so it is matched on text%s", spec.name, unless)
        pool.spec = spec
        pool.renderer = renderer
        if spec.urls is not None:
            pool.endpoints = dict.fromkeys(spec.urls, Presence.READY)
        return pool

    def source_of(self, renderer: Renderer) -> RendererSource | None:
        """None for the default renderer."""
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
