"""Fetches all workers' snapshots and changes from Redis, over a few connections and with one blocking read."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from redis.exceptions import ResponseError

from worker.net.redis_link import REDIS_FAULTS, Command, RedisLink, script
from worker.protocol.feed import Change, FeedError, decode_message, parse_count
from worker.protocol.redis_layout import FeedKeys

from ...scheduling.index import HASH_BYTES, FeedGapError
from .sync import FeedSync, SnapshotTotals

SCAN_BLOCKS = 4096
LOADS_AT_ONCE = 3
READ_FEEDS = 64
READ_CHANGES = 16  # of one feed in one round trip, at first
READ_GROWTH = 8
MAX_READ_CHANGES = 1024
READ_BYTES = 256 << 10  # of one feed, which a larger page should not exceed
READ_NOTIFICATIONS = 1024
TURN_BYTES = 96 << 10  # of changes, applied before other tasks get a turn
CHANGE_OVERHEAD_BYTES = 256  # what an empty change counts for
WAIT_MS = 500
RETRY_S = 0.5

_TOTALS = """
local lease = redis.call('HMGET', KEYS[1], 'epoch', 'seq', 'sizes')
return {lease[1], lease[2], lease[3], redis.call('SCARD', KEYS[2]), redis.call('SCARD', KEYS[3])}
"""


class Tail:
    """A subscription to one worker's stream of changes. The reader passes them to `sync`, and a fault ends it."""

    def __init__(self, key: str, sync: FeedSync) -> None:
        self.key = key
        self.sync = sync
        self.open = True
        self.page = READ_CHANGES  # how many changes to ask for
        self.is_catching_up = False  # whether its last wait was for changes, and not for the next poll of the leases
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def wait_for_changes(self) -> None:
        self.is_catching_up = True
        await self._wait()

    async def wait_for_leases(self) -> None:
        self.is_catching_up = False
        await self._wait()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def fail(self, error: Exception) -> None:
        """The present wait, or else the next, raises `error`."""
        self._error = error
        self.open = False
        self.wake()

    async def _wait(self) -> None:
        if not self._error:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error:
            raise self._error


class RedisReader:
    """Reads for every `RedisSource` of a router.

    It blocks on one notification stream, which names the feeds that changed, and then reads those in batches. If a
    notification is lost, the change is read when the worker's lease shows its number.
    """

    def __init__(self, redis: RedisLink) -> None:
        self._redis = redis
        self._tails: dict[bytes, list[Tail]] = {}  # by feed name
        self._due: dict[Tail, None] = {}  # those that may have changes to read, in order
        self._any_due = asyncio.Event()
        self._loads = asyncio.Semaphore(LOADS_AT_ONCE)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            while True:
                await self._any_due.wait()
                self._any_due.clear()
                while self._due:
                    await self._read(list(islice(self._due, READ_FEEDS)))

    async def load(self, name: str, epoch: str, sync: FeedSync, is_wanted: Callable[[], bool]) -> None:
        """Gives `sync` a snapshot, unless it is no longer wanted when its turn comes or when it has been read."""
        async with self._loads:
            if not is_wanted():
                return
            totals = await read_snapshot(self._redis, self._redis.keys.feed(name), epoch, sync)
        if is_wanted():
            sync.finish_snapshot(totals)

    @contextlib.contextmanager
    def tailing(self, name: str, sync: FeedSync) -> Iterator[Tail]:
        tail = Tail(self._redis.keys.feed(name).changes, sync)
        tails = self._tails.setdefault(name.encode(), [])
        tails.append(tail)
        self._schedule(tail)
        try:
            yield tail
        finally:
            tail.open = False
            tails.remove(tail)
            if not tails:
                del self._tails[name.encode()]

    async def catch_up(self, tail: Tail) -> None:
        """Returns once the tail has the changes that it expects, or all that Redis has."""
        if tail.sync.is_behind:
            self._schedule(tail)
            await tail.wait_for_changes()

    async def note_leases_polled(self) -> None:
        """Wakes the tails that wait for that, a few at a time, so that a large fleet holds up no request."""
        all_tails = [tail for tails in self._tails.values() for tail in tails]
        for number, tail in enumerate(all_tails, 1):
            if not tail.is_catching_up:
                tail.wake()
            if number % READ_FEEDS == 0:
                await asyncio.sleep(0)

    def _schedule(self, tail: Tail) -> None:
        self._due[tail] = None
        self._any_due.set()

    async def _listen(self) -> None:
        last_id = b"0-0"
        interruptions = self._redis.interruptions
        while True:
            if interruptions != self._redis.interruptions:  # after a failover, ids come from another server's clock
                last_id = b"0-0"
                interruptions = self._redis.interruptions
            try:
                reply = await self._redis.call(
                    "XREAD", "COUNT", READ_NOTIFICATIONS, "BLOCK", WAIT_MS, "STREAMS", self._redis.keys.bell, last_id
                )
            except REDIS_FAULTS:  # the poll of the leases reports it
                await asyncio.sleep(RETRY_S)
                continue
            for entry_id, fields in _entries(reply):
                last_id = entry_id
                for tail in self._tails.get(fields[1], ()):
                    self._schedule(tail)

    async def _read(self, due: list[Tail]) -> None:
        for tail in due:
            del self._due[tail]
        tails = [tail for tail in due if tail.open]
        try:
            commands = [_read_after(tail.key, tail.sync.seq, tail.page) for tail in tails]
            replies = await self._redis.batch(commands, keep_errors=True)
        except REDIS_FAULTS as error:
            for tail in (*tails, *self._due):
                tail.fail(error)
            return
        applied_bytes = 0
        for tail, reply in zip(tails, replies, strict=True):
            seq_before = tail.sync.seq
            read_bytes = 0
            try:
                for change in _changes(reply):
                    if not tail.open:
                        break
                    tail.sync.apply(change)
                    size = _size(change)
                    read_bytes += size
                    applied_bytes += size
                    if applied_bytes > TURN_BYTES:
                        applied_bytes = 0
                        await asyncio.sleep(0)
            except FeedError as error:
                tail.fail(error)
            read_changes = tail.sync.seq - seq_before
            if read_changes == tail.page:  # a full page, so there may be more
                self._schedule(tail)
            tail.page = _next_page(read_changes, read_bytes)
            may_get_more = tail.sync.is_behind and tail in self._due
            if tail.is_catching_up and not may_get_more:
                tail.wake()


