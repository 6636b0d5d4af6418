"""Reads all workers' sets and changes from Redis, over a few connections and with one blocking read."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from redis.exceptions import ResponseError

from worker.net.redis_link import REDIS_FAULTS, Command, RedisLink, script
from worker.protocol.feed import Change, FeedError, decode_message
from worker.protocol.redis_layout import FeedKeys

from ...scheduling.index import BlockIndex, FeedGapError

SCAN_BLOCKS = 4096
LOADS_AT_ONCE = 3
READ_FEEDS, READ_CHANGES, READ_RINGS = 64, 16, 1024
TURN_BYTES = 96 << 10  # of changes, applied before other tasks get a turn
WAIT_MS = 500
RETRY_S = 0.5

_HEAD = """
local lease = redis.call('HMGET', KEYS[1], 'epoch', 'seq')
return {lease[1], lease[2], redis.call('SCARD', KEYS[2]), redis.call('SCARD', KEYS[3])}
"""


class Tail:
    """One index's place in its stream. `apply` may raise FeedError, which ends it."""

    def __init__(self, key: str, index: BlockIndex, apply: Callable[[Change], None]) -> None:
        self.key = key
        self.index = index
        self.apply = apply
        self.error: Exception | None = None
        self.open = True
        self.wanted_seq: int | None = None  # while it is waited for; None while the wait is for the next leases
        self._waiter: asyncio.Future[None] | None = None

    async def wait(self, seq: int | None = None) -> None:
        """Raises as soon as it fails."""
        if not self.error:
            self.wanted_seq, self._waiter = seq, asyncio.get_running_loop().create_future()
            await self._waiter
        if self.error:
            raise self.error

    def wake(self, error: Exception | None = None) -> None:
        if error:
            self.error, self.open = error, False
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class RedisFeeds:
    """The bell only makes it quick: a change whose ring is lost is read once the lease shows its number."""

    def __init__(self, redis: RedisLink) -> None:
        self._redis = redis
        self._tails: dict[bytes, list[Tail]] = {}
        self._due: dict[Tail, None] = {}
        self._rung = asyncio.Event()
        self._loads = asyncio.Semaphore(LOADS_AT_ONCE)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            while await self._rung.wait():
                self._rung.clear()
                while self._due:
                    await self._read(list(islice(self._due, READ_FEEDS)))

    async def load(self, name: str, epoch: str, wanted: Callable[[], bool]) -> BlockIndex | None:
        """None if it is no longer wanted when its turn comes, or when it has been read."""
        async with self._loads:
            index = await load_index(self._redis, self._redis.keys.feed(name), epoch) if wanted() else None
        return index if wanted() else None

    @contextlib.contextmanager
    def tailing(self, name: str, index: BlockIndex, apply: Callable[[Change], None]) -> Iterator[Tail]:
        tail = Tail(self._redis.keys.feed(name).changes, index, apply)
        tails = self._tails.setdefault(name.encode(), [])
        tails.append(tail)
        self._ring(tail)
        try:
            yield tail
        finally:
            tail.open = False
            tails.remove(tail)
            if not tails:
                del self._tails[name.encode()]

    async def reach(self, tail: Tail, seq: int) -> None:
        """Returns once the tail has change `seq`, which Redis is known to have had."""
        if tail.index.seq < seq:
            self._ring(tail)
            await tail.wait(seq)
        if tail.index.seq < seq:
            raise FeedGapError(f"the changes after {tail.index.seq} are gone")

    async def wake_all(self) -> None:
        """A few at a time, so that a large fleet holds up no request."""
        for number, tail in enumerate([tail for tails in self._tails.values() for tail in tails], 1):
            if tail.wanted_seq is None:
                tail.wake()
            if not number % READ_FEEDS:
                await asyncio.sleep(0)

    def _ring(self, tail: Tail) -> None:
        self._due[tail] = None
        self._rung.set()

    async def _listen(self) -> None:
        after, interruptions = b"0-0", self._redis.interruptions
        while True:
            if interruptions != self._redis.interruptions:  # another server numbers by another clock
                after, interruptions = b"0-0", self._redis.interruptions
            try:
                reply = await self._redis.call(
                    "XREAD", "COUNT", READ_RINGS, "BLOCK", WAIT_MS, "STREAMS", self._redis.keys.bell, after
                )
            except REDIS_FAULTS:  # the leases report it
                await asyncio.sleep(RETRY_S)
                continue
            for number, fields in _entries(reply):
                after = number
                for tail in self._tails.get(fields[1], ()):
                    self._ring(tail)

    async def _read(self, due: list[Tail]) -> None:
        for tail in due:
            del self._due[tail]
        tails = [tail for tail in due if tail.open]
        try:
            commands = [_after(tail.key, tail.index.seq, READ_CHANGES) for tail in tails]
            replies = await self._redis.batch(commands, keep_errors=True)
        except REDIS_FAULTS as error:
            for tail in (*tails, *self._due):
                tail.wake(error)
            return
        spent = 0
        for tail, reply in zip(tails, replies, strict=True):
            before = tail.index.seq
            try:
                for change in _changes(reply):
                    if not tail.open:
                        break
                    tail.apply(change)
                    spent += 256 + len(change.device) + len(change.host) + len(change.gone)
                    if spent > TURN_BYTES:
                        spent = 0
                        await asyncio.sleep(0)
            except FeedError as error:
                tail.wake(error)
            if tail.index.seq - before == READ_CHANGES:
                self._ring(tail)
            if tail.wanted_seq is not None and (tail not in self._due or tail.index.seq >= tail.wanted_seq):
                tail.wake()


