"""The inference port: what is forwarded, and what the router answers itself."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import unquote

import msgspec

from worker.net.http import REQUEST_ID, request_id
from worker.net.tls import client_context, load_certificate, server_context
from worker.protocol.errors import OWN_FAULT, RequestError, own_fault

from ..dispatch.contract import Arrival, Dispatching, Ending
from ..prompts.preprocessor import Preprocessor
from ..scheduling.tenants import ANYONE, Caller, too_many_requests
from ..telemetry.watchers import trace_starter
from .exchange import Exchange
from .front_end import FleetStatus, ProxySettings, ProxyStats
from .http.connection import HttpRequest
from .http.headers import Headers
from .http.server import Server
from .http.transport import Transport
from .keys import KeyRing
from .routes import AllowedRoutes

log = logging.getLogger("warmroute.gateway")

PROBES = ("/liveness", "/readiness", "/health")
MODELS = "/v1/models"


class Proxy:
    """Serves the inference port in this process. It implements `FrontEnd`, and its server's `Handler`."""

    def __init__(
        self, settings: ProxySettings, dispatcher: Dispatching, status: FleetStatus, preprocessor: Preprocessor
    ) -> None:
        limits = settings.rules.limits
        self.server: Server[Caller] = Server(self, limits)
        self._transport = Transport(limits, client_context(settings.worker_ca))
        self._tls = server_context(settings.tls_cert, settings.tls_key)
        self._start_trace = trace_starter() if settings.traces else None
        self._dispatcher = dispatcher
        self._status = status
        self._preprocessor = preprocessor
        self._settings = settings
        self._keys = KeyRing(settings.access)
        self._routes = AllowedRoutes(settings.extra_paths)

    def configure(self, settings: ProxySettings) -> None:
        self._settings = settings
        self._keys = KeyRing(settings.access)
        self._routes = AllowedRoutes(settings.extra_paths)
        self.server.configure(settings.rules.limits)
        self._transport.configure(settings.rules.limits)
        if self._tls and settings.tls_cert:
            load_certificate(self._tls, settings.tls_cert, settings.tls_key)

    def abandon(self, url: str) -> None:
        self._transport.abandon(url)

    def stats(self) -> ProxyStats:
        return ProxyStats(dict(self.server.refusals), self.server.held_bytes)

    @contextlib.asynccontextmanager
    async def serving(self, sock: socket.socket) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(self._transport.run())
        try:
            async with self.server.serving(sock, self._tls, self._settings.drain_s):
                yield
        finally:
            sweeper.cancel()

    def screen(self, request: HttpRequest) -> Caller:
        """Before the body is read, so that a stranger cannot fill the router's memory."""
        if not _is_own(request):
            self._routes.check(request.method, request.path)
        elif request.path in PROBES:
            return ANYONE
        caller = self._keys.identify(request.headers)
        if self.server.requests >= self.server.limits.max_requests:
            raise too_many_requests(self.server.limits.max_requests)
        return caller

    async def handle(self, request: HttpRequest, caller: Caller) -> None:
        if not _is_own(request):
            await self._forward(request, caller)
            return
        try:
            document = msgspec.json.encode(await self._answer(request.path))
            request.respond(200, Headers({"Content-Type": "application/json"}), document)
        except RequestError as error:
            request.refuse(error)

    async def _forward(self, request: HttpRequest, caller: Caller) -> None:
        scheme = "https" if self._tls else "http"
        trace = self._start_trace(request.headers, request.method, scheme) if self._start_trace else None
        arrival = Arrival(request_id(request.headers), request.path[:256], time.monotonic(), caller, trace)
        try:
            opened = await self._dispatcher.open(arrival)
        except RequestError as error:
            self._refuse(request, arrival, error)
            return
        exchange = Exchange(request, arrival, self._settings, self._preprocessor, self._transport)
        try:
            if turn := self.server.pacer.wait(len(request.body)):
                await turn
            await exchange.run(opened)
        except RequestError as error:
            self._end_with(error, exchange, request, arrival)
        except Exception:
            log.exception("request %s met a fault in the router", arrival.id, extra={"request_id": arrival.id})
            self._end_with(own_fault(), exchange, request, arrival)
        finally:
            opened.close(exchange.ending)

    def _end_with(self, error: RequestError, exchange: Exchange, request: HttpRequest, arrival: Arrival) -> None:
        if request.open and not exchange.break_off(error):
            exchange.ending = Ending.of_status(error.status)
            self._refuse(request, arrival, error)
        exchange.ending.own_fault = error.code == OWN_FAULT

    def _refuse(self, request: HttpRequest, arrival: Arrival, error: RequestError) -> None:
        if self._settings.reply_headers:
            error.headers[REQUEST_ID] = arrival.id
        request.refuse(error)

    async def _answer(self, path: str) -> dict[str, Any]:
        if path == "/liveness":
            return {"status": "ok"}
        if path in PROBES:
            return await self._status.readiness()
        cards = await self._status.model_cards()
        name = unquote(path[len(MODELS) + 1 :])
        if not name:
            return {"object": "list", "data": cards}
        for card in cards:
            if card["id"] == name:
                return card
        raise RequestError(f"the model {name!r} is not served here", status=404, code="model_not_found")


def _is_own(request: HttpRequest) -> bool:
    path = request.path
    return request.method in ("GET", "HEAD") and (path in PROBES or path == MODELS or path.startswith(MODELS + "/"))
