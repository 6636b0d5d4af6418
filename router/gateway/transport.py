"""The only code on the request path that opens sockets to workers."""

import io
from collections.abc import Mapping

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ..fleet.control import CONTROL_FAULTS, KEEP_ALIVE_S, describe

CONNECT_TIMEOUT_S = 3.0

_HOP_BY_HOP = frozenset(
    "connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    "upgrade host content-length expect".split()
)


class UpstreamError(Exception):
    """The worker could not be reached, or broke off its reply."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(describe(cause))
        self.unreachable = isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


def end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """The headers that a proxy passes on."""
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if (low := name.lower()) not in _HOP_BY_HOP and low not in named
    )


class Reply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers = end_to_end(response.headers)
        self.content_type = response.content_type
        self._response = response

    async def read(self) -> bytes:
        """Whatever has arrived, as soon as anything has. Empty at the end."""
        try:
            return await self._response.content.readany()
        except CONTROL_FAULTS as error:
            raise UpstreamError(error) from error

    def close(self) -> None:
        """Before the end, this drops the connection, which is how a worker learns to stop."""
        self._response.release()


class Transport:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(self, method: str, url: str, headers: Mapping[str, str], body: bytes) -> Reply:
        try:
            response = await self._session.request(
                method, URL(url, encoded=True), headers=headers, data=_payload(body), allow_redirects=False
            )
        except CONTROL_FAULTS as error:
            raise UpstreamError(error) from error
        return Reply(response)


def _payload(body: bytes) -> bytes | io.BytesIO | None:
    """A large body is written in pieces, so that it does not hold the event loop."""
    return io.BytesIO(body) if len(body) > 1 << 20 else body or None
