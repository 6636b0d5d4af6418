"""Puts a router together, and runs it."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Coroutine, Mapping
from pathlib import Path
from typing import Any

from aiohttp import web

from worker.protocol.http import base_url, is_loopback, new_app, serving
from worker.protocol.tls import client_context
from worker.rendering.renderer import Renderer

from .admin.rollout_routes import RolloutRoutes
from .admin.routes import Admin
from .admin.status import StatusRoutes
from .admin.watchers import watching
from .fleet.control import Control
from .fleet.fleet import Fleet
from .fleet.leases import Leases
from .fleet.peers import Peers
from .fleet.pin_store import PinStore
from .fleet.pins import PinKeeper
from .fleet.pools import Pools
from .fleet.salt_checks import SaltChecks
from .fleet.warming import Warmer
from .gateway.intake import Intake
from .gateway.journal import Journal
from .gateway.owners import Owners
from .gateway.recorder import Recorder
from .gateway.routes import Gateway
from .gateway.server import Server
from .gateway.services import Services
from .gateway.tenants import Tenants
from .gateway.transport import Transport
from .gateway.waiting import Waiting
from .placement.job import Job
from .placement.placer import Placer
from .placement.shadow import Shadow
from .processes.hub import Hub
from .prompts.engine_tokens import EngineTokenizer
from .prompts.samples import TokenSampler
from .reloading import LiveSettings
from .replication.membership import Membership, source_digests
from .replication.state_file import StateFile
from .replication.state_folder import path_digest
from .replication.stored_ids import StoredIds
from .rollout.controller import Controller
from .rollout.store import RolloutStore
from .settings import RouterSettings, Surroundings
from .warmup.pin_tenants import PinTenants

_Work = Coroutine[Any, Any, None]


@contextlib.asynccontextmanager
async def running_router(
    settings: RouterSettings,
    renderer: Renderer | None,
    sock: socket.socket,
    admin_sock: socket.socket | None,
    surroundings: Surroundings | None = None,
) -> AsyncIterator[Services]:
    """Serves until the block ends, and then lets running requests finish. A spoke has no admin port."""
    surroundings = surroundings or Surroundings()
    async with contextlib.AsyncExitStack() as stack:
        state_file = StateFile(None if surroundings.spoke else settings.state_dir, sock.getsockname()[1])
        stack.callback(state_file.release)
        leases = Leases(settings.redis_url, settings.fleet) if settings.redis_url else None
        if leases:
            stack.push_async_callback(leases.redis.aclose)
        worker_tls = client_context(settings.worker_ca)
        control = Control(
            settings.worker_admin_token, settings.worker_api_key, worker_tls, settings.tokenize_budget_s > 0
        )
        stack.push_async_callback(control.close)
        stored_ids = StoredIds(settings.state_dir, leases.redis if leases else None)
        stack.push_async_callback(stored_ids.close)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        router_id = surroundings.spoke.router_id if surroundings.spoke else secrets.token_hex(8)
        placer = Placer(settings.policy, router_id, settings.sessions)
        placer.fixed_policy = settings.fixed_policy
        pools = Pools(renderer, settings.tokenizer, leases is not None, surroundings.local)
        fleet = Fleet(placer, control, leases, pools, tasks)
        stack.callback(fleet.close)
        admin_host = (admin_sock or sock).getsockname()[0]
        transport = Transport(settings.limits, worker_tls)
        router = _Router(settings, surroundings, fleet, placer, control, transport, state_file, stored_ids, admin_host)
        services, tls = router.services, router.live.tls
        stack.callback(services.intake.close)
        stack.callback(services.salt_checks.close)
        if settings.record_trace:
            services.recorder = Recorder(settings.record_trace, settings.record_key or secrets.token_hex(32))
            stack.callback(services.recorder.close)
        if admin_sock:
            stack.enter_context(watching(services.journal, settings.otlp_endpoint))
        async for work in router.start():
            stack.callback(tasks.create_task(work).cancel)

        if admin_sock:
            admin_app, works = router.admin_app(base_url(sock, tls))
            for work in works:
                stack.callback(tasks.create_task(work).cancel)
            admin_tls = None if is_loopback(admin_host) else tls
            await stack.enter_async_context(serving(admin_app, admin_sock, 1.0, admin_tls))
        if router.hub and (plan := surroundings.spokes):
            stack.callback(tasks.create_task(router.hub.run(plan, sock)).cancel)
        else:
            Gateway(services)
            await stack.enter_async_context(services.server.serving(sock, tls, settings.drain_s))
        yield services
        services.stopping = True
        state_file.release()
        await (router.hub.stop(sock) if router.hub else asyncio.sleep(router.live.settings.shutdown_delay_s))


class _Router:
    def __init__(
        self,
        settings: RouterSettings,
        surroundings: Surroundings,
        fleet: Fleet,
        placer: Placer,
        control: Control,
        transport: Transport,
        state_file: StateFile,
        stored_ids: StoredIds,
        admin_host: str,
    ) -> None:
        self._spoke = spoke = surroundings.spoke
        self._state_file = state_file
        self._stored_ids = stored_ids
        models = settings.served_models()
        redis = fleet.leases.redis if fleet.leases else None
        join = None
        if redis:
            join = Membership(redis, state_file, models, settings.fleet_file, named=settings.fleet is not None).check
        pin_store = spoke.pins if spoke else PinStore(redis, state_file, join)
        rollouts = spoke.rollouts if spoke else RolloutStore(redis, state_file, join)
        file_path = path_digest(settings.fleet_file or Path()) if settings.models else None
        self.controller = Controller(fleet, rollouts, placer.replicas, models, file_path)
        tenants = Tenants()
        pin_tenants = PinTenants(fleet, tenants, self._read_job)
        self.pins = PinKeeper(fleet, control, pin_store, pin_tenants)
        warmer = Warmer(fleet, control, self._read_job, self.pins.prefixes)
        fleet.warm, fleet.abandon = warmer.warm, transport.abandon
        self.services = Services(
            fleet,
            placer,
            Intake(fleet, EngineTokenizer(control, settings.tokenize_budget_s), TokenSampler(fleet, control)),
            Waiting(placer, settings.queue, tenants.running),
            Journal(placer),
            Server(settings.limits),
            transport,
            warmer,
            tenants,
            Owners(placer, stored_ids),
            SaltChecks(fleet, control),
            pin_tenants,
            control,
            self.controller.alias_key,
            settings.reply_headers,
        )
        self.services.journal.watchers.append(pin_tenants.note)
        self.services.shadow = Shadow(settings.sessions) if settings.observe else None
        self.services.limit_share = 1 / settings.processes
        self.hub = Hub(self.services, self.controller, rollouts, pin_store) if surroundings.spokes else None
        source = surroundings.source
        self.live = LiveSettings(settings, source, self.services, self.controller, state_file, self.hub, admin_host)

    async def start(self) -> AsyncIterator[_Work]:
        """Yields each of its tasks when that may begin."""
        fleet, spoke, peers = self.services.fleet, self._spoke, None
        yield self.services.transport.run()
        yield self._stored_ids.run()
        if spoke:
            yield spoke.run(self.services)
            await spoke.briefed.wait()
        await self.controller.start()
        if fleet.leases:
            yield fleet.leases.run(fleet.follow_leases)
        if fleet.leases and not spoke:
            peers = Peers(self.services.placer, fleet.leases, self.services.waiting.changed, self._sources)
            if self.hub:
                self.hub.peers, peers.on_news = peers, self.hub.pass_on
            yield peers.run()
        await fleet.settle(peers.caught_up if peers else None)
        await self.controller.tick()
        yield self.controller.run()
        yield self.pins.follow_senders()
        if not spoke:
            yield self.pins.run()
        yield self.live.run()

    def admin_app(self, url: str) -> tuple[web.Application, list[_Work]]:
        """With the tasks that it needs. `url` is the inference port's."""
        services, app = self.services, new_app()
        rollout = RolloutRoutes(self.controller, services.fleet, self.live, self._state_file)
        status = StatusRoutes(services, self.pins, services.control, rollout.report, url)
        for part in (Admin(services, self.pins, self.controller, url), rollout, status):
            app.add_routes(part.routes(self.live.admin_rule))
        return app, [status.history.run(), status.estimator.run()]

    async def _read_job(self, path: str, headers: Mapping[str, str], body: bytes) -> Job:
        return (await self.services.intake.inspect(path, headers, body)).job

    def _sources(self) -> list[int]:
        return source_digests(tuple(route.stage.spec for route in self.services.fleet.routes.values()))
