"""Builds a router's parts, hands each what it needs, and runs them."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from aiohttp import web

from worker.net.http import base_url, is_loopback, new_app, serving
from worker.net.tls import client_context
from worker.protocol.errors import SetupError
from worker.rendering.renderer import Renderer

from .admin.cache_routes import CacheRoutes
from .admin.metrics import RouterMetrics
from .admin.reports import Reports
from .admin.rollout_routes import RolloutRoutes
from .admin.routes import Admin
from .admin.session_routes import SessionRoutes
from .admin.status import StatusRoutes
from .admin.usage_routes import UsageMetrics, UsageRoutes
from .admin.weights_routes import WeightsRoutes
from .config.policy_loading import PolicyLoader
from .config.router_settings import RouterSettings
from .dispatch import observers
from .dispatch.attempt import Observer
from .dispatch.dispatcher import Dispatcher
from .dispatch.live import LiveDispatcher
from .dispatch.owners import Owners
from .fleet.control import Control
from .fleet.feeds.leases import Leases
from .fleet.fleet import Fleet
from .fleet.model_lookups import ModelLookups
from .fleet.pools import Pools, RendererSource
from .fleet.readiness import Readiness
from .fleet.runner import FleetRunner
from .fleet.salt_checks import SaltChecks
from .processes.supervisor import Supervisor
from .prompts.engine_tokens import EngineTokenizer
from .prompts.preprocessor import Preprocessor
from .prompts.samples import TokenSampler
from .proxy.front_end import FrontEnd
from .proxy.proxy import Proxy
from .reloading import LiveSettings, prompt_rules, proxy_settings
from .replication.aliases import WorkerAliases
from .replication.canary_reports import CanaryReports
from .replication.membership import Membership, source_digests
from .replication.peers import Peers
from .replication.pin_store import PinStore
from .replication.revision_store import RolloutStore
from .replication.state_file import StateFile
from .replication.state_folder import path_digest
from .replication.stored_ids import StoredIds
from .replication.usage_totals import UsageTotals
from .rollout.controller import Controller
from .rollout.engine_calls import EngineCalls
from .rollout.hold_keeper import HoldKeeper
from .rollout.weight_updates import WeightUpdates
from .scheduling.placer import Placer
from .scheduling.policies import Policies
from .scheduling.replicas import Replicas
from .scheduling.shadow import Shadow
from .scheduling.tenants import Tenants
from .settings import RuntimeContext
from .telemetry.access_log import AccessLog
from .telemetry.recent_hashes import RecentHashes
from .telemetry.recorder import Recorder
from .telemetry.request_log import RequestLog
from .telemetry.usage import UsageMeter
from .telemetry.watchers import watching
from .warmup.adapters import AdapterKeeper
from .warmup.hot_prefixes import HotPrefixes
from .warmup.pin_placement import PinPlacement
from .warmup.pin_tenants import PinTenants
from .warmup.pins import PinKeeper
from .warmup.prefiller import Prefiller
from .warmup.request_pins import RequestPins
from .warmup.warming import Warmer


class App:
    """A router's parts, built from the bottom layer up. No part is given the `App` itself.

    What has to be closed or stopped goes on `stack`.
    """

    def __init__(
        self,
        settings: RouterSettings,
        renderer: Renderer | None,
        context: RuntimeContext,
        stack: contextlib.AsyncExitStack,
        port: int = 0,
    ) -> None:
        self.settings = settings
        self.context = context
        self.picker_port: int | None = None  # once it listens
        self._stack = stack
        self._load_changed = asyncio.Event()
        self._build_state(port)
        self._build_fleet(renderer)
        self._build_prompts()
        self._build_log()
        self._build_dispatcher()

    async def start(self, front: FrontEnd, admin_host: str = "127.0.0.1") -> None:
        """Returns once the fleet has been heard from, or has had a few seconds for that."""
        settings, leases = self.settings, self.leases
        self._tasks = await self._stack.enter_async_context(asyncio.TaskGroup())
        self.runner = FleetRunner(
            self.fleet, self.placer, self.control, leases, self.pools, self._tasks, self.warmer.warm, front.abandon
        )
        self._stack.callback(self.runner.close)
        file_path = path_digest(settings.fleet_file or Path()) if settings.models else None
        self.controller = Controller(
            self.runner,
            self.revisions,
            self.placer.replicas,
            settings.served_models(),
            file_path,
            self.policy_loader,
            CanaryReports(leases.redis if leases else None),
        )
        keeper = HoldKeeper(self.fleet, self.controller, self.placer.replicas, lambda url: front.abandon(url, False))
        is_in_program = settings.state_dir is None
        calls = EngineCalls(self.control)
        self.weights = WeightUpdates(
            self.fleet, self.controller, keeper, self.placer.replicas, calls, not is_in_program
        )
        self.live = LiveSettings(
            settings,
            self.context.source,
            admin_host,
            front=front,
            preprocessor=self.preprocessor,
            dispatcher=self.dispatcher.core,
            controller=self.controller,
            control=self.control,
            aliases=self.aliases,
            hot_prefixes=self.hot_prefixes,
            policy_loader=self.policy_loader,
            state_file=self.state_file,
            has_local_workers=self.context.local is not None,
        )
        self.run(self.stored_ids.run())
        await self.controller.start()
        sessions_read = None
        if leases:
            peers = Peers(self.placer, leases, self._load_changed, self.dispatcher.timer.changed, self._sources)
            sessions_read = peers.caught_up
            self.run(leases.run(self.runner.follow_leases))
            self.run(peers.run())
        await self.runner.settle(sessions_read)
        await self.controller.tick()
        await self.aliases.share()
        for work in (self.controller.run(), self.aliases.run(), self.pins.follow_senders(), self.pins.run()):
            self.run(work)
        for work in (self.request_pins.run(), self.adapters.run(), self.usage.run(), self.live.run(), keeper.run()):
            self.run(work)

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Until the router stops. If it fails, the router stops."""
        self._stack.callback(self._tasks.create_task(work).cancel)

    def _build_state(self, port: int) -> None:
        settings, stack = self.settings, self._stack
        self.state_file = StateFile(settings.state_dir, port)
        stack.callback(self.state_file.release)
        self.leases = Leases(settings.redis_url, settings.fleet) if settings.redis_url else None
        redis = self.leases.redis if self.leases else None
        join = None
        if redis:
            stack.push_async_callback(redis.aclose)
            models, named = settings.served_models(), settings.fleet is not None
            join = Membership(redis, self.state_file, models, settings.fleet_file, named=named).check
        self.revisions = RolloutStore(redis, self.state_file, join)
        self.pin_store = PinStore(redis, self.state_file, join)
        self.aliases = WorkerAliases(self.revisions)
        self.stored_ids = StoredIds(settings.state_dir, redis)
        stack.push_async_callback(self.stored_ids.close)

    def _build_fleet(self, renderer: Renderer | None) -> None:
        settings = self.settings
        folders = [settings.fleet_file.absolute().parent] if settings.fleet_file else []
        self.policy_loader = PolicyLoader([*folders, Path.cwd()], self.context.policies)
        self.policy_loader.declare(settings.policies)
        self.policy_loader.load_from_flag(settings.policy)
        replicas = Replicas(secrets.token_hex(8), self._load_changed.set)
        policies = Policies(self.policy_loader.loaded)
        self.placer = Placer(settings.policy, replicas, settings.sessions, policies, fixed=settings.fixed_policy)
        self.fleet = Fleet(self.placer)
        self.readiness = Readiness(self.fleet, self.leases)
        self.pools = Pools(
            renderer, settings.tokenizer, self.leases is not None, self.context.local, settings.worker_max_concurrent
        )
        if self.context.renderer_source and self.context.renderer_problem:
            self.pools.note_missing_default(self.context.renderer_source, self.context.renderer_problem)
        worker_tls, may_tokenize = client_context(settings.worker_ca), settings.tokenize_budget_s > 0
        self.control = Control(settings.worker_admin_token, settings.worker_api_key, worker_tls, may_tokenize)
        self._stack.push_async_callback(self.control.close)

    def _build_prompts(self) -> None:
        tokenizer = EngineTokenizer(self.control, self.settings.tokenize_budget_s)
        self._stack.callback(tokenizer.close)
        self.preprocessor = Preprocessor(self.fleet.catalog, tokenizer, prompt_rules(self.settings))
        self.tenants = Tenants(self.placer.replicas.quotas)
        prefiller = Prefiller(self.control, self.preprocessor)
        self.pin_tenants = PinTenants(self.fleet, self.tenants, prefiller)
        pin_placement = PinPlacement(self.fleet, self.control, prefiller, self.placer.replicas)
        self.pins = PinKeeper(
            self.fleet, pin_placement, self.pin_store, self.pin_tenants, lambda: self.readiness.redis == "down"
        )
        self.request_pins = RequestPins(self.fleet, self.control, prefiller, self.placer.replicas)
        self.adapters = AdapterKeeper(self.fleet, self.control)
        self.hot_prefixes = HotPrefixes()
        self.warmer = Warmer(self.fleet, prefiller, self.pins.prefixes, self.hot_prefixes)

    def _build_log(self) -> None:
        settings, stack = self.settings, self._stack
        self.meter = UsageMeter(self.tenants.is_listed)
        self.usage = UsageTotals(
            self.meter.take_unstored, settings.state_dir, self.leases.redis if self.leases else None
        )
        stack.push_async_callback(self.usage.close)
        watchers = [self.meter.note, *stack.enter_context(watching(settings.otlp_endpoint))]
        self.access_log = AccessLog(settings.access_log) if settings.access_log else None
        if self.access_log:
            stack.callback(self.access_log.close)
            watchers.append(self.access_log.note)
        self.log = RequestLog(self.placer, watchers)

    def _build_dispatcher(self) -> None:
        settings, stack = self.settings, self._stack
        self.sampler = TokenSampler(self.fleet, self.control)
        stack.callback(self.sampler.close)
        self.recent_hashes = RecentHashes()
        learners: list[Observer] = [
            observers.HashKeeping(self.recent_hashes),
            observers.RequestPinWatch(self.request_pins),
            observers.HotPrefixWatch(self.hot_prefixes),
            observers.TokenSampling(self.sampler),
            observers.PinSenderWatch(self.pin_tenants),
        ]
        self.shadow = Shadow(settings.sessions) if settings.observe else None
        if self.shadow:
            learners.append(observers.ShadowPlacement(self.shadow))
        self.recorder = None
        if settings.record_trace:
            self.recorder = Recorder(settings.record_trace, settings.record_key or secrets.token_hex(32))
            stack.callback(self.recorder.close)
            learners.append(observers.TraceRecording(self.recorder))
        salt_checks = SaltChecks(self.fleet, self.control)
        stack.callback(salt_checks.close)
        core = Dispatcher(
            self.fleet, self.placer, self.tenants, self.log, learners, self.aliases.of, lambda: self.control.admin_token
        )
        lookups = ModelLookups(self.fleet, self.control)
        stack.callback(lookups.close)
        self.dispatcher = LiveDispatcher(core, Owners(self.placer, self.stored_ids), salt_checks, lookups)

    def _sources(self) -> list[int]:
        """With this router's own, which a router that starts alike will compare, however the workers have changed."""
        running = source_digests(tuple(route.plan.spec for route in self.fleet.routes.values()))
        return running and sorted({*running, *source_digests(self.controller.own_models)})


