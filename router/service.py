"""Puts a router together, and runs it."""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import Any

from worker.protocol.access import AdminRule
from worker.protocol.http import base_url, new_app, serving
from worker.protocol.pins import NamedPin
from worker.protocol.tls import client_context, server_context
from worker.rendering.renderer import Renderer

from .admin.rollout_routes import RolloutRoutes
from .admin.routes import Admin
from .admin.status import StatusRoutes
from .admin.watchers import watching
from .fleet.control import Control
from .fleet.fleet import Fleet
from .fleet.hot_prefixes import HotPrefixes
from .fleet.leases import Leases
from .fleet.peers import Peers
from .fleet.pin_store import PinStore
from .fleet.pins import PinKeeper
from .fleet.pools import Pools
from .fleet.warming import Warmer
from .gateway.intake import Intake
from .gateway.journal import Journal
from .gateway.recorder import Recorder
from .gateway.routes import Gateway
from .gateway.server import Server
from .gateway.services import Services
from .gateway.session_names import SessionNames
from .gateway.tenants import Tenants
from .gateway.transport import Transport
from .gateway.waiting import Waiting
from .placement.job import Job
from .placement.placer import Placer
from .placement.shadow import Shadow
from .processes.hub import Hub
from .prompts.engine_tokens import EngineTokenizer
from .prompts.samples import TokenSampler
from .rollout.controller import Controller
from .rollout.store import RolloutStore
from .settings import FIXED_AT_START, RouterSettings, Surroundings

log = logging.getLogger("warmroute.router")


@contextlib.asynccontextmanager
async def running_router(
    settings: RouterSettings,
    renderer: Renderer | None,
    sock: socket.socket,
    admin_sock: socket.socket | None,
    surroundings: Surroundings | None = None,
) -> AsyncIterator[Services]:
    """Serves until the block ends, and then lets running requests finish. A spoke has no admin port."""
    async with contextlib.AsyncExitStack() as stack:
        leases = Leases(settings.redis_url) if settings.redis_url else None
        tls, worker_tls = server_context(settings.tls_cert, settings.tls_key), client_context(settings.worker_ca)
        control = Control(
            settings.worker_admin_token, settings.worker_api_key, worker_tls, settings.tokenize_budget_s > 0
        )
        transport = Transport(settings.limits, worker_tls)
        if leases:
            stack.push_async_callback(leases.redis.aclose)
        stack.push_async_callback(control.close)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        surroundings = surroundings or Surroundings()
        placer = Placer(
            settings.policy,
            surroundings.spoke.router_id if surroundings.spoke else secrets.token_hex(8),
            settings.sessions,
        )
        placer.fixed_policy = settings.fixed_policy
        pools = Pools(renderer, settings.tokenizer, leases is not None, surroundings.local)
        fleet = Fleet(placer, control, leases, pools, tasks)
        stack.callback(fleet.close)
        router = _Router(settings, surroundings, fleet, placer, control, transport)
        stack.callback(router.services.intake.close)
        if settings.record_trace:
            router.services.recorder = Recorder(settings.record_trace, settings.record_key)
            stack.callback(router.services.recorder.close)
        if admin_sock:
            stack.enter_context(watching(router.services.journal, settings.otlp_endpoint))
        async for work in router.start():
            stack.callback(tasks.create_task(work).cancel)

        if admin_sock:
            admin_app, rule = new_app(), AdminRule(admin_sock.getsockname()[0], settings.admin_token)
            url, rollout = base_url(sock, tls), RolloutRoutes(router.controller, fleet, surroundings)
            status = StatusRoutes(router.services, router.pins, control, rollout.report, url)
            for part in (Admin(router.services, router.pins, router.controller, url), rollout, status):
                admin_app.add_routes(part.routes(rule))
            for work in (status.history.run(), status.estimator.run()):
                stack.callback(tasks.create_task(work).cancel)
            await stack.enter_async_context(serving(admin_app, admin_sock, drain_s=1.0))
        if router.hub and (plan := surroundings.spokes):
            stack.callback(tasks.create_task(router.hub.run(plan, sock)).cancel)
        else:
            Gateway(router.services)
            await stack.enter_async_context(router.services.server.serving(sock, tls, settings.drain_s))
        yield router.services
        router.services.stopping = True
        await (router.hub.stop(sock) if router.hub else asyncio.sleep(router.settings.shutdown_delay_s))


