"""One request that Envoy carries: its key and route are checked, it is placed, and its reply is judged."""

import asyncio
import ipaddress
import logging
import socket
import time

import msgspec
from msgspec import Struct
from yarl import URL

from worker.net.http import CACHED_TOKENS, REQUEST_ID, join_host_port, request_id, too_large
from worker.protocol.errors import RequestError, own_fault

from ..dispatch.contract import Arrival, Ending, Facts
from ..dispatch.live import LiveAttempt, LiveDispatcher, LiveRequest
from ..prompts.preprocessor import Prepared, Preprocessor, credentials_of
from ..proxy.front_end import FleetStatus, ProxySettings
from ..proxy.http.headers import Headers
from ..proxy.keys import KeyRing
from ..proxy.own_routes import PROBES, is_own_route, own_answer
from ..proxy.reply_headers import edit_reply_headers, retry_after_s
from ..proxy.routes import AllowedRoutes
from ..proxy.worker_bodies import worker_body
from ..proxy.worker_headers import worker_headers
from ..scheduling.tenants import ANYONE
from .channel import DESTINATION, Channel, ClosedError
from .reply_reader import ReplyReader

log = logging.getLogger("warmroute.gateway")


class Rules(Struct):
    """What follows from one `ProxySettings`."""

    settings: ProxySettings
    keys: KeyRing
    routes: AllowedRoutes

    @classmethod
    def of(cls, settings: ProxySettings) -> "Rules":
        return cls(settings, KeyRing(settings.access), AllowedRoutes(settings.extra_paths))


class Picker:
    """Places Envoy's requests with the same dispatcher, keys and limits as the inference port's."""

    def __init__(self, dispatcher: LiveDispatcher, status: FleetStatus, preprocessor: Preprocessor) -> None:
        self.dispatcher = dispatcher
        self.status = status
        self.preprocessor = preprocessor
        self.held_bytes = 0
        self.rules: Rules

    def configure(self, settings: ProxySettings) -> None:
        self.rules = Rules.of(settings)

    async def process(self, channel: Channel) -> None:
        try:
            await _Picking(self, channel, await channel.read_headers("request")).run()
        except ClosedError:
            pass
        finally:
            channel.close()


