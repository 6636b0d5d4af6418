"""The inference port: what is forwarded, and what the router answers itself."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator
from functools import partial

import msgspec

from worker.net.http import REQUEST_ID, request_id
from worker.net.tls import client_context, load_certificate, server_context
from worker.protocol.errors import OWN_FAULT, RequestError, own_fault

from ..dispatch.contract import Arrival, Dispatching, Ending
from ..prompts.preprocessor import Preprocessor
from ..scheduling.tenants import ANYONE, Caller, too_many_requests
from ..telemetry.watchers import trace_starter
from .cors import CorsPolicy, is_preflight, preflight_answer
from .exchange import Exchange
from .front_end import FleetStatus, ProxySettings, ProxyStats
from .http.headers import Headers
from .http.memory import BodyMemory
from .http.request import HttpRequest
from .http.request_head import has_body
from .http.server import Server
from .http.transport import Transport
from .keys import KeyRing
from .own_routes import PROBES, is_own_route, own_answer
from .routes import AllowedRoutes
from .websocket import check_upgrade

log = logging.getLogger("warmroute.gateway")


class Proxy:
    """Serves the inference port in this process. It implements `FrontEnd`, and its server's `Handler`."""

    def __init__(
        self, settings: ProxySettings, dispatcher: Dispatching, status: FleetStatus, preprocessor: Preprocessor
    ) -> None:
        limits = settings.rules.limits
        self._memory = BodyMemory(limits.max_held_bytes)
        self.server: Server[Caller] = Server(self, limits, self._memory)
        self._transport = Transport(limits, client_context(settings.worker_ca), self._memory)
        self._tls = server_context(settings.tls_cert, settings.tls_key)
        self._start_trace = trace_starter() if settings.traces else None
        self._dispatcher = dispatcher
        self._status = status
        self._preprocessor = preprocessor
        self._settings = settings
        self._keys = KeyRing(settings.access)
        self._routes = AllowedRoutes(settings.extra_paths)
        self._cors = CorsPolicy(settings.cors_origins) if settings.cors_origins else None

    def configure(self, settings: ProxySettings) -> None:
        self._settings = settings
        self._keys = KeyRing(settings.access)
        self._routes = AllowedRoutes(settings.extra_paths)
        self._cors = CorsPolicy(settings.cors_origins) if settings.cors_origins else None
        self._close_revoked_websockets()
        self._memory.limit_bytes = settings.rules.limits.max_held_bytes
        self.server.configure(settings.rules.limits)
        self._transport.configure(settings.rules.limits)
        if self._tls and settings.tls_cert:
            load_certificate(self._tls, settings.tls_cert, settings.tls_key)

    def abandon(self, url: str, paused: bool) -> None:
        self._transport.abandon(url, paused)

    def stats(self) -> ProxyStats:
        return ProxyStats(dict(self.server.refusals), self._memory.held_bytes)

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
        server = self.server
        if self._cors and self._screen_origin(self._cors, request):
            return ANYONE
        if request.is_websocket or not is_own_route(request.method, request.path):
            self._check_route(request)
        elif request.path in PROBES:
            _refuse_body(request)
            return ANYONE
        caller = self._identify(request)
        if server.requests >= server.limits.max_requests:
            raise too_many_requests(server.limits.max_requests)
        if server.requests >= server.budget.requests:
            raise server.note_exhaustion()
        return caller

    async def handle(self, request: HttpRequest, caller: Caller) -> None:
        if self._cors and is_preflight(request.method, request.headers):
            request.respond(204, preflight_answer(request.headers), b"")
            return
        if not is_own_route(request.method, request.path):
            await self._forward(request, caller)
            return
        try:
            document = msgspec.json.encode(
                await own_answer(request.path, caller, self._status, self._preprocessor.catalog)
            )
            request.respond(200, Headers({"Content-Type": "application/json"}), document)
        except RequestError as error:
            request.refuse(error)

    def _screen_origin(self, cors: CorsPolicy, request: HttpRequest) -> bool:
        """Returns whether it is a preflight. A browser sends none for a WebSocket, and leaves its origin to us."""
        origin = request.headers.get("Origin")
        request.edit_reply_headers(partial(cors.label, origin))
        asks_first = is_preflight(request.method, request.headers)
        if origin is not None and (asks_first or request.is_websocket):
            cors.require(origin)
        if asks_first:
            _refuse_body(request)
        return asks_first

    def _check_route(self, request: HttpRequest) -> None:
        if not request.is_websocket:
            self._routes.check(request.method, request.path)
        elif not is_own_route(request.method, request.path):
            self._routes.check("OPTIONS", request.path)  # which every forwarded path takes
        if request.method != "POST":
            check_upgrade(request)

    def _identify(self, request: HttpRequest) -> Caller:
        try:
            return self._keys.identify(request.headers)
        except RequestError as error:
            if is_preflight(request.method, request.headers):
                error.message += ". A browser's preflight has none: give the router --cors-origins"
            raise

    def _close_revoked_websockets(self) -> None:
        """Unlike a request, a WebSocket can go on asking."""
        for connection in list(self.server.connections):
            if connection.request and connection.request.is_websocket:
                try:
                    self._keys.identify(connection.request.headers)
                except RequestError:
                    connection.reset()

    async def _forward(self, request: HttpRequest, caller: Caller) -> None:
        scheme = "https" if self._tls else "http"
        trace = self._start_trace(request.headers, request.method, scheme) if self._start_trace else None
        arrival = Arrival(
            request_id(request.headers), request.path[:256], time.monotonic(), caller, trace, takes_two_legs=True
        )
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
            exchange.ending = Ending.of_error(error)
            self._refuse(request, arrival, error)
        exchange.ending.own_fault = error.code == OWN_FAULT

    def _refuse(self, request: HttpRequest, arrival: Arrival, error: RequestError) -> None:
        if self._settings.reply_headers:
            error.headers[REQUEST_ID] = arrival.id
        request.refuse(error)


def _refuse_body(request: HttpRequest) -> None:
    """For a request that needs no key."""
    if has_body(request.headers):
        raise RequestError(f"{request.method} {request.path[:200]} takes no body")