class _Router:
    def __init__(
        self,
        settings: RouterSettings,
        surroundings: Surroundings,
        fleet: Fleet,
        placer: Placer,
        control: Control,
        transport: Transport,
    ) -> None:
        self.settings = self._first_settings = settings
        self._surroundings = surroundings
        redis = fleet.leases.redis if fleet.leases else None
        intake = Intake(fleet, EngineTokenizer(control, settings.tokenize_budget_s), TokenSampler(fleet, control))
        spoke = surroundings.spoke
        pin_store, rollouts = (spoke.pins, spoke.rollouts) if spoke else (PinStore(redis), RolloutStore(redis))
        self.pins = PinKeeper(fleet, control, pin_store)
        warmer = Warmer(fleet, control, self._read_job, self._pinned)
        fleet.warm, fleet.abandon = warmer.warm, transport.abandon
        tenants = Tenants()
        self.services = Services(
            fleet,
            placer,
            intake,
            Waiting(placer, settings.queue, tenants.running),
            Journal(placer),
            Server(settings.limits),
            transport,
            warmer,
            tenants,
            settings.reply_headers,
            settings.worker_api_key,
        )
        self.services.shadow = Shadow(settings.sessions) if settings.observe else None
        from_file = settings.models is not None
        self.controller = Controller(fleet, rollouts, placer.replicas, settings.served_models(), from_file)
        self.hub = Hub(self.services, self.controller, rollouts, pin_store) if surroundings.spokes else None
        self.services.limit_share = 1 / settings.processes
        self._adopt(settings)

    async def start(self) -> AsyncIterator[Coroutine[Any, Any, None]]:
        """Yields each of its tasks when that may begin."""
        fleet, spoke, peers = self.services.fleet, self._surroundings.spoke, None
        yield self.services.transport.run()
        if spoke:
            yield spoke.run(self.services)
            await spoke.briefed.wait()
        await self.controller.start()
        if fleet.leases:
            yield fleet.leases.run(fleet.follow_leases)
        if fleet.leases and not spoke:
            peers = Peers(self.services.placer, fleet.leases, self.services.waiting.changed)
            if self.hub:
                self.hub.peers, peers.on_news = peers, self.hub.pass_on
            yield peers.run()
        await fleet.settle(peers.caught_up if peers else None)
        await self.controller.tick()
        yield self.controller.run()
        if not spoke:
            yield self.pins.run()
        if self._surroundings.file:
            yield self._surroundings.file.run(self._reload)

    async def _reload(self) -> None:
        assert self._surroundings.read_again is not None
        settings = await asyncio.to_thread(self._surroundings.read_again)
        await self.controller.check(settings.served_models())
        self._adopt(settings)
        if self.hub:
            self.hub.reload()
        self.controller.file_changed(settings.served_models())
        fixed = [name for name in FIXED_AT_START if getattr(settings, name) != getattr(self._first_settings, name)]
        self._surroundings.restart_needed = fixed
        if fixed:
            log.warning("only a restart changes %s", ", ".join(fixed))

    def _adopt(self, settings: RouterSettings) -> None:
        services, intake = self.services, self.services.intake
        intake.names = SessionNames(settings.session_sources, settings.session_cookie)
        self.settings, intake.stream_usage = settings, settings.stream_usage
        intake.resume_streams = settings.resume_streams
        intake.limits = services.server.limits = services.transport.limits = settings.limits
        services.tenants.configure(settings.tenants, settings.tenant_header, settings.isolate_tenants)
        services.placer.sessions.rules, services.waiting.queue.limits = settings.sessions, settings.queue
        services.warmer.hot = services.warmer.hot or HotPrefixes() if settings.warming else None

    async def _read_job(self, path: str, headers: Mapping[str, str], body: bytes) -> Job:
        return (await self.services.intake.inspect(path, headers, body)).job

    def _pinned(self) -> list[NamedPin]:
        return [each.pin for each in self.pins.wanted().values()]
