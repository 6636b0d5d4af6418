"""What the router's and the worker's HTTP servers have in common: JSON, errors, request ids and sockets."""

import asyncio
import codecs
import errno
import ipaddress
import json
import os
import re
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from yarl import URL

from ..protocol.errors import RequestError, SetupError
from .json_size import check_json_size

MAX_BODY_BYTES = 64 << 20
DEFAULT_PAGE_BLOCKS = 1000
MAX_PAGE_BLOCKS = 10_000
REQUEST_ID = "x-request-id"
CACHED_TOKENS = "x-warmroute-cached-tokens"

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_BARE_IPV6 = re.compile(r"^(https?://)((?:[0-9a-fA-F]*:){2,7}[0-9a-fA-F]+)(:[0-9]{4,5})$")
_USABLE_ID = re.compile(r"[!-~]{1,128}")
# Where the JSON starts, by encoding. The router edits bodies as bytes, so it can take only these.
_JSON_START = {"utf-8": 0, "utf-8-sig": len(codecs.BOM_UTF8)}


def request_id(headers: Mapping[str, str]) -> str:
    """The caller's own id, if it is fit for a header and a URL."""
    given = headers.get(REQUEST_ID, "")
    return given if _USABLE_ID.fullmatch(given) else os.urandom(16).hex()


def _too_deep() -> RequestError:
    return RequestError("the body's JSON is nested too deeply", code="invalid_json")


def parse_object(body: bytes, too_deep: Callable[[], RequestError] = _too_deep) -> dict[str, Any]:
    encoding = json.detect_encoding(body)
    if encoding not in _JSON_START:
        message = f"the body is not valid JSON: it looks like {encoding.upper()}, and must be UTF-8"
        raise RequestError(message, code="invalid_json")
    try:
        value = msgspec.json.decode(memoryview(body)[_JSON_START[encoding] :])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}", code="invalid_json") from None
    except RecursionError:
        raise too_deep() from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object", code="invalid_json")
    return value


def too_large(limit_bytes: int = MAX_BODY_BYTES) -> RequestError:
    return RequestError(f"the body is over the limit of {limit_bytes} bytes", status=413, code="body_too_large")


async def read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large()
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large() from None
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {error}") from None


async def read_object(request: web.Request) -> dict[str, Any]:
    body = await read_body(request)
    check_json_size(body)
    return parse_object(body)


def query_number(request: web.Request, name: str, default: int, low: int, high: int) -> int:
    text = request.query.get(name, str(default))
    if not (text.isdecimal() and len(text) < 10 and low <= int(text) <= high):
        raise RequestError(f"{name} must be from {low} to {high}", param=name)
    return int(text)


def page_limit(request: web.Request) -> int:
    return query_number(request, "limit", DEFAULT_PAGE_BLOCKS, 1, MAX_PAGE_BLOCKS)


def json_reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value), status=status, headers=headers, content_type="application/json"
    )


def metrics_reply(request: web.Request, registry: CollectorRegistry) -> web.Response:
    """In the format that the scraper asks for, and otherwise in the text format 0.0.4, which all can read."""
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return web.Response(body=encode(registry), headers={"Content-Type": content_type})


def error_reply(error: RequestError, path: str) -> web.Response:
    return web.Response(
        body=error.body(path), status=error.status, headers=error.headers, content_type="application/json"
    )


@web.middleware
async def _json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return error_reply(error, request.path)
    except web.HTTPError as error:
        refusal = RequestError(f"{error.reason}: {request.method} {request.path}", status=error.status)
        return error_reply(refusal, request.path)


def new_app() -> web.Application:
    return web.Application(middlewares=[_json_errors], client_max_size=MAX_BODY_BYTES)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def normalize_url(text: str) -> str:
    """A server's base URL. It adds a missing `http://`, and drops a trailing `/v1`."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.scheme in ("http", "https") and url.host and url.port and not (url.query_string or url.user):
            (url.raw_host or "").encode("idna")  # as the resolver will, where an empty label is no network error
            return str(url).rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise SetupError(f"{text.rpartition('@')[2]!r} is not a server's URL; write it like http://127.0.0.1:8000")


def advertised_url(text: str) -> str:
    """It may lack the brackets of an IPv6 address, since a manifest writes `http://$(POD_IP):8000` for either kind."""
    return normalize_url(_BARE_IPV6.sub(r"\1[\2]\3", text))


def base_url(sock: socket.socket, tls: object = None) -> str:
    return f"{'https' if tls else 'http'}://{join_host_port(*sock.getsockname()[:2])}"


def allow_many_sockets() -> None:
    """macOS has no hard limit, and refuses that as the soft one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 65_536, 10_240):
        with suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Binds at once, so that a taken port is reported before any slow start-up work."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} on {host} is taken: stop what uses it, or choose another {flag}") from None
        raise SetupError(f"cannot listen on {host}:{port} ({error.strerror}): check --host and {flag}") from None


@asynccontextmanager
async def serving(
    app: web.Application, sock: socket.socket, drain_s: float, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Serves until the block ends, then lets running requests finish. A handler is cancelled if its client leaves."""
    timeout_s = max(drain_s / 2, 0.001)  # aiohttp waits this long twice, and takes 0 for no limit
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=timeout_s)
    await runner.setup()
    try:
        await web.SockSite(runner, sock, backlog=4096, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()


def stop_event(before_dying: Callable[[], None] | None = None) -> asyncio.Event:
    """Set by the first SIGINT or SIGTERM. A second of either calls `before_dying`, and ends the process at once."""
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)

    def on_first() -> None:
        stop.set()
        for number in numbers:
            loop.remove_signal_handler(number)
            signal.signal(number, on_second if before_dying else signal.SIG_DFL)

    def on_second(number: int, _: object) -> None:
        assert before_dying is not None
        before_dying()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    for number in numbers:
        loop.add_signal_handler(number, on_first)
    return stop
