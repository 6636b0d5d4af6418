"""Finds workers by following a Kubernetes service's EndpointSlices: list, watch, and list again after any break."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator

import httpx
import msgspec
from msgspec import Struct

from worker.protocol.errors import SetupError

from ...config.schema import KubernetesSource
from .endpoint_slices import EndpointSlice, merge_slices
from .endpoints import Report
from .kubernetes_access import Access, find_access
from .reporting import ChangesOnly

log = logging.getLogger("warmroute.fleet")

CONNECT_TIMEOUT_S = 3.0
LIST_TIMEOUT_S = 15.0
WATCH_S = 30  # the server ends each watch after this long
WATCH_GRACE_S = 5.0  # so one that outlasts that by this much is dead
MIN_BACKOFF_S = 0.25
MAX_BACKOFF_S = 5.0
MAX_RETRY_AFTER_S = 300
PAGE_SLICES = 100
MAX_MESSAGE_BYTES = 64 << 20


class _PageMetadata(Struct, rename="camel"):
    resource_version: str
    next: str | None = msgspec.field(default=None, name="continue")


class _Page(Struct):
    metadata: _PageMetadata
    items: list[EndpointSlice] | None


class _Event(Struct):
    type: str
    object: msgspec.Raw


class _Details(Struct, rename="camel"):
    retry_after_seconds: int = 0


class _Status(Struct):
    code: int = 0
    message: str = ""
    details: _Details | None = None


class _GoneError(Exception):
    """The server no longer has the version that was asked for."""


async def watch_kubernetes(spec: KubernetesSource, report: Report) -> None:
    """Reports the service's workers whenever they change, until cancelled."""
    await _Watcher(spec, ChangesOnly(report)).run()


