"""Puts a router together, and runs it."""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from msgspec import Struct

from worker.protocol.http import AdminRule, base_url, new_app, serving
from worker.protocol.renderer import Renderer

from .admin.routes import Admin
from .fleet.control import Control
from .fleet.fleet import Fleet
from .fleet.leases import Leases
from .fleet.peers import Peers
from .fleet.pin_store import PinStore
from .fleet.pins import PinKeeper
from .fleet.pool import Pool
from .gateway.engine_tokens import EngineTokenizer
from .gateway.exchange import Services
from .gateway.intake import Intake
from .gateway.journal import Journal
from .gateway.recorder import Recorder
from .gateway.routes import Gateway
from .gateway.session_names import DEFAULT_SOURCES, SessionNames
from .gateway.transport import Transport
from .gateway.waiting import Waiting
from .placement.placer import Placer
from .placement.policies import DEFAULT_POLICY
from .placement.queue import QueueLimits
from .placement.sessions import SessionRules
from .placement.shadow import Shadow

log = logging.getLogger("warmroute.router")


class RouterSettings(Struct, kw_only=True):
    worker_urls: list[str] = []
    redis_url: str | None = None
    policy: str = DEFAULT_POLICY
    admin_token: str | None = None
    worker_admin_token: str | None = None
    worker_api_key: str | None = None
    feed_port: int | None = None
    stream_usage: bool = False
    tokenize_budget_s: float = 0.25
    reply_headers: bool = True
    drain_s: float = 120.0
    queue: QueueLimits = QueueLimits()
    sessions: SessionRules = SessionRules()
    session_sources: Sequence[str] = DEFAULT_SOURCES
    session_cookie: bool = False
    observe: bool = False
    record_trace: Path | None = None
    record_key: str | None = None


@contextlib.asynccontextmanager
async def running_router(
    settings: RouterSettings, renderer: Renderer | None, sock: socket.socket, admin_sock: socket.socket
) -> AsyncIterator[Services]:
    """Serves until the block ends, and then lets running requests finish."""
    if renderer is None:
        log.warning("without --model there is no tokenizer, so prompts are matched approximately, on their text")
    async with contextlib.AsyncExitStack() as stack:
        leases = Leases(settings.redis_url) if settings.redis_url else None
        control, transport = Control(settings.worker_admin_token, settings.worker_api_key), Transport()
        if leases:
            stack.push_async_callback(leases.redis.aclose)
        stack.push_async_callback(control.close)
        stack.push_async_callback(transport.close)
        placer = Placer(settings.policy, secrets.token_hex(8), settings.sessions)
        waiting = Waiting(placer, settings.queue)
        fleet = Fleet(settings.worker_urls, placer, control, leases, Pool("default", renderer, settings.feed_port))
        services = Services(fleet, placer, waiting, Journal(placer), transport, settings.reply_headers)
        if settings.observe:
            services.shadow = Shadow(settings.sessions)
        if settings.record_trace:
            services.recorder = Recorder(settings.record_trace, settings.record_key)
            stack.callback(services.recorder.close)
        names = SessionNames(settings.session_sources, settings.session_cookie)
        intake = Intake(fleet, names, EngineTokenizer(control, settings.tokenize_budget_s), settings.stream_usage)
        peers = Peers(placer, leases, waiting.changed) if leases else None
        pins = PinKeeper(fleet, control, PinStore(leases.redis if leases else None))

        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        for work in (fleet.run(), pins.run(), *([peers.run()] if peers else ())):
            stack.callback(tasks.create_task(work).cancel)
        await fleet.settle(peers.caught_up if peers else None)

        admin_app, app = new_app(), new_app()
        admin_rule = AdminRule(admin_sock.getsockname()[0], settings.admin_token)
        admin_app.add_routes(Admin(services, intake, pins, base_url(sock)).routes(admin_rule))
        app.add_routes(Gateway(services, intake).routes())
        await stack.enter_async_context(serving(admin_app, admin_sock, drain_s=1.0))
        await stack.enter_async_context(serving(app, sock, settings.drain_s, auto_decompress=False))
        yield services
