"""The router's decision inside a program, with no proxy."""

import contextlib
import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar, overload

from ._policy import Policy
from ._private import private_module

Body = TypeVar("Body")


class Pick(Generic[Body]):
    """One worker, with the request's load reserved on it. Send `body` with `headers` to `url`, and say how it went."""

    def __init__(self, choice: Any, body: Body) -> None:
        self.url: str = choice.url
        """The worker's URL, with the route's path."""
        self.headers: dict[str, str] = choice.headers
        self.body: Body = body
        """A dict if a dict was given, and bytes if bytes were."""
        self.worker_id: str = choice.leg.worker_id
        self.reason: str = choice.leg.reason
        self.predicted_tokens: int = choice.leg.predicted_tokens
        """How much of the prompt the worker is expected to find in its cache."""
        self.weights_version: str | None = choice.leg.weights_version
        """As the last update of the model's weights named it."""
        self._choice = choice

    def first_token(self) -> None:
        """Call it at a stream's first output, so that the router knows the prefill to be over."""
        self._choice.first_token()

    def finish(
        self,
        status: int = 200,
        usage: object = None,
        *,
        error: BaseException | str | None = None,
        stored_id: str | None = None,
    ) -> None:
        """Give the reply's `status` and its `usage`, as a dict or an SDK's object; or `error`, if no whole reply came.

        `stored_id` is the id of a stored response, so that the request which continues it goes to this worker.
        To leave the block without this call is to cancel.
        """
        dump = getattr(usage, "model_dump", None)
        fields = dump() if dump else usage
        if not isinstance(fields, Mapping | None):
            raise TypeError(f"usage must be a dict or an SDK's usage object, not {type(usage).__name__}")
        self._choice.finish(status, fields, error, stored_id)


class Router:
    """Follows a fleet and picks a worker for each request, as `warmroute router` does. It opens no port.

    `model` is a hub name or a folder, for the tokenizer and chat template. `policy` is a name, MODULE:CLASS, a
    subclass of `Policy` or an instance of one. The other arguments are those of the flags with the same names.
    """

    def __init__(
        self,
        worker_urls: Sequence[str] | None = None,
        *,
        model: str | os.PathLike[str] | None = None,
        redis_url: str | None = None,
        policy: str | Policy | type[Policy] | None = None,
        fleet: str | None = None,
        revision: str | None = None,
        chat_template: str | None = None,
        tokenizer: Literal["auto", "local", "engine"] | None = None,
        feed_port: int | None = None,
        worker_api_key: str | None = None,
        worker_admin_token: str | None = None,
        worker_ca: str | None = None,
        queue_size: int | None = None,
        queue_timeout_s: float | None = None,
    ) -> None:
        options = {
            "worker_urls": [worker_urls] if isinstance(worker_urls, str) else list(worker_urls or ()) or None,
            "model": model,
            "redis_url": redis_url,
            "policy": policy,
            "fleet": fleet,
            "revision": revision,
            "chat_template": chat_template,
            "tokenizer": tokenizer,
            "feed_port": feed_port,
            "worker_api_key": worker_api_key,
            "worker_admin_token": worker_admin_token,
            "worker_ca": worker_ca,
            "queue_size": queue_size,
            "queue_timeout_s": queue_timeout_s,
        }
        self._router = private_module("router.library").EmbeddedRouter(None, options)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, policy: str | Policy | type[Policy] | None = None) -> Self:
        """From a fleet file, which it reads again when that changes."""
        router = cls.__new__(cls)
        router._router = private_module("router.library").EmbeddedRouter(Path(path), {"policy": policy})
        return router

    async def __aenter__(self) -> Self:
        """Returns once every worker has had its first health check."""
        await self._router.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._router.stop()

    @overload
    def pick(
        self, body: bytes, *, path: str | None = None, headers: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[Pick[bytes]]: ...

    @overload
    def pick(
        self, body: Mapping[str, Any], *, path: str | None = None, headers: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[Pick[dict[str, Any]]]: ...

    def pick(
        self, body: bytes | Mapping[str, Any], *, path: str | None = None, headers: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[Pick[Any]]:
        """Entering it may wait in the queue, and raises `RequestError` where the router would refuse.

        `path` is the route, such as `/v1/messages`; by default it follows from the body's fields.
        """
        return self._pick(body, path, headers or {})

    def updating_weights(
        self, version: str, *, model: str | None = None, timeout_s: float = 600.0
    ) -> AbstractAsyncContextManager[None]:
        """Inside the block, no worker runs a request, and new picks wait. Load the engines' weights there.

        A clean exit empties the caches, and lets the picks go on. After an exception they go on waiting, since the
        engines may differ, until a later block ends cleanly. Raises `RequestError`, which names an engine that failed.
        """
        context: AbstractAsyncContextManager[None] = self._router.updating_weights(version, model, timeout_s)
        return context

    @contextlib.asynccontextmanager
    async def _pick(
        self, body: bytes | Mapping[str, Any], path: str | None, headers: Mapping[str, str]
    ) -> AsyncIterator[Pick[Any]]:
        if not isinstance(body, bytes | Mapping):
            raise TypeError(f"the body must be a dict or bytes, not {type(body).__name__}")
        encoded = body if isinstance(body, bytes) else private_module("router.library").encode_body(body)
        async with self._router.choose(encoded, path, headers) as choice:
            if isinstance(body, bytes):
                yield Pick(choice, choice.body)
            else:
                yield Pick(choice, dict(body) if choice.body is encoded else json.loads(choice.body))