async def load_index(redis: RedisLink, keys: FeedKeys, epoch: str) -> BlockIndex:
    """Notes the number, scans the sets while they change, then replays the changes from that number."""
    index = BlockIndex(epoch, (await _head(redis, keys, epoch))[0])
    interruptions = redis.interruptions
    for key in (keys.blocks, keys.host):
        cursor = None
        while cursor != b"0":
            cursor, members = await redis.call("SSCAN", key, cursor or 0, "COUNT", SCAN_BLOCKS)
            packed = b"".join(members)
            if len(packed) != 8 * len(members):
                raise FeedError(f"{key} holds something other than block hashes")
            index.place(*((b"", packed) if key == keys.host else (packed, b"")))
    seq, blocks, host_blocks = await _head(redis, keys, epoch)
    if redis.interruptions != interruptions:
        raise FeedGapError("Redis was interrupted while the sets were read")
    while (before := index.seq) < seq:
        for change in _changes(await redis.call(*_after(keys.changes, before, min(READ_CHANGES, seq - before)))):
            index.apply(change)
            await asyncio.sleep(0)
        if index.seq == before:
            raise FeedGapError(f"the changes after {before} are gone")
    if (index.seq, index.blocks, index.host_blocks) != (seq, blocks, host_blocks):
        raise FeedGapError("the sets were replaced while they were read")
    return index


def _after(key: str, seq: int, count: int) -> Command:
    return "XREAD", "COUNT", count, "STREAMS", key, f"{seq}-0"


def _entries(reply: Any) -> list[tuple[bytes, list[bytes]]]:
    return reply[0][1] if reply else []


def _changes(reply: Any) -> Iterator[Change]:
    if isinstance(reply, ResponseError):
        raise FeedError(f"its changes cannot be read: {reply}")
    for _, fields in _entries(reply):
        if b"change" in (names := fields[::2]):
            message = decode_message(fields[2 * names.index(b"change") + 1])
            if isinstance(message, Change):
                yield message


async def _head(redis: RedisLink, keys: FeedKeys, epoch: str) -> tuple[int, int, int]:
    holder, seq, blocks, host_blocks = await redis.call(*script(_HEAD, [keys.lease, keys.blocks, keys.host]))
    if holder != epoch.encode() or not seq or not seq.isdigit():
        raise FeedGapError("the lease has changed hands")
    return int(seq), blocks, host_blocks
