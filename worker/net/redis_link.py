"""The client for every kind of Redis deployment: a single server, a Sentinel-managed master, or a cluster.

redis-py owns the connections, but not the routing: its Sentinel and Cluster clients retry and fail over silently.
Callers here must fail fast and learn of a failover, since the new master may lack what they wrote. Replies are plain
RESP2.
"""

import asyncio
import logging
import time
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from hiredis import pack_command
from redis.asyncio import Connection, ConnectionPool, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import MovedError, ReadOnlyError, RedisError, ResponseError

from ..protocol.redis_layout import FleetKeys
from .redis_url import Address, parse_redis_url
from .timeouts import running_timeout

log = logging.getLogger("warmroute.redis")

TIMEOUT_S = 1.5  # for one exchange, so a blocking read must ask for much less
REDISCOVER_S = 2.0
REDIS_FAULTS = (RedisError, OSError, TimeoutError)

_EXPIRING = "redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3)) redis.call('PEXPIRE', KEYS[1], ARGV[1])"

Command = tuple[str | bytes | int, ...]
Masters = list[tuple[int, Address]]  # each with the first slot of a range that it serves, in order


class WrongTypeError(RedisError):
    """One key holds another type than the command needs. Redis itself is well."""


def is_wrong_type(reply: object) -> bool:
    return isinstance(reply, ResponseError) and "WRONGTYPE" in str(reply)


def script(source: str, keys: Sequence[str], *arguments: str | bytes | int) -> Command:
    return ("EVAL", source, len(keys), *keys, *arguments)


def expiring(ttl_ms: int, name: str, key: str, *arguments: str | bytes | int) -> Command:
    """A write and its key's expiry as one command, so that no broken connection leaves a key for ever."""
    return script(_EXPIRING, [key], ttl_ms, name, *arguments)


