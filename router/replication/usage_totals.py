"""The fleet's usage since it began. It is kept in Redis, or else in the state folder. No request waits for it."""

import asyncio
import contextlib
import logging
import secrets
import sqlite3
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import asdict, astuple

from worker.net.redis_link import REDIS_FAULTS, RedisLink, script
from worker.protocol.errors import RequestError

from ..fleet.control import describe
from ..scheduling.usage_counts import Counts, UsageRows, add_rows
from .state_folder import open_database

log = logging.getLogger("warmroute.state")

INTERVAL_S = 0.25
WRITER_TTL_MS = 86_400_000

_FILE_FAULTS = (sqlite3.Error, OSError)
_COLUMNS = Counts.__struct_fields__
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS usage (tenant TEXT, model TEXT, {", ".join(_COLUMNS)}, PRIMARY KEY (tenant, model))
"""
_ADD_ROW = f"""
INSERT INTO usage VALUES (?, ?{", ?" * len(_COLUMNS)})
ON CONFLICT DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in _COLUMNS)}
"""
# KEYS: the totals, and the number of this router's last batch. So a batch whose reply was lost can be sent again.
_ADD_BATCH = """
if tonumber(redis.call('HGET', KEYS[2], 'batch') or 0) >= tonumber(ARGV[1]) then return end
redis.call('HSET', KEYS[2], 'batch', ARGV[1])
redis.call('PEXPIRE', KEYS[2], ARGV[2])
for at = 3, #ARGV, 2 do redis.call('HINCRBY', KEYS[1], ARGV[at], ARGV[at + 1]) end
"""


class UsageTotals:
    """`take_new` gives what this router has counted since the last call.

    With Redis, the state folder holds only what a router could not deliver before it stopped.
    """

    def __init__(self, take_new: Callable[[], UsageRows], folder: Path | None, redis: RedisLink | None) -> None:
        self._take_new = take_new
        self._path = folder / "usage.db" if folder else None
        self._redis = redis
        self._writer = secrets.token_hex(8)
        self._batch: UsageRows = {}  # being delivered; it does not change until that has succeeded
        self._batch_number = 1
        self._lock = asyncio.Lock()
        self._has_warned = False

    async def take_over_file(self) -> None:
        async with self._lock:
            with contextlib.suppress(*_FILE_FAULTS):
                add_rows(self._batch, await asyncio.to_thread(self._read_file, remove=True))

    async def run(self) -> None:
        if self._redis:
            await self.take_over_file()
        while True:
            await asyncio.sleep(INTERVAL_S)
            with contextlib.suppress(*REDIS_FAULTS):
                await asyncio.shield(self._store())

    async def close(self) -> None:
        try:
            await self._store()
        except REDIS_FAULTS:
            add_rows(self._batch, self._take_new())
            await self._store_in_file()

    async def totals(self) -> UsageRows:
        """Raises RequestError, since a part of the total would pass for the whole."""
        try:
            await asyncio.shield(self._store())
            if self._redis:
                return _rows_of(await self._redis.call("HGETALL", self._redis.keys.usage))
        except REDIS_FAULTS as error:
            message = f"usage is added up in Redis, which fails now: {describe(error)}"
            raise RequestError(message, status=503, code="redis_unavailable") from None
        async with self._lock:
            try:
                return add_rows(await asyncio.to_thread(self._read_file), self._batch)
            except _FILE_FAULTS as error:
                raise RequestError(f"{self._path} cannot be read: {error}", status=503) from None

    async def _store(self) -> None:
        async with self._lock:
            if self._redis is None:
                add_rows(self._batch, self._take_new())
                await self._store_in_file()
                return
            await self._deliver(self._redis)
            self._batch = self._take_new()
            await self._deliver(self._redis)

    async def _deliver(self, redis: RedisLink) -> None:
        if not self._batch:
            return
        arguments: list[bytes | int] = [self._batch_number, WRITER_TTL_MS]
        for key, counts in self._batch.items():
            for name, count in asdict(counts).items():
                if count:
                    arguments += [msgspec.json.encode([*map(_storable, key), name]), count]
        await redis.call(*script(_ADD_BATCH, [redis.keys.usage, f"{redis.keys.usage}:{self._writer}"], *arguments))
        self._batch = {}
        self._batch_number += 1

    async def _store_in_file(self) -> None:
        """What cannot be written stays in memory."""
        if not (self._batch and self._path):
            return
        try:
            await asyncio.to_thread(_add_to_file, self._path, self._batch)
        except _FILE_FAULTS as error:
            if not self._has_warned:
                log.warning("usage will be lost at a restart, since %s cannot be written: %s", self._path, error)
            self._has_warned = True
        else:
            self._batch = {}

    def _read_file(self, remove: bool = False) -> UsageRows:
        if self._path is None or not self._path.exists():
            return {}
        with contextlib.closing(open_database(self._path, _SCHEMA)) as database, database:
            rows = database.execute("DELETE FROM usage RETURNING *" if remove else "SELECT * FROM usage").fetchall()
        return {(tenant, model): Counts(*counts) for tenant, model, *counts in rows}


def _add_to_file(path: Path, rows: UsageRows) -> None:
    with contextlib.closing(open_database(path, _SCHEMA)) as database, database:
        database.executemany(_ADD_ROW, [(*map(_storable, key), *astuple(counts)) for key, counts in rows.items()])


def _storable(name: str) -> str:
    """A header that is not UTF-8 gives a name with surrogates."""
    return name.encode(errors="backslashreplace").decode()


def _rows_of(flat: list[bytes]) -> UsageRows:
    """A field that this release does not know is skipped."""
    rows: UsageRows = {}
    for field, count in zip(flat[::2], flat[1::2], strict=True):
        with contextlib.suppress(ValueError, TypeError):
            tenant, model, name = msgspec.json.decode(field, type=tuple[str, str, str])
            add_rows(rows, {(tenant, model): Counts(**{name: int(count)})})
    return rows