async def read_snapshot(redis: RedisLink, keys: FeedKeys, epoch: str, sync: FeedSync) -> SnapshotTotals:
    """Notes the change number, scans the sets while they change, and then replays the changes from that number.

    Returns what the snapshot must add up to, for `sync.finish_snapshot`.
    """
    at_start = await _read_totals(redis, keys, epoch)
    sync.begin_snapshot(epoch, at_start.seq)
    interruptions = redis.interruptions
    await _scan(redis, keys.blocks, lambda packed: sync.add_page(device=packed, host=b""))
    await _scan(redis, keys.host, lambda packed: sync.add_page(device=b"", host=packed))
    totals = await _read_totals(redis, keys, epoch)
    if redis.interruptions != interruptions:
        raise FeedGapError("Redis was interrupted while the sets were read")
    sync.expect(totals.seq)
    page = READ_CHANGES
    while sync.is_behind:
        seq_before = sync.seq
        reply = await redis.call(*_read_after(keys.changes, seq_before, min(page, totals.seq - seq_before)))
        read_bytes = 0
        for change in _changes(reply):
            sync.replay(change)
            read_bytes += _size(change)
            await asyncio.sleep(0)
        page = _next_page(sync.seq - seq_before, read_bytes)
        if sync.seq == seq_before:  # Redis has no more
            break
    return totals


async def _scan(redis: RedisLink, key: str, add_page: Callable[[bytes], None]) -> None:
    cursor = None
    while cursor != b"0":
        cursor, members = await redis.call("SSCAN", key, cursor or 0, "COUNT", SCAN_BLOCKS)
        packed = b"".join(members)
        if len(packed) != HASH_BYTES * len(members):
            raise FeedError(f"{key} holds something other than block hashes")
        add_page(packed)


async def _read_totals(redis: RedisLink, keys: FeedKeys, epoch: str) -> SnapshotTotals:
    """Raises `FeedError` if the sets are not what the worker wrote, as when a full Redis has evicted one."""
    reply = await redis.call(*script(_TOTALS, [keys.lease, keys.blocks, keys.host]))
    lease_epoch, seq_text, written, blocks, host_blocks = reply
    seq = parse_count(seq_text)
    if lease_epoch != epoch.encode() or seq is None:
        raise FeedGapError("the lease has passed to another epoch")
    position = f"{epoch} {seq} ".encode()
    if written and written.startswith(position):
        if written != position + f"{blocks} {host_blocks}".encode():
            raise FeedError("its sets are not the size that it wrote: Redis has evicted or lost one")
    elif seq and not blocks:  # a worker of an earlier release writes no sizes
        raise FeedError("its set of blocks is missing, and only the worker can tell whether it is empty")
    return SnapshotTotals(seq, blocks, host_blocks)


def _size(change: Change) -> int:
    return CHANGE_OVERHEAD_BYTES + len(change.device) + len(change.host) + len(change.gone)


def _next_page(read_changes: int, read_bytes: int) -> int:
    """Pages grow with what one round trip brings, so that a distant Redis is read as fast as a worker writes to it."""
    fitting = READ_BYTES * read_changes // max(1, read_bytes)
    return max(READ_CHANGES, min(READ_GROWTH * read_changes, fitting, MAX_READ_CHANGES))


def _read_after(key: str, seq: int, count: int) -> Command:
    return "XREAD", "COUNT", count, "STREAMS", key, f"{seq}-0"


def _entries(reply: Any) -> list[tuple[bytes, list[bytes]]]:
    """The entries in an XREAD of one stream: each has an id, and its fields' names and values in turn."""
    return reply[0][1] if reply else []


def _changes(reply: Any) -> Iterator[Change]:
    if isinstance(reply, ResponseError):
        raise FeedError(f"its changes cannot be read: {reply}")
    for _, fields in _entries(reply):
        names = fields[::2]
        if b"change" in names:
            message = decode_message(fields[2 * names.index(b"change") + 1])
            if isinstance(message, Change):
                yield message
