"""Where fleet pins are kept: in memory, and in Redis where there is one."""

import logging
import secrets
from itertools import chain

import msgspec
from msgspec import Struct

from worker.protocol.errors import RequestError
from worker.protocol.pins import NamedPin
from worker.protocol.redis_link import REDIS_FAULTS, Command, RedisLink, script
from worker.protocol.versioned import decode_versioned

from .control import describe

log = logging.getLogger("warmroute.pins")

PIN_VERSION = 1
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
if seen[1] == ARGV[2] then
  if tonumber(seen[2]) >= tonumber(ARGV[3]) then return end
  redis.call('UNLINK', KEYS[1])
  redis.call('HSET', KEYS[1], 'origin', ARGV[2], 'revision', ARGV[3] - 1)
end
for i = 4, #ARGV, 2 do redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[i + 1]) end
"""
    + _COMMIT
)


class FleetPin(Struct):
    pin: NamedPin
    expires_at: float | None = None  # Unix time
    version: int = PIN_VERSION


class PinStore:
    """Redis's copy is the truth, unless it has been lost: then routers write back what they remember.

    The hash's `origin` field is random, so a router can tell a new hash from one whose pins were removed.
    A `revision` that has fallen shows a failover to a replica that was behind. The `stamp` is new at each
    write, since the two sides of a failover can reach one revision by different writes.
    """

    def __init__(self, redis: RedisLink | None) -> None:
        self.pins: dict[str, FleetPin] = {}
        self._redis = redis
        self._origin, self._revision = b"", 0  # of the latest that was read or written
        self._read_at: list[bytes | None] = [None, None, None]  # the head of the last whole read
        self._unreadable: dict[bytes, bytes] = {}
        self._writes = 0

    async def put(self, pin: FleetPin) -> None:
        await self._write(pin.pin.name, msgspec.json.encode(pin))
        self.pins[pin.pin.name] = pin

    async def delete(self, name: str) -> None:
        await self._write(name, None)
        self.pins.pop(name, None)

    async def refresh(self) -> None:
        if self._redis is None:
            return
        writes = self._writes
        head = await self._redis.call("HMGET", self._redis.keys.pins, *_HEAD)
        if writes != self._writes or head == self._read_at:
            return
        origin, revision = head[0] or b"", _number(head[1])
        kept = self._unreadable | {(_PIN + name).encode(): msgspec.json.encode(pin) for name, pin in self.pins.items()}
        if self._origin and (revision < self._revision if origin == self._origin else kept):
            remembered: Command = (self._origin, self._revision, *chain(*kept.items()))
            await self._redis.call(*script(_RESTORE, [self._redis.keys.pins], secrets.token_hex(8), *remembered))
        flat = await self._redis.call("HGETALL", self._redis.keys.pins)
        if writes == self._writes:  # or this read may predate a write of our own
            fields = dict(zip(flat[::2], flat[1::2], strict=True))
            self._origin, self._revision = fields.get(b"origin", b""), _number(fields.get(b"revision"))
            pins = {field: _decode(field, value) for field, value in fields.items() if field.startswith(_PIN.encode())}
            self.pins = {pin.pin.name: pin for pin in pins.values() if pin}
            self._read_at = [fields.get(name) for name in _HEAD]
            self._unreadable = {field: fields[field] for field, pin in pins.items() if not pin}

    async def _write(self, name: str, value: bytes | None) -> None:
        if self._redis is None:
            return
        try:
            await self.refresh()
            write = script(
                _WRITE, [self._redis.keys.pins], secrets.token_hex(8), _PIN + name, *([value] if value else [])
            )
            self._origin, self._revision = await self._redis.call(*write)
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