class _Watcher:
    """Holds one service's slices, and the resource version to watch from."""

    def __init__(self, spec: KubernetesSource, report: Report) -> None:
        self._spec = spec
        self._report = report
        self._slices: dict[str, EndpointSlice] = {}
        self._version = ""
        self._problem: str | None = None  # stands until a watch opens, since a role may allow only `list`
        self._retry_after_s = 0  # what the server's last refusal asked for

    async def run(self) -> None:
        backoff_s = MIN_BACKOFF_S
        while True:
            started_s = time.monotonic()
            try:
                await self._follow(await asyncio.to_thread(find_access, self._spec))
            except _GoneError:
                pass
            except Exception as error:
                self._problem = _describe(error)
                self._report(None, self._problem)
            if time.monotonic() - started_s > MAX_BACKOFF_S:
                backoff_s = MIN_BACKOFF_S
            jittered_s = backoff_s * random.uniform(0.5, 1)  # so that routers retry apart
            await asyncio.sleep(self._retry_after_s + jittered_s)
            self._retry_after_s = 0
            backoff_s = min(backoff_s * 2, MAX_BACKOFF_S)

    async def _follow(self, access: Access) -> None:
        timeout = httpx.Timeout(None, connect=CONNECT_TIMEOUT_S)
        async with httpx.AsyncClient(verify=access.tls, trust_env=False, timeout=timeout) as client:
            async with asyncio.timeout(LIST_TIMEOUT_S):
                await self._list(client, access)
            while True:
                started_s = time.monotonic()
                async with asyncio.timeout(WATCH_S + WATCH_GRACE_S):
                    await self._watch(client, access)
                if time.monotonic() - started_s < WATCH_S / 2:  # cut short, by a proxy or a server that is stopping
                    return

    async def _list(self, client: httpx.AsyncClient, access: Access) -> None:
        slices: dict[str, EndpointSlice] = {}
        query: dict[str, str | int] = {"limit": PAGE_SLICES}
        while True:
            async with self._get(client, access, query) as response:
                page = msgspec.json.decode(await _body(response), type=_Page)
            slices |= {part.metadata.name: part for part in page.items or ()}
            if not page.metadata.next:
                break
            query["continue"] = page.metadata.next
        self._slices = slices
        self._version = page.metadata.resource_version
        self._publish(access)

    async def _watch(self, client: httpx.AsyncClient, access: Access) -> None:
        query: dict[str, str | int] = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": WATCH_S}
        async with self._get(client, access, query | {"resourceVersion": self._version}) as response:
            self._problem = None
            self._publish(access)
            pending = b""
            async for chunk in response.aiter_bytes():
                *lines, pending = (pending + chunk).split(b"\n")
                for line in filter(bytes.strip, lines):
                    self._apply(msgspec.json.decode(line, type=_Event), access)
                _check_size(len(pending))
                if lines:
                    self._publish(access)

    def _apply(self, event: _Event, access: Access) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=_Status)
            self._note_retry_after(status, "")
            raise self._refusal(status, access)
        part = msgspec.json.decode(event.object, type=EndpointSlice)
        self._version = part.metadata.resource_version or self._version
        if event.type == "DELETED":
            self._slices.pop(part.metadata.name, None)
        elif event.type in ("ADDED", "MODIFIED"):
            self._slices[part.metadata.name] = part

    def _publish(self, access: Access) -> None:
        workers, problem = merge_slices(self._slices.values(), self._spec, access.family)
        if not workers and not problem:
            service = f"the service {access.namespace}/{self._spec.service}"
            problem = (
                f"{service} has no endpoints" if self._slices else f"{service} has no EndpointSlices; does it exist?"
            )
        self._report(workers, self._problem or problem)

    @contextlib.asynccontextmanager
    async def _get(
        self, client: httpx.AsyncClient, access: Access, query: dict[str, str | int]
    ) -> AsyncIterator[httpx.Response]:
        url = f"{access.api_url}/apis/discovery.k8s.io/v1/namespaces/{access.namespace}/endpointslices"
        query = query | {"labelSelector": f"kubernetes.io/service-name={self._spec.service}"}
        headers = await asyncio.to_thread(access.headers)  # the kubelet replaces the token before it expires
        async with client.stream("GET", url, params=query, headers=headers) as response:
            if response.status_code != 200:
                status = _Status()
                with contextlib.suppress(ValueError, msgspec.DecodeError):
                    status = msgspec.json.decode(await _body(response), type=_Status)
                self._note_retry_after(status, response.headers.get("Retry-After", ""))
                raise self._refusal(_Status(response.status_code, status.message), access)
            yield response

    def _note_retry_after(self, status: _Status, header: str) -> None:
        """The API server gives whole seconds: in the header, or within a watch in the status."""
        asked_s = status.details.retry_after_seconds if status.details else 0
        with contextlib.suppress(ValueError):
            asked_s = int(header)
        self._retry_after_s = max(0, min(asked_s, MAX_RETRY_AFTER_S))

    def _refusal(self, status: _Status, access: Access) -> Exception:
        if status.code == 410:
            return _GoneError()
        if status.code == 401:
            cause = f"refused the token in {access.token_file}" if access.token_file else "needs a `token_file`"
            return SetupError(f"the Kubernetes API {cause} (401)")
        if status.code == 403:
            return SetupError(
                "the Kubernetes API refused the router (403): its service account needs a Role with the verbs list and "
                f"watch on endpointslices, in the group discovery.k8s.io and the namespace {access.namespace}"
            )
        return SetupError(f"the Kubernetes API answered {status.code} {' '.join(status.message[:200].split())}".strip())


async def _body(response: httpx.Response) -> bytearray:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        _check_size(len(body))
    return body


def _check_size(message_bytes: int) -> None:
    if message_bytes > MAX_MESSAGE_BYTES:
        raise SetupError(f"the Kubernetes API sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB")


def _describe(error: Exception) -> str:
    if isinstance(error, SetupError):
        return str(error)
    if isinstance(error, TimeoutError | httpx.TimeoutException):
        return "the Kubernetes API did not answer in time"
    if isinstance(error, httpx.ConnectError):
        hint = "; check `ca_file`" if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
        return f"cannot connect to the Kubernetes API at {error.request.url.netloc.decode()}: {error}{hint}"
    if isinstance(error, httpx.HTTPError | OSError):
        return f"the connection to the Kubernetes API broke: {str(error) or type(error).__name__}"
    if isinstance(error, msgspec.DecodeError | UnicodeDecodeError):
        return f"the Kubernetes API sent something other than EndpointSlices: {error}"
    log.error("following EndpointSlices failed", exc_info=error)
    return f"following EndpointSlices failed: {error!r}"