@contextlib.asynccontextmanager
async def running_router(
    settings: RouterSettings,
    renderer: Renderer | None,
    sock: socket.socket,
    admin_sock: socket.socket | None,
    context: RuntimeContext | None = None,
) -> AsyncIterator[tuple[App, FrontEnd]]:
    """Serves until the block ends, and then lets running requests finish."""
    async with contextlib.AsyncExitStack() as stack:
        app = App(settings, renderer, context or RuntimeContext(), stack, sock.getsockname()[1])
        front = _front_end(app)
        admin_host = (admin_sock or sock).getsockname()[0]
        await app.start(front, admin_host)
        if admin_sock:
            admin = _admin_app(app, front, base_url(sock, settings.tls_cert))
            tls = None if is_loopback(admin_host) else app.live.admin_tls
            await stack.enter_async_context(serving(admin, admin_sock, 1.0, tls))
        ports = await stack.enter_async_context(_closing_together())
        await ports(front.serving(sock))
        if settings.picker_port is not None:
            app.picker_port = await ports(_serving_picker(app))
        yield app, front
        app.readiness.stop()
        app.state_file.release()
        await asyncio.sleep(app.live.settings.shutdown_delay_s)


@contextlib.asynccontextmanager
async def _closing_together() -> AsyncIterator[Callable[[AbstractAsyncContextManager[Any]], Awaitable[Any]]]:
    """Gives a function that opens a port. All drain at the same time, so that stopping takes one `drain_s`."""
    stacks: list[contextlib.AsyncExitStack] = []

    def enter(port: AbstractAsyncContextManager[Any]) -> Awaitable[Any]:
        stacks.append(contextlib.AsyncExitStack())
        return stacks[-1].enter_async_context(port)

    try:
        yield enter
    finally:
        others = [asyncio.create_task(each.aclose()) for each in stacks[1:]]
        for first in stacks[:1]:  # in this task, which has entered its task groups
            await first.aclose()
        await asyncio.gather(*others)


