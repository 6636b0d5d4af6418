"""Which tenant made each stored response or job, and on which worker. It outlasts sessions and restarts.

An engine gives what it has stored to anyone who has the id, so this record is all that keeps it to its creator. It is
written after the reply, to the state folder and to Redis, and holds digests of the ids only.
"""

import asyncio
import contextlib
import logging
import os
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from worker.net.redis_link import REDIS_FAULTS, Command, RedisLink, script
from worker.protocol.errors import RequestError

from .state_folder import open_database

log = logging.getLogger("warmroute.state")

KEPT_S = 30 * 86_400
KEPT_PER_TENANT = 250_000
BACKLOG_ENTRIES = 100_000
BATCH_ENTRIES = 512
RETRY_S = 0.5

_T = TypeVar("_T")
_FILE_FAULTS = (sqlite3.Error, OSError)
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS stored (
    key BLOB PRIMARY KEY, tenant TEXT NOT NULL, number INTEGER NOT NULL, worker TEXT NOT NULL, at REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_tenant ON stored (tenant, number);
CREATE INDEX IF NOT EXISTS by_age ON stored (at);
"""
# A tenant has two hashes. When the newer is full it replaces the older, so no tenant can push out another's entries.
_ADD = """
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
if redis.call('HINCRBY', KEYS[1], 'count', 1) >= tonumber(ARGV[4]) then
  redis.call('UNLINK', KEYS[2])
  redis.call('RENAME', KEYS[1], KEYS[2])
end
"""


class Entry(Struct, frozen=True):
    """One stored id: whose it is, and which worker has it."""

    tenant: str  # a digest of its name
    key: int  # a digest of the tenant and the id
    worker_id: str


class _Table:
    """The entries in the state folder. It is used from one thread, and a router's processes share it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "stored.db"
        self._connection: sqlite3.Connection | None = None

    def add(self, entries: list[Entry], now: float) -> None:
        with self._connect() as table:
            for entry in entries:
                [latest] = table.execute("SELECT max(number) FROM stored WHERE tenant = ?", (entry.tenant,)).fetchone()
                number = (latest or 0) + 1
                row = entry.key.to_bytes(8), entry.tenant, number, entry.worker_id, now
                table.execute("REPLACE INTO stored VALUES (?, ?, ?, ?, ?)", row)
                oldest = entry.tenant, number - KEPT_PER_TENANT
                table.execute("DELETE FROM stored WHERE tenant = ? AND number <= ?", oldest)
            table.execute("DELETE FROM stored WHERE at < ?", (now - KEPT_S,))

    def worker_of(self, key: int) -> str | None:
        if self._connection is None and not os.path.exists(self._path):
            return None
        row = self._connect().execute("SELECT worker FROM stored WHERE key = ?", (key.to_bytes(8),)).fetchone()
        return row[0] if row else None

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = open_database(self._path, _SCHEMA)
        return self._connection


class StoredIds:
    """The owners of stored ids. Writes go to SQLite and to Redis in the background; a lookup tries them in turn."""

    def __init__(self, folder: Path | None, redis: RedisLink | None) -> None:
        self._table = _Table(folder) if folder else None
        self._redis = redis
        self._thread = ThreadPoolExecutor(1, "stored")
        self._file_backlog: deque[Entry] = deque(maxlen=BACKLOG_ENTRIES)
        self._redis_backlog: deque[Entry] = deque(maxlen=BACKLOG_ENTRIES)
        self._added = asyncio.Event()
        self._file_failed = False

    @property
    def is_kept(self) -> bool:
        """Whether entries are being written anywhere."""
        return self._redis is not None or (self._table is not None and not self._file_failed)

    def add(self, entry: Entry) -> None:
        """Never waits, and never fails."""
        if self._table:
            self._file_backlog.append(entry)
            self._thread.submit(self._write_to_file, self._table)
        if self._redis:
            self._redis_backlog.append(entry)
            self._added.set()

    async def worker_of(self, tenant: str, key: int) -> str | None:
        """Raises RequestError if the entry may be where it cannot be read now."""
        problem = None
        if self._table:
            try:
                if found := await self._on_thread(self._table.worker_of, key):
                    return found
            except _FILE_FAULTS:
                problem = "the router cannot read its record of stored ids"
        if self._redis:
            try:
                hashes = self._redis.keys.stored_ids(tenant)
                for found_bytes in await self._redis.batch([("HGET", name, key) for name in hashes]):
                    if found_bytes:
                        return str(found_bytes.decode(errors="replace"))
            except REDIS_FAULTS:
                problem = "the record of stored ids is in Redis, which fails now"
        if problem:
            raise RequestError(problem, status=503, code="stored_ids_unavailable", headers={"Retry-After": "1"})
        return None

    async def run(self) -> None:
        """Writes entries to Redis, and holds them while it fails."""
        while self._redis:
            await self._added.wait()
            self._added.clear()
            while self._redis_backlog:
                if not await self._write_to_redis(self._redis):
                    await asyncio.sleep(RETRY_S)

    async def close(self) -> None:
        while self._redis and self._redis_backlog:
            if not await self._write_to_redis(self._redis):
                break
        if self._table:
            await self._on_thread(self._table.close)
        self._thread.shutdown()

    async def _write_to_redis(self, redis: RedisLink) -> bool:
        batch = [self._redis_backlog.popleft() for _ in range(min(BATCH_ENTRIES, len(self._redis_backlog)))]
        written = False
        try:
            with contextlib.suppress(*REDIS_FAULTS):
                await redis.batch([_add_command(redis, entry) for entry in batch])
                written = True
        finally:
            if not written:
                self._redis_backlog.extendleft(reversed(batch))
        return written

    def _write_to_file(self, table: _Table) -> None:
        """Writes the whole backlog at once, so a slow disk gets fewer and larger writes."""
        batch = [self._file_backlog.popleft() for _ in range(len(self._file_backlog))]
        try:
            if batch:
                table.add(batch, time.time())
                self._file_failed = False
        except _FILE_FAULTS as error:
            if not self._file_failed:
                log.warning("cannot record who made stored responses and jobs in the state folder: %s", error)
            self._file_failed = True

    def _on_thread(self, work: Callable[..., _T], *arguments: object) -> asyncio.Future[_T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


def _add_command(redis: RedisLink, entry: Entry) -> Command:
    return script(_ADD, redis.keys.stored_ids(entry.tenant), entry.key, entry.worker_id, 1000 * KEPT_S, KEPT_PER_TENANT)
