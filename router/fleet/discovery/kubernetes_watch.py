"""Follows one collection of Kubernetes objects: list, watch, and list again after any break."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator, Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import httpx
import msgspec
from msgspec import Struct

from worker.protocol.errors import SetupError

from ...config.schema import KubernetesSource
from .endpoint_slices import Metadata
from .kubernetes_access import Access, find_access

log = logging.getLogger("warmroute.fleet")

CONNECT_TIMEOUT_S = 3.0
LIST_TIMEOUT_S = 15.0
WATCH_S = 30  # the server ends each watch after this long
WATCH_GRACE_S = 5.0  # so one that outlasts that by this much is dead
MIN_BACKOFF_S = 0.25
MAX_BACKOFF_S = 5.0
MAX_RETRY_AFTER_S = 300
PAGE_OBJECTS = 100
MAX_MESSAGE_BYTES = 64 << 20


class _Object(Protocol):
    @property
    def metadata(self) -> Metadata: ...


Object = TypeVar("Object", bound=_Object)


class Collection(NamedTuple):
    """A kind of object, and those of that kind to follow."""

    title: str  # in the plural, such as "EndpointSlices"
    group: str  # empty for the core group
    query: dict[str, str]

    @property
    def resource(self) -> str:
        return self.title.lower()


class _PageMetadata(Struct, rename="camel"):
    resource_version: str
    next: str | None = msgspec.field(default=None, name="continue")


class _Page(Struct):
    metadata: _PageMetadata
    items: list[msgspec.Raw] | None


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


class Watch(Generic[Object]):
    """Holds the objects, and the resource version to watch from.

    `publish` is given them after each change, with a fault that has not passed yet. `fail` is given each fault.
    """

    def __init__(
        self,
        spec: KubernetesSource,
        collection: Collection,
        kind: type[Object],
        publish: Callable[[list[Object], Access, str | None], None],
        fail: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._collection = collection
        self._kind = kind
        self._on_change = publish
        self._fail = fail
        self._objects: dict[str, Object] = {}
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
                self._problem = _describe(error, self._collection.title)
                self._fail(self._problem)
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
        objects: list[Object] = []
        query: dict[str, str | int] = {"limit": PAGE_OBJECTS}
        while True:
            async with self._get(client, access, query) as response:
                page = msgspec.json.decode(await _body(response), type=_Page)
            objects += [msgspec.json.decode(item, type=self._kind) for item in page.items or ()]
            if not page.metadata.next:
                break
            query["continue"] = page.metadata.next
        self._objects = {each.metadata.name: each for each in objects}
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
        part = msgspec.json.decode(event.object, type=self._kind)
        self._version = part.metadata.resource_version or self._version
        if event.type == "DELETED":
            self._objects.pop(part.metadata.name, None)
        elif event.type in ("ADDED", "MODIFIED"):
            self._objects[part.metadata.name] = part

    def _publish(self, access: Access) -> None:
        self._on_change(list(self._objects.values()), access, self._problem)

    @contextlib.asynccontextmanager
    async def _get(
        self, client: httpx.AsyncClient, access: Access, query: dict[str, str | int]
    ) -> AsyncIterator[httpx.Response]:
        collection = self._collection
        root = f"apis/{collection.group}/v1" if collection.group else "api/v1"
        url = f"{access.api_url}/{root}/namespaces/{access.namespace}/{collection.resource}"
        query = query | collection.query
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
        collection = self._collection
        if status.code == 404 and collection.group:
            return SetupError(f"the Kubernetes API has no {collection.title} in {collection.group}/v1 (404)")
        if status.code == 403:
            group = f"the group {collection.group}" if collection.group else "the core group"
            return SetupError(
                "the Kubernetes API refused the router (403): its service account needs a Role with the verbs list and "
                f"watch on {collection.resource}, in {group} and the namespace {access.namespace}"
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


def _describe(error: Exception, title: str) -> str:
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
        return f"the Kubernetes API sent something other than {title}: {error}"
    log.error("following %s failed", title, exc_info=error)
    return f"following {title} failed: {error!r}"