class RedisLink:
    """Sends commands to the master that owns their key, and discovers the masters again after an error.

    It connects on first use, and holds one connection to a server for each call that is waiting on that server.
    """

    def __init__(self, url: str, fleet: str | None = None) -> None:
        self.url = parse_redis_url(url)
        self.url.check_files()
        if self.url.warning:
            log.warning("%s", self.url.warning)
        self.keys = FleetKeys(fleet)
        self.interruptions = 0  # counts errors and failovers, after which a command may reach another copy of the data
        self._pools: dict[tuple[Address, bool], ConnectionPool] = {}
        self._seeds = list(self.url.addresses)
        self._masters: Masters = []
        self._masters_known = False
        self._discovered_s = 0.0
        self._discovery: asyncio.Task[Exception | None] | None = None

    async def call(self, *command: str | bytes | int) -> Any:
        return (await self.batch([command]))[0]

    async def batch(self, commands: Sequence[Command], *, keep_errors: bool = False) -> list[Any]:
        """Commands on one hash tag run in order. With `keep_errors`, one that is refused has its error as its reply."""
        replies = await self._send(commands)
        moved = [number for number, reply in enumerate(replies) if isinstance(reply, MovedError)]
        if moved and self.url.topology == "single":
            raise RedisError(_wrong_mode("cluster"))
        if moved:
            self._masters_known = False
            for number, reply in zip(moved, await self._send([commands[each] for each in moved]), strict=True):
                replies[number] = reply
        for reply in replies:
            if isinstance(reply, ReadOnlyError):  # the name may have passed to another server
                self._masters_known = False
                await asyncio.gather(*(pool.disconnect(inuse_connections=False) for pool in self._pools.values()))
            if isinstance(reply, ResponseError) and not keep_errors:
                raise self.refusal(reply)
        return replies

    def refusal(self, reply: ResponseError) -> RedisError:
        """What to raise for an error that `keep_errors` has kept."""
        kind = WrongTypeError if is_wrong_type(reply) else RedisError
        return kind(self.url.redact(str(reply)))

    async def eviction_policy(self) -> str | None:
        """The `maxmemory-policy` of a master that drops keys when it is full. None also if `INFO` is refused."""
        for address in dict.fromkeys(address for _, address in await self._known_masters()):
            [info] = await self._exchange(address, [("INFO", "memory")])
            lines = info.decode(errors="replace").splitlines() if isinstance(info, bytes) else []
            fields = dict(line.split(":", 1) for line in lines if ":" in line)
            policy = fields.get("maxmemory_policy", "noeviction")
            if policy != "noeviction" and fields.get("maxmemory") != "0":
                return policy
        return None

    async def aclose(self) -> None:
        if self._discovery:
            self._discovery.cancel()
            await asyncio.wait([self._discovery])
        await asyncio.gather(*(pool.disconnect() for pool in self._pools.values()), return_exceptions=True)

    async def _send(self, commands: Sequence[Command]) -> list[Any]:
        masters = await self._known_masters()
        numbers: dict[Address, list[int]] = {}
        for number, command in enumerate(commands):
            numbers.setdefault(_master_of(command, masters), []).append(number)
        replies: list[Any] = [None] * len(commands)
        try:
            for address, own in numbers.items():
                for number, reply in zip(own, await self._exchange(address, [commands[n] for n in own]), strict=True):
                    replies[number] = reply
        except REDIS_FAULTS:
            self.interruptions += 1
            self._masters_known = False
            raise
        return replies

    async def _known_masters(self) -> Masters:
        """Where no Sentinel answers, the last master that they named is still tried."""
        due = self.url.topology != "single" and time.monotonic() - self._discovered_s > REDISCOVER_S
        if (due or not self._masters_known) and (self._discovery is None or self._discovery.done()):
            self._discovery = asyncio.create_task(self._discover())
        if self._discovery and not self._masters_known:
            error = await asyncio.shield(self._discovery)
            if error and (self.url.topology == "single" or not self._masters):
                raise error
            self._masters_known = True
        return self._masters

    async def _discover(self) -> Exception | None:
        error = None
        for address in dict.fromkeys([*self._seeds, *self._cluster_nodes()]):
            try:
                masters = await self._masters_according_to(address)
            except REDIS_FAULTS as fault:
                error = fault
                if address in self._seeds:
                    self._seeds.sort(key=lambda seed: seed == address)  # try it last from now on
            else:
                if self._masters and masters != self._masters:
                    self.interruptions += 1
                self._masters = masters
                error = None
                break
        self._discovered_s = time.monotonic()
        wanted = {*self._seeds, *(address for _, address in self._masters)}
        for key in [key for key in self._pools if key[0] not in wanted]:
            await self._pools.pop(key).disconnect(inuse_connections=False)
        return error

    def _cluster_nodes(self) -> list[Address]:
        return [address for _, address in self._masters] if self.url.topology == "cluster" else []

    async def _masters_according_to(self, address: Address) -> Masters:
        url = self.url
        if url.topology == "single":
            [info] = await self._exchange(address, [("INFO", "server")])
            for mode in ("cluster", "sentinel"):
                if isinstance(info, bytes) and f"_mode:{mode}".encode() in info:
                    raise RedisError(_wrong_mode(mode))
            return [(0, address)]
        sentinel = url.topology == "sentinel"
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", url.service) if sentinel else ("CLUSTER", "SLOTS")
        [reply] = await self._exchange(address, [question], sentinel=sentinel)
        if isinstance(reply, ResponseError):
            raise RedisError(f"{address[0]}:{address[1]} refuses {question[0]}: {url.redact(str(reply))}")
        if not reply:
            raise RedisError(
                f"its Sentinels know no master {url.service!r}" if sentinel else "the cluster has no slots"
            )
        ranges = [(0, reply)] if sentinel else [(each[0], each[2]) for each in reply]
        return sorted((first, ((node[0] or b"").decode() or address[0], int(node[1]))) for first, node in ranges)

    async def _exchange(self, address: Address, commands: Sequence[Command], sentinel: bool = False) -> list[Any]:
        key = address, sentinel
        pool = self._pools.get(key) or self._pools.setdefault(key, self._new_pool(address, sentinel))
        packed = b"".join(map(pack_command, commands))  # type: ignore[arg-type]  # its stub allows only one word
        connection = None
        replies = list[Any]()
        try:
            async with running_timeout(TIMEOUT_S):
                connection = await pool.get_connection()  # type: ignore[no-untyped-call]
                await connection.send_packed_command(packed, check_health=False)
                for _ in commands:
                    try:
                        replies.append(await connection.read_response())
                    except ResponseError as error:
                        replies.append(error)
        except RedisError as error:
            raise RedisError(self.url.redact(str(error) or type(error).__name__)) from None
        finally:
            if connection:
                if len(replies) < len(commands) or self._pools.get(key) is not pool:
                    await connection.disconnect(nowait=True)  # a reply that is still due would go to the next command
                await pool.release(connection)
        return replies

    def _new_pool(self, address: Address, sentinel: bool) -> ConnectionPool:
        host, port = address
        kind: Any = UnixDomainSocketConnection
        if port:
            kind = SSLConnection if self.url.tls else Connection
        return ConnectionPool(
            kind,
            max_connections=1 << 16,
            # redis-py's own time limit sends under `wait_for`, which on Python 3.11 can drop a cancellation.
            socket_timeout=None,
            socket_connect_timeout=None,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            **({"host": host, "port": port} if port else {"path": host}),
            **(self.url.sentinel_options if sentinel else self.url.server_options),
        )


def _master_of(command: Command, masters: Masters) -> Address:
    if len(masters) == 1:
        return masters[0][1]
    slot = key_slot(str(_first_key(command)).encode())
    return masters[bisect_right(masters, slot, key=lambda master: master[0]) - 1][1]


def _first_key(command: Command) -> str | bytes | int:
    if command[0] == "EVAL":
        return command[3]
    if command[0] == "XREAD":
        return command[command.index("STREAMS") + 1]
    return command[1]


def _wrong_mode(mode: str) -> str:
    return f"it runs in {mode} mode, so its URL must start with redis+{mode}://"