def _serving_picker(app: App) -> AbstractAsyncContextManager[int]:
    try:
        from .picker.picking import Picker
        from .picker.server import serving_picker
    except ImportError:
        raise SetupError('--picker-port needs gRPC: in the checkout, run pip install ".[picker]"') from None
    picker = Picker(app.dispatcher, app.readiness, app.preprocessor)
    app.live.also_configure(picker.configure)
    return serving_picker(picker, app.settings)


def _front_end(app: App) -> FrontEnd:
    settings, context = proxy_settings(app.settings), app.context
    if app.settings.processes == 1:
        return Proxy(settings, app.dispatcher, app.readiness, app.preprocessor)

    def source_of(renderer: Renderer) -> RendererSource | None:
        return app.pools.source_of(renderer) or context.renderer_source

    count, command = app.settings.processes, context.serving_command
    return Supervisor(count, command, settings, app.dispatcher, app.readiness, app.fleet.catalog, source_of)


def _admin_app(app: App, front: FrontEnd, url: str) -> web.Application:
    """`url` is the inference port's."""
    core = app.dispatcher.core
    reports = Reports(app.fleet, core, app.preprocessor, app.readiness, app.shadow, url)
    fleet, pins, adapters = app.fleet, app.pins, app.adapters
    metrics = (
        RouterMetrics(fleet, core, front, app.readiness, pins, adapters, app.controller, app.shadow, app.recorder),
        UsageMetrics(app.meter, fleet, app.access_log),
    )
    rollout = RolloutRoutes(app.controller, fleet, app.live, app.state_file)
    status = StatusRoutes(
        reports,
        app.log,
        fleet,
        pins,
        adapters,
        app.control,
        rollout.report,
        app.weights.report,
        lambda: front.stats().refusals,
    )
    admin = new_app()
    for part in (
        Admin(reports, metrics, core, app.preprocessor, app.readiness, pins, app.request_pins),
        CacheRoutes(fleet, app.control, app.log, app.recent_hashes),
        UsageRoutes(app.usage),
        SessionRoutes(core.placer.sessions, core.tenants, fleet),
        WeightsRoutes(app.weights),
        rollout,
        status,
    ):
        admin.add_routes(part.routes(app.live.admin_rule))
    app.run(status.keep_history())
    app.run(status.estimator.run())
    return admin
