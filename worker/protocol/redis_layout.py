"""Where things are in Redis, and how both sides connect to it."""

import asyncio
from typing import Any
from urllib.parse import quote, urlsplit

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError, RedisError

from .errors import SetupError
from .feed import FEED_VERSION

PREFIX = f"warmroute:v{FEED_VERSION}"
FEEDS_KEY = f"{PREFIX}:feeds"  # a set of feed names, for discovery
TIMEOUT_S = 1.5
REDIS_FAULTS = (RedisError, OSError, TimeoutError)


def feed_name(worker_id: str, rank: int = 0) -> str:
    """Quoting keeps an id's braces and colons from changing the key's hash tag or structure."""
    return f"{quote(worker_id, safe='')}/{rank}"


class FeedKeys:
    """One worker's keys. They share a hash tag, so one script may change them all."""

    def __init__(self, name: str) -> None:
        base = f"{PREFIX}:{{{name}}}"
        self.lease = f"{base}:lease"  # hash: epoch, seq, status
        self.blocks = f"{base}:blocks"  # set: reachable on any tier
        self.host = f"{base}:host"  # set: those of `blocks` that need the host tier
        self.changes = f"{base}:changes"  # stream: entry <seq>-0 holds change <seq>
        self._base = base

    def staging(self, epoch: str) -> tuple[str, str]:
        return f"{self._base}:staging:{epoch}:blocks", f"{self._base}:staging:{epoch}:host"


def connect(url: str) -> Redis:
    """A client that connects on first use and fails fast: its callers have their own fallback and retry."""
    try:
        client: Redis = Redis.from_url(
            url,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            max_connections=1 << 16,
        )
    except ValueError:
        raise SetupError("--redis-url must look like redis://HOST:PORT, rediss://HOST:PORT or unix://PATH") from None
    client.connection_pool.connection_class = _cancellable(client.connection_pool.connection_class)
    return client


def _cancellable(base: Any) -> Any:
    """redis-py sends under `asyncio.wait_for`, which on Python 3.11 drops a cancellation that comes as the write ends.

    A loop around it would then outlive its server, and keep the process from stopping.
    """

    async def send_packed_command(self: object, *args: Any, **options: Any) -> None:
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        await base.send_packed_command(self, *args, **options)
        if task.cancelling() > cancellations:
            await base.disconnect(self, nowait=True)  # its reply would go to the next command
            raise asyncio.CancelledError

    return type(base.__name__, (base,), {"send_packed_command": send_packed_command})


async def check_topology(redis: Redis) -> None:
    """Raises for a server that would otherwise fail command by command, without saying why."""
    try:
        mode = (await redis.info("server")).get("redis_mode")
    except NoPermissionError:
        return
    if mode in ("cluster", "sentinel"):
        raise RedisError(f"it runs in {mode} mode, and only a single server is supported")


def display_url(url: str) -> str:
    """The URL without its password."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
