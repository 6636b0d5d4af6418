"""Starts a sidecar, and serves until told to stop."""

import asyncio
import logging
import socket

import aiohttp
from yarl import URL

from ..net.http import join_host_port, serving, stop_event
from ..protocol.feed import Announcement
from ..rendering.model_files import NoTokenizerError, fetch_model
from ..rendering.renderer import Renderer
from .engine_watch import EngineWatch
from .routes import Routes
from .settings import SidecarSettings
from .sidecar import Sidecar
from .state_file import state_folder

log = logging.getLogger("warmroute.sidecar")

CLOSE_S = 2.0


def load_renderer(model: str, revision: str | None, chat_template: str | None) -> Renderer | None:
    """None for a model that only its engine can tokenize for. The feed needs no tokenizer, as events carry tokens."""
    folder = fetch_model(model, weights=False, revision=revision)
    try:
        return Renderer.load(folder, chat_template)
    except NoTokenizerError as error:
        log.warning("%s: the feed will have no fingerprint, and /cache/lookup will take only token ids", error)
        return None


async def serve_sidecar(settings: SidecarSettings, sock: socket.socket, renderer: Renderer | None) -> None:
    stop = stop_event()
    worker = _announce(settings, sock, renderer)
    folder = state_folder(settings.state_dir)
    async with (
        settings.admin_token.following(),
        settings.engine_api_key.following(),
        aiohttp.ClientSession() as session,
        asyncio.TaskGroup() as tasks,
    ):
        sidecar = Sidecar(settings, worker, EngineWatch(settings, session), folder, tasks)
        await sidecar.start()
        watching = tasks.create_task(sidecar.watch())
        async with serving(Routes(sidecar, renderer).app(), sock, CLOSE_S):
            log.info(
                "%s follows the events at %s, and serves its feed at %s", worker.id, settings.events, worker.feed_url
            )
            await stop.wait()
            await asyncio.sleep(settings.drain_s)
            await sidecar.refresh()  # the next sidecar compares the engine's counters with the saved ones
            watching.cancel()
            sidecar.stop()


def _announce(settings: SidecarSettings, sock: socket.socket, renderer: Renderer | None) -> Announcement:
    url = settings.advertise_url or settings.engine_url
    host = URL(url).host or ""
    port = URL(url).port or 80
    return Announcement(
        id=settings.id or join_host_port(host, port),
        url=url,
        models=(),
        block_size=0,
        capacity_tokens=0,
        fingerprint=renderer.fingerprint if renderer else None,
        engine=settings.engine.name,
        feed_url=f"http://{join_host_port(host, sock.getsockname()[1])}",
    )
