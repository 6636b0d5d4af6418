"""Where fleet pins are kept: in the state file, and in Redis where there is one."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from itertools import chain

import msgspec

from worker.net.redis_link import REDIS_FAULTS, Command, RedisLink, script
from worker.protocol.errors import RequestError
from worker.protocol.versioned import decode_versioned

from ..fleet.control import describe
from .state_file import PIN_VERSION, FleetPin, SavedPins, StateFile

log = logging.getLogger("warmroute.pins")

_PIN = "pin:"
_HEAD = b"origin", b"revision", b"stamp"

_COMMIT = """
redis.call('HSETNX', KEYS[1], 'origin', ARGV[1])
redis.call('HSET', KEYS[1], 'stamp', ARGV[1])
return {redis.call('HGET', KEYS[1], 'origin'), redis.call('HINCRBY', KEYS[1], 'revision', 1)}
"""
# ARGV: a random stamp, a field, and its value or nothing.
_WRITE = (
    "if ARGV[3] then redis.call('HSET', KEYS[1], ARGV[2], ARGV[3]) else redis.call('HDEL', KEYS[1], ARGV[2]) end"
    + _COMMIT
)
# ARGV: a random stamp, the origin and revision that the router remembers, and then its fields and values.
_RESTORE = (
    """
local seen = redis.call('HMGET', KEYS[1], 'origin', 'revision')
if seen[1] == ARGV[2] or not seen[1] then
  if seen[1] and tonumber(seen[2]) >= tonumber(ARGV[3]) then return end
  redis.call('UNLINK', KEYS[1])
  redis.call('HSET', KEYS[1], 'origin', ARGV[2], 'revision', ARGV[3] - 1)
end
for i = 4, #ARGV, 2 do redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[i + 1]) end
"""
    + _COMMIT
)


class PinStore:
    """Redis's copy is the truth, unless it has been lost: then routers write back what they remember.

    The hash's `origin` field is random, so a router can tell a new hash from one whose pins were removed.
    A `revision` that has fallen shows a failover to a replica that was behind. The `stamp` is new at each
    write, since the two sides of a failover can reach one revision by different writes. A hash that is written back
    keeps its origin and revision, so a router that was down when a pin was removed cannot bring it back.

    `join` is awaited before Redis is first used. It may change what the file holds.
    """

    def __init__(
        self, redis: RedisLink | None, file: StateFile | None = None, join: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._redis = redis
        self._file = file or StateFile()
        self._join = join
        self._read_at: list[bytes | None] = []  # the head of the last whole read
        self._unreadable: dict[bytes, bytes] = {}
        self._writes = 0
        self._recall()

    async def put(self, pin: FleetPin) -> None:
        await self._write(pin.pin.name, pin)

    async def delete(self, name: str) -> None:
        await self._write(name, None)

    async def refresh(self) -> None:
        if self._redis:
            await self._read(self._redis)
        await self._file.keep(pins=self._to_save(self.pins))

    def _recall(self) -> None:
        saved = self._file.saved.pins
        self.pins = dict(saved.by_name)
        self._origin, self._revision = saved.origin.encode("latin-1"), saved.revision  # of the latest read or write

    def _to_save(self, pins: dict[str, FleetPin]) -> SavedPins:
        return SavedPins(dict(pins), self._origin.decode("latin-1"), self._revision)

    async def _read(self, redis: RedisLink) -> None:
        if self._join:
            await self._join()
            self._join = None
            self._recall()
        writes = self._writes
        head = await redis.call("HMGET", redis.keys.pins, *_HEAD)
        if writes != self._writes or head == self._read_at:
            return
        origin, revision = head[0] or b"", _number(head[1])
        kept = self._unreadable | {(_PIN + name).encode(): msgspec.json.encode(pin) for name, pin in self.pins.items()}
        is_behind = revision < self._revision and origin in (self._origin, b"")
        is_another = not origin or origin != self._origin
        if is_behind or (is_another and kept):
            stamp = secrets.token_hex(8)
            remembered: Command = (self._origin or stamp, max(1, self._revision), *chain(*kept.items()))
            await redis.call(*script(_RESTORE, [redis.keys.pins], stamp, *remembered))
        flat = await redis.call("HGETALL", redis.keys.pins)
        if writes == self._writes:  # or this read may predate a write of our own
            fields = dict(zip(flat[::2], flat[1::2], strict=True))
            self._origin, self._revision = fields.get(b"origin", b""), _number(fields.get(b"revision"))
            pins = {field: _decode(field, value) for field, value in fields.items() if field.startswith(_PIN.encode())}
            self.pins = {pin.pin.name: pin for pin in pins.values() if pin}
            self._read_at = [fields.get(name) for name in _HEAD]
            self._unreadable = {field: fields[field] for field, pin in pins.items() if not pin}

    async def _write(self, name: str, pin: FleetPin | None) -> None:
        if self._redis:
            await self._write_to_redis(self._redis, name, pin)
        pins = {each: kept for each, kept in self.pins.items() if each != name} | ({name: pin} if pin else {})
        if self._redis is None and pins != self.pins:
            await self._file.confirm(pins=self._to_save(pins))
        self.pins = pins
        await self._file.keep(pins=self._to_save(pins))

    async def _write_to_redis(self, redis: RedisLink, name: str, pin: FleetPin | None) -> None:
        value = [msgspec.json.encode(pin)] if pin else []
        try:
            await self._read(redis)
            write = script(_WRITE, [redis.keys.pins], secrets.token_hex(8), _PIN + name, *value)
            self._origin, self._revision = await redis.call(*write)
        except REDIS_FAULTS as error:
            message = f"pins are stored in Redis, which cannot be written now: {describe(error)}"
            raise RequestError(message, status=503, code="redis_unavailable") from None
        self._writes += 1
        self._read_at = []  # others may have written beside this router


def _number(text: bytes | None) -> int:
    return int(text) if text and text.isdigit() else 0


def _decode(field: bytes, value: bytes) -> FleetPin | None:
    try:
        return decode_versioned(value, FleetPin, PIN_VERSION)
    except ValueError as error:
        log.warning("skipping %r in Redis: %s", field.decode(errors="replace"), error)
        return None
