"""Starts a sidecar, and serves until told to stop."""

import asyncio
import logging
import socket
from collections.abc import Callable

import aiohttp
from yarl import URL

from ..net.http import join_host_port, serving, stop_event
from ..protocol.feed import Announcement
from ..rendering.model_files import HubUnavailableError, NoTokenizerError, fetch_model
from ..rendering.refetch import refetch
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


async def serve_sidecar(
    settings: SidecarSettings, sock: socket.socket, load: Callable[[], Renderer | None] | None
) -> None:
    """`load` gives the model's renderer. The engine waits for its sidecar, so a busy hub does not stop the start."""
    renderer = None
    load_later = None
    try:
        renderer = load() if load else None
    except HubUnavailableError as error:
        log.warning("%s. Until another try succeeds, the feed has no fingerprint", error)
        load_later = load
    stop = stop_event()
    worker = _announce(settings, sock)
    folder = state_folder(settings.state_dir)
    async with (
        settings.admin_token.following(),
        settings.engine_api_key.following(),
        aiohttp.ClientSession() as session,
        asyncio.TaskGroup() as tasks,
    ):
        sidecar = Sidecar(settings, worker, EngineWatch(settings, session), folder, tasks)
        sidecar.set_renderer(renderer)
        await sidecar.start()
        loops = [tasks.create_task(sidecar.watch())]
        if load_later:
            loops.append(tasks.create_task(_load_later(sidecar, load_later)))
        async with serving(Routes(sidecar).app(), sock, CLOSE_S):
            log.info(
                "%s follows the events at %s, and serves its feed at %s", worker.id, settings.events, worker.feed_url
            )
            await stop.wait()
            await asyncio.sleep(settings.drain_s)
            await sidecar.refresh()  # the next sidecar compares the engine's counters with the saved ones
            for loop in loops:
                loop.cancel()
            sidecar.stop()


async def _load_later(sidecar: Sidecar, load: Callable[[], Renderer | None]) -> None:
    sidecar.set_renderer(await refetch(load))


def _announce(settings: SidecarSettings, sock: socket.socket) -> Announcement:
    url = settings.advertise_url or settings.engine_url
    host = URL(url).host or ""
    port = URL(url).port or 80
    return Announcement(
        id=settings.id or join_host_port(host, port) + URL(url).raw_path.rstrip("/"),
        url=url,
        models=(),
        block_size=0,
        capacity_tokens=0,
        engine=settings.engine.name,
        feed_url=f"http://{join_host_port(host, sock.getsockname()[1])}",
    )