class _Picking:
    """It has one attempt: once Envoy has the destination, the picker can send the request nowhere else."""

    def __init__(self, picker: Picker, channel: Channel, headers: Headers) -> None:
        self._picker = picker
        self._rules = picker.rules
        self._channel = channel
        self._method = headers.get(":method", "")
        self._target = headers.get(":path", "")
        self._headers = Headers((name, value) for name, value in headers.items() if not name.startswith(":"))
        self._arrival = Arrival(request_id(headers), self._target.partition("?")[0], time.monotonic())
        self._ending = Ending()
        self._held_bytes = 0
        self._is_sent = False

    async def run(self) -> None:
        opened = None
        try:
            if await self._screen():
                opened = self._picker.dispatcher.open_now(self._arrival)
                await self._forward(opened)
        except RequestError as error:
            await self._refuse(error)
        except ClosedError:
            raise
        except Exception:
            log.exception("request %s met a fault in the router", self._arrival.id)
            await self._refuse(own_fault())
            self._ending.own_fault = True
        finally:
            self._release_body()
            if opened:
                opened.close(self._ending)

    async def _screen(self) -> bool:
        """False for a request that the router has answered itself."""
        arrival, picker, path = self._arrival, self._picker, self._arrival.path
        self._channel.check_modes()
        is_own = is_own_route(self._method, path)
        if not is_own:
            self._rules.routes.check(self._method, path)
        arrival.caller = ANYONE if is_own and path in PROBES else self._rules.keys.identify(self._headers)
        if is_own:
            document = await own_answer(path, arrival.caller, picker.status, picker.preprocessor.catalog)
            await self._channel.answer(200, {}, msgspec.json.encode(document))
            return False
        if self._headers.get("upgrade", "").lower() == "websocket":
            raise RequestError(
                "a WebSocket cannot pass an endpoint picker: use the router's inference port", status=501
            )
        arrival.endpoints = self._channel.subset()
        return True

    async def _forward(self, opened: LiveRequest) -> None:
        channel, arrival = self._channel, self._arrival
        has_body = not channel.ended
        body = await self._read_body()
        prepared = await self._picker.preprocessor.prepare(
            self._method, arrival.path, self._headers, body, arrival.caller
        )
        attempt = await channel.unless_closed(opened.next(prepared.request))
        facts = Facts()
        try:
            await self._send(attempt, prepared, body if has_body else None)
            del body
            prepared.edited_body = None
            self._release_body()
            await self._follow_reply(attempt, prepared, facts)
        except (ClosedError, asyncio.CancelledError):
            facts.client_left = self._ending.outcome == "cancelled"
            raise
        except Exception:
            facts.own_fault = True
            raise
        finally:
            attempt.end(facts)

    async def _read_body(self) -> bytes:
        limits, picker = self._rules.settings.rules.limits, self._picker
        chunks = []
        while not self._channel.ended:
            chunks.append(await self._channel.read_chunk("request"))
            self._held_bytes += len(chunks[-1])
            picker.held_bytes += len(chunks[-1])
            if self._held_bytes > limits.max_body_bytes:
                raise too_large(limits.max_body_bytes)
            if picker.held_bytes > limits.max_held_bytes:
                message = f"the router is at its limit of {limits.max_held_bytes} bytes of bodies"
                raise RequestError(message, status=503, code="router_full", headers={"Retry-After": "1"})
        return b"".join(chunks)

    def _release_body(self) -> None:
        self._picker.held_bytes -= self._held_bytes
        self._held_bytes = 0

    async def _send(self, attempt: LiveAttempt, prepared: Prepared, body: bytes | None) -> None:
        [leg] = attempt.legs
        if attempt.wants_body:
            attempt.show_body(prepared.edited_body or body or b"", credentials_of(self._headers, self._arrival.caller))
        url = URL(leg.url)
        headers = worker_headers(self._headers, self._arrival, prepared, leg, self._rules.settings.worker_api_key)
        headers[DESTINATION] = destination = await _endpoint_of(url)
        if url.raw_path != "/":
            headers[":path"] = url.raw_path + self._target
        before = self._headers.copy()
        before.popall("Content-Length", None)  # Envoy drops it in this mode, so it is set again even if it is the same
        if body is not None:
            limit_bytes = self._rules.settings.rules.limits.max_body_bytes
            body = worker_body(self._headers, body, prepared, leg, headers, limit_bytes)
            headers["Content-Length"] = str(len(body))
        self._is_sent = True
        await self._channel.send_headers("request", before, headers, destination)
        if body is not None:
            await self._channel.send_body("request", body)

    async def _follow_reply(self, attempt: LiveAttempt, prepared: Prepared, facts: Facts) -> None:
        channel, arrival = self._channel, self._arrival
        before = await channel.read_headers("response")
        if served := channel.served_endpoint():
            attempt.served_by(served)
        facts.status = status = self._ending.status = int(before[":status"])
        facts.retry_after_s = retry_after_s(before)
        facts.paced = False  # a slow client holds the reply back, and the picker cannot tell
        if before.get(CACHED_TOKENS, "").isdecimal():
            facts.usage.cached_tokens = int(before[CACHED_TOKENS])
        headers = before.copy()
        edit_reply_headers(headers, status, attempt.legs, arrival, prepared, self._rules.settings.reply_headers)
        reader = ReplyReader(arrival.path, prepared, before, attempt, facts) if status < 300 else None
        if channel.ended:
            self._finish(reader, facts)
        await channel.send_headers("response", before, headers)
        try:
            while not channel.ended:
                data = await channel.read_chunk("response")
                if reader:
                    data = reader.feed(data)
                if channel.ended:
                    data += self._finish(reader, facts)
                await channel.send_body("response", data)
        finally:
            if reader:
                facts.usage.output_tokens = facts.usage.output_tokens or reader.events
                if reader.is_complete:
                    self._ending.outcome = "served"

    def _finish(self, reader: ReplyReader | None, facts: Facts) -> bytes:
        rest = reader.finish() if reader else b""
        self._ending = Ending.of_status(facts.status or 500)
        if reader and facts.breakage:
            self._ending.outcome = "broken" if reader.has_output else "failed"
        return rest

    async def _refuse(self, error: RequestError) -> None:
        self._ending = Ending("broken", self._ending.status) if self._is_sent else Ending.of_error(error)
        if self._rules.settings.reply_headers:
            error.headers[REQUEST_ID] = self._arrival.id
        await self._channel.answer(error.status, error.headers, error.body(self._arrival.path))


async def _endpoint_of(url: URL) -> str:
    """Envoy takes only an IP address."""
    host, port = url.host or "", url.port or 0
    try:
        ipaddress.ip_address(host)
    except ValueError:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except OSError:
            raise RequestError("the worker's name cannot be looked up", status=502, code="worker_failed") from None
        host = str(min(found)[4][0])  # IPv4 first
    return join_host_port(host, port)
