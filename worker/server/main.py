"""Starts a worker: loads the model, publishes its feed and serves until told to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import ssl
import sys
from functools import partial
from pathlib import Path

from aiohttp import web
from msgspec import Struct, field
from prometheus_client import CollectorRegistry
from yarl import URL

from ..engine.engine import Engine
from ..net.access import RotatingAdminRule
from ..net.http import join_host_port, json_reply, metrics_reply, new_app, serving, stop_event
from ..net.secret_files import Secret
from ..protocol.errors import RequestError, SetupError
from ..protocol.feed import Announcement, Load
from ..protocol.pins import NamedPin
from ..publisher.events_route import serve_events
from ..publisher.feed import Feed
from ..publisher.redis_writer import RedisWriter, redis_health
from .api_key import KeyRule
from .cache_routes import CacheRoutes
from .export_route import export_blocks
from .inference_routes import InferenceRoutes
from .metrics import EngineMetrics
from .peer_copies import PeerCopies
from .pin_routes import PinRoutes
from .served import LoadedModel, ServedModel
from .weights_route import WeightsRoute

log = logging.getLogger("warmroute.worker")

SWITCH_INTERVAL_S = 0.0005  # how long a thread that renders a prompt may keep the step loop from the GIL
GC_THRESHOLDS = 700, 10, 200  # a full collection for 1.5 million new objects, which is more than a cache has
HANG_CHECK_S = 0.5


class WorkerSettings(Struct, kw_only=True):
    """The flags of `warmroute worker` that concern serving, as opposed to the model and its cache."""

    host: str
    id: str | None = None
    advertise_url: str | None = None
    redis_url: str | None = None
    fleet: str | None = None
    admin_token: Secret = field(default_factory=Secret)
    api_key: Secret = field(default_factory=Secret)
    tls: ssl.SSLContext | None = None
    pins: list[NamedPin] = []
    pin_file: Path | None = None
    drain_s: float = 120.0


async def serve_worker(loaded: LoadedModel, sock: socket.socket, settings: WorkerSettings) -> None:
    stop = stop_event()
    worker = _announce(loaded, sock, settings)

    def current_load() -> Load:  # the feed first calls it for a status, when the engine is running
        return copies.with_totals(model.engine.current_load())

    feed = Feed(worker, current_load)
    model = loaded.start(observer=feed)
    copies = PeerCopies(model.engine, settings.host, settings.admin_token)
    writer = RedisWriter(settings.redis_url, feed, settings.fleet) if settings.redis_url else None
    pins = PinRoutes(model)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(_close, model.engine)
        for pin in settings.pins:
            try:
                await pins.add(pin)
            except RequestError as error:
                raise SetupError(f"{settings.pin_file}, pin {pin.name!r}: {error}") from None
        app = build_app(model, feed, writer, pins, copies, settings)
        await stack.enter_async_context(settings.admin_token.following())
        await stack.enter_async_context(settings.api_key.following())
        _shorten_pauses()
        stack.callback(asyncio.create_task(_watch_for_hang(model.engine, stop)).cancel)
        await stack.enter_async_context(serving(app, sock, settings.drain_s, settings.tls))
        stack.callback(feed.close)
        log.info(
            "%s serves %s at %s, caching %d tokens", worker.id, worker.models[0], worker.url, worker.capacity_tokens
        )
        async with asyncio.TaskGroup() as tasks:
            writing = tasks.create_task(writer.run()) if writer else None
            await stop.wait()
            if writing:
                writing.cancel()


def _shorten_pauses() -> None:
    """A full collection stops every stream while it visits torch's objects and each cached block."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)


async def _watch_for_hang(engine: Engine, stop: asyncio.Event) -> None:
    """Logs a hung step. After SIGTERM it also ends the running requests, which the drain would wait for in vain."""
    logged = None
    while not engine.loop.failure:
        problem = engine.failure
        if problem and problem != logged:
            log.error("%s", problem)
        if problem and stop.is_set():
            engine.loop.fail(problem)
        logged = problem
        await asyncio.sleep(HANG_CHECK_S)


def _close(engine: Engine) -> None:
    engine.close()
    if not engine.loop.has_stopped:
        log.error("a step has not ended, so the worker exits without waiting for it")
        os._exit(1)  # an orderly exit would wait for the device


def _announce(model: LoadedModel, sock: socket.socket, settings: WorkerSettings) -> Announcement:
    host = socket.getfqdn() if settings.host in ("0.0.0.0", "::") else settings.host
    scheme = "https" if settings.tls else "http"
    url = (settings.advertise_url or f"{scheme}://{join_host_port(host, sock.getsockname()[1])}").rstrip("/")
    pool = model.parts.pool
    return Announcement(
        id=settings.id or join_host_port(URL(url).host or host, URL(url).port or 80),
        url=url,
        models=model.names,
        block_size=pool.block_size,
        capacity_tokens=pool.device_blocks * pool.block_size,
        host_capacity_tokens=pool.host_blocks * pool.block_size,
        fingerprint=model.renderer.fingerprint,
        kv_identity=model.parts.runner.kv_identity,
    )


def build_app(
    model: ServedModel,
    feed: Feed,
    writer: RedisWriter | None,
    pins: PinRoutes,
    copies: PeerCopies,
    settings: WorkerSettings,
) -> web.Application:
    admin = RotatingAdminRule(settings.host, settings.admin_token)
    registry = CollectorRegistry()
    registry.register(EngineMetrics(model.engine, writer, copies))

    async def health(_: web.Request) -> web.Response:
        if failure := model.engine.failure:
            raise RequestError(failure, status=503)
        redis = redis_health([writer] if writer else [])
        position = {"id": feed.worker.id, "epoch": feed.log.epoch, "seq": feed.log.seq}
        return json_reply({"status": "ok", "redis": redis, "feed": position, "compute": model.engine.runner.compute})

    async def metrics(request: web.Request) -> web.Response:
        return metrics_reply(request, registry)

    async def events(http: web.Request) -> web.StreamResponse:
        return await serve_events(feed, http, settings.admin_token.change_check())

    app = new_app()
    app.add_routes(InferenceRoutes(model, copies).routes(KeyRule(settings.api_key)))
    app.add_routes(CacheRoutes(model).routes(admin) + pins.routes(admin))
    app.add_routes([web.get("/cache/events", admin.guard(events))])
    app.add_routes([web.post("/cache/export", admin.guard(partial(export_blocks, model.engine)))])
    app.add_routes([web.post("/update_weights_from_disk", admin.guard(WeightsRoute(model.engine, feed, pins).update))])
    app.add_routes([web.get("/health", health), web.get("/metrics", metrics)])
    return app
