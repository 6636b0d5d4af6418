"""Control calls to workers. They use their own connections, so that traffic never delays a health check."""

import ssl
from collections.abc import AsyncGenerator, Mapping

import aiohttp
import msgspec

from worker.net.http import join_host_port
from worker.net.timeouts import running_timeout

CONTROL_FAULTS = (aiohttp.ClientError, OSError, TimeoutError)
KEEP_ALIVE_S = 4.0  # vLLM and SGLang close an idle connection after 5 s
FEED_SILENCE_S = 5.0
MAX_LINE_BYTES = 16 << 20


class RefusedError(Exception):
    """The worker answered with an error."""

    def __init__(self, status: int, body: bytes, otherwise: str | None = None) -> None:
        try:
            fields = msgspec.json.decode(body)
            plain = fields.get("error_message") or fields.get("message")  # as SGLang gives them
            self.message = str(plain or fields["error"]["message"])[:500]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self.message = otherwise or f"HTTP {status}"
        super().__init__(self.message)
        self.status = status


def describe(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientConnectorError) and type(error.os_error) is ConnectionRefusedError:
        return f"nothing listens at {join_host_port(error.host, error.port or 80)}"
    return str(error) or type(error).__name__


def _bearer(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


class Control:
    """The HTTP client for the router's own calls: health checks, feeds, probes, pins and warm-up."""

    def __init__(
        self, admin_token: str | None, api_key: str | None, tls: ssl.SSLContext, may_tokenize: bool = True
    ) -> None:
        self.may_tokenize = may_tokenize  # whether the router may call workers' /tokenize
        self.set_secrets(admin_token, api_key)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=tls),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),  # none: aiohttp's own would count the router's stalls
        )

    def set_secrets(self, admin_token: str | None, api_key: str | None) -> None:
        self.admin_token = admin_token
        self.admin_headers = _bearer(admin_token)
        self.key_headers = _bearer(api_key)

    async def close(self) -> None:
        await self._session.close()

    async def call(
        self, method: str, url: str, *, timeout_s: float, body: object = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """The reply's body. Raises `RefusedError` for any status but 2xx, or one of `CONTROL_FAULTS`."""
        request = self._session.request(
            method,
            url,
            data=None if body is None else msgspec.json.encode(body),
            headers={"Content-Type": "application/json", **self.key_headers, **(headers or {})},
            allow_redirects=False,
        )
        async with running_timeout(timeout_s), request as response:
            reply = await response.read()
        if not 200 <= response.status < 300:
            raise RefusedError(response.status, reply)
        return reply

    async def lines(self, url: str, params: dict[str, str]) -> AsyncGenerator[bytes]:
        """The lines of a streamed reply. It times out after `FEED_SILENCE_S` without a byte."""
        async with running_timeout(FEED_SILENCE_S):
            response = await self._session.get(url, params=params, headers=self.admin_headers, allow_redirects=False)
        async with response:
            rest = b""
            while chunk := await _next_chunk(response):
                *lines, rest = (rest + chunk).split(b"\n")
                if len(rest) > MAX_LINE_BYTES:
                    raise aiohttp.ClientPayloadError(f"a line is over {MAX_LINE_BYTES} bytes")
                for line in lines:
                    yield line


async def _next_chunk(response: aiohttp.ClientResponse) -> bytes:
    async with running_timeout(FEED_SILENCE_S):
        if response.status != 200:
            raise RefusedError(response.status, await response.read())
        return await response.content.readany()
