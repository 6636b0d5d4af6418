"""A router inside another program: the dispatcher with no port. `warmroute.Router` is its public face."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from worker.net.http import parse_object, request_id
from worker.protocol.errors import RequestError, SetupError
from worker.protocol.stream_events import Usage
from worker.rendering.renderer import Renderer

from .app import App
from .config.policy_loading import checked_policy
from .dispatch.contract import Arrival, Breakage, Ending, Facts, OpenAttempt
from .fleet.pools import RendererSource, load_renderer
from .prompts.preprocessor import Prepared, credentials_of
from .prompts.traits import likely_path
from .proxy.front_end import ProxySettings, ProxyStats
from .proxy.http.headers import Headers
from .proxy.keys import KeyRing
from .proxy.routes import AllowedRoutes
from .proxy.worker_bodies import worker_body
from .proxy.worker_headers import worker_headers
from .rollout.weight_updates import check_version
from .scheduling.request import StoredId
from .settings import settings_without_flags

POLL_S = 0.02


class Choice:
    """One attempt, which the program sends by itself."""

    def __init__(
        self, attempt: OpenAttempt, prepared: Prepared, url: str, headers: dict[str, str], body: bytes
    ) -> None:
        [self.leg] = attempt.legs
        self.url = url
        self.headers = headers
        self.body = body
        self.ending = Ending()
        self._attempt = attempt
        self._collection = prepared.request.traits.stored.collection
        self._has_output = False
        self._has_ended = False

    def first_token(self) -> None:
        if not (self._has_output or self._has_ended):
            self._has_output = True
            self._attempt.prefill_done()
            self._attempt.output()

    def finish(self, status: int, usage: Mapping[str, Any] | None, error: object, stored_id: str | None) -> None:
        if self._has_ended:
            return
        facts = Facts(status, usage=Usage())
        self.ending = Ending.of_status(status)
        if error is not None:
            facts.status = None
            facts.breakage = Breakage(str(error) or type(error).__name__, timed_out=isinstance(error, TimeoutError))
            self.ending = Ending("broken" if self._has_output else "failed")
        elif status < 300:
            self.first_token()
            facts.usage.take(usage or {})
            if stored_id and self._collection:
                self._attempt.stored([StoredId(self._collection, stored_id)])
        self._has_ended = True
        self._attempt.end(facts)

    def leave(self) -> None:
        """From now on, what the program says of it is ignored."""
        self._has_ended = True


class EmbeddedRouter:
    """It runs in a task of its own, so a fault in it never cancels the program's task. It implements `FrontEnd`."""

    def __init__(self, file: Path | None, options: Mapping[str, Any]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        policies = {}
        if not isinstance(given.get("policy", ""), str):
            name = getattr(given["policy"], "__name__", type(given["policy"]).__name__)
            policies[name] = checked_policy(given["policy"], name)
            given["policy"] = name
        if not (file or given.get("worker_urls") or given.get("redis_url")):
            raise SetupError("name the workers with worker_urls, or give redis_url to find their leases")
        model = given.pop("model", None)
        revision, chat_template = given.pop("revision", None), given.pop("chat_template", None)
        self._source = RendererSource(str(model), revision, chat_template) if model else None
        self._settings, self._context = settings_without_flags(given, file)
        self._context.policies = policies
        self._app: App | None = None
        self._running: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._running:
            raise RuntimeError("this Router is running already")
        renderer = await asyncio.to_thread(load_renderer, self._source) if self._source else None
        self._stopping = asyncio.Event()
        self._running = running = asyncio.create_task(self._run(renderer))
        try:
            while self._app is None and not running.done():  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
        except BaseException:
            running.cancel()
            self._running = None
            raise
        if running.done():
            await self.stop()

    async def stop(self) -> None:
        """Raises what ended the router, if anything did."""
        running, self._running = self._running, None
        self._stopping.set()
        try:
            if running:
                await running
        except ExceptionGroup as group:
            raise (group.exceptions[0] if len(group.exceptions) == 1 else group) from None

    @contextlib.asynccontextmanager
    async def choose(self, body: bytes, path: str | None, given_headers: Mapping[str, str]) -> AsyncIterator[Choice]:
        app = self._app or self._refuse()
        headers = Headers(given_headers)
        headers.setdefault("Content-Type", "application/json")
        path = path or likely_path(parse_object(body))
        self._routes.check("POST", path)
        arrival = Arrival(request_id(headers), path, time.monotonic(), self._keys.identify(headers))
        opened = await app.dispatcher.open(arrival)
        ending, choice = Ending(), None
        try:
            prepared = await app.preprocessor.prepare("POST", path, headers, body, arrival.caller)
            attempt = await opened.next(prepared.request)
            [leg] = attempt.legs
            if attempt.wants_body:
                attempt.show_body(prepared.edited_body or body, credentials_of(headers, arrival.caller))
            sent = worker_headers(headers, arrival, prepared, leg, self._worker_api_key)
            body = worker_body(headers, body, prepared, leg, sent, app.preprocessor.rules.limits.max_body_bytes)
            if self._worker_api_key:
                sent.setdefault("Authorization", f"Bearer {self._worker_api_key}")
            choice = Choice(attempt, prepared, leg.url + path, dict(sent), body)
            yield choice
        except RequestError as error:
            ending = Ending.of_error(error)
            raise
        finally:
            if choice:
                choice.leave()
            opened.close(choice.ending if choice else ending)

    @contextlib.asynccontextmanager
    async def updating_weights(self, version: str, model: str | None, timeout_s: float) -> AsyncIterator[None]:
        updates = (self._app or self._refuse()).weights
        check_version(version)
        await updates.hold(model, False, timeout_s)
        yield
        await updates.release(model, version)

    def configure(self, settings: ProxySettings) -> None:
        self._keys = KeyRing(settings.access)
        self._routes = AllowedRoutes(settings.extra_paths)
        self._worker_api_key = settings.worker_api_key

    def abandon(self, url: str, paused: bool) -> None:
        """The connections are the program's."""

    def stats(self) -> ProxyStats:
        return ProxyStats()

    def serving(self, sock: socket.socket) -> NoReturn:
        raise AssertionError("a router in a program has no port")

    async def _run(self, renderer: Renderer | None) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                app = App(self._settings, renderer, self._context, stack)
                await app.start(self)
                while not app.runner.has_settled:  # noqa: ASYNC110
                    await asyncio.sleep(POLL_S)
                self._app = app
                await self._stopping.wait()
        finally:
            self._app = None

    def _refuse(self) -> NoReturn:
        if self._running and self._running.done() and not self._running.cancelled():
            raise RuntimeError("this Router has stopped after a fault") from self._running.exception()
        raise RuntimeError("a Router picks only inside its `async with` block")


def encode_body(body: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(dict(body))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the body cannot be written as JSON: {error}", code="invalid_json") from None
