"""Stores the fleet's pins, as one replicated value."""

import logging
import secrets
from itertools import chain

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from worker.net.redis_link import REDIS_FAULTS, Command, RedisLink, script
from worker.protocol.errors import RequestError
from worker.protocol.feed import parse_count
from worker.protocol.versioned import decode_versioned

from ..fleet.control import describe
from .replicated_value import Join, ReplicatedValue
from .state_file import PIN_VERSION, FleetPin, SavedPins, StateFile

log = logging.getLogger("warmroute.pins")

KEPT_REMOVALS = 1024

_PIN_PREFIX = "pin:"
_VERSION_FIELDS = b"origin", b"revision", b"stamp"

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
# ARGV: a random stamp, a field, and the value that it must still have.
_REMOVE_AGAIN = (
    "if redis.call('HGET', KEYS[1], ARGV[2]) ~= ARGV[3] then return end redis.call('HDEL', KEYS[1], ARGV[2])" + _COMMIT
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


class _PinChange(Struct, frozen=True):
    name: str
    pin: FleetPin | None  # None removes it


class PinStore:
    """The pins that operators have added. `ReplicatedValue` has the rules by which routers share them.

    `put` and `delete` raise RequestError for a change that cannot be stored.
    """

    def __init__(self, redis: RedisLink | None, file: StateFile | None = None, join: Join | None = None) -> None:
        self._replica = ReplicatedValue[SavedPins, _PinChange](_PinLayout(), "pins", redis, file or StateFile(), join)

    @property
    def pins(self) -> dict[str, FleetPin]:
        """By name. Callers must not modify it."""
        return self._replica.value.by_name

    async def put(self, pin: FleetPin) -> None:
        await self._change(_PinChange(pin.pin.name, pin))

    async def delete(self, name: str) -> None:
        await self._change(_PinChange(name, None))

    async def refresh(self) -> None:
        await self._replica.refresh()

    async def _change(self, change: _PinChange) -> None:
        try:
            await self._replica.change(change, must_last=True)
        except REDIS_FAULTS as error:
            message = f"pins are stored in Redis, which cannot be written now: {describe(error)}"
            raise RequestError(message, status=503, code="redis_unavailable") from None


class _PinLayout:
    """One hash, with a field `pin:NAME` for each pin, so that writes never conflict. Three more fields version it.

    - `origin` is random, so that a router can tell a new hash from one whose pins were removed.
    - `revision` counts the writes. One that has fallen shows a failover to a replica that was behind.
    - `stamp` is new at each write, since the two sides of a failover can reach one revision by different writes.

    A hash that is written back keeps its origin and revision. So a router that was down when a pin was removed cannot
    bring that pin back. If it does so all the same, since the hash was changed again before anyone noticed the loss,
    the router that removed the pin knows it by its id, and removes it again.
    """

    def __init__(self) -> None:
        self._version_read: list[bytes | None] = []  # the version fields, when the whole hash was last read
        self._unreadable: dict[bytes, bytes] = {}  # pins in a later release's format; they are written back too

    def apply(self, value: SavedPins, change: _PinChange) -> SavedPins:
        """Even the removal of an unknown name is written, since it may name an unreadable pin."""
        by_name = dict(value.by_name)
        earlier = by_name.pop(change.name, None)
        removed = value.removed
        if change.pin:
            by_name[change.name] = change.pin
        elif earlier and earlier.id:
            removed = (*removed, earlier.id)[-KEPT_REMOVALS:]
        return replace(value, by_name=by_name, removed=removed)

    async def read(self, redis: RedisLink, remembered: SavedPins) -> SavedPins:
        version = await redis.call("HMGET", redis.keys.pins, *_VERSION_FIELDS)
        if version == self._version_read:
            return remembered
        await self._restore_if_lost(redis, remembered, version[0] or b"", _number(version[1]))
        flat = await redis.call("HGETALL", redis.keys.pins)
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        stored = self._decode_hash(fields)
        removed = set(remembered.removed)
        returned = [name for name, pin in stored.by_name.items() if pin.id in removed]
        for name in returned:
            self._version_read = []
            field = (_PIN_PREFIX + name).encode()
            await redis.call(
                *script(_REMOVE_AGAIN, [redis.keys.pins], secrets.token_hex(8), field, fields.get(field, b""))
            )
            del stored.by_name[name]
        return replace(stored, removed=remembered.removed)

    async def write(self, redis: RedisLink, changed: SavedPins, change: _PinChange) -> SavedPins:
        encoded = [msgspec.json.encode(change.pin)] if change.pin else []
        command = script(_WRITE, [redis.keys.pins], secrets.token_hex(8), _PIN_PREFIX + change.name, *encoded)
        origin, revision = await redis.call(*command)
        self._version_read = []  # another router may have written since the last read
        return replace(changed, origin=origin.decode("latin-1"), revision=revision)

    async def _restore_if_lost(self, redis: RedisLink, remembered: SavedPins, origin: bytes, revision: int) -> None:
        """`origin` and `revision` are what Redis holds now."""
        fields = dict(self._unreadable)
        for name, pin in remembered.by_name.items():
            fields[(_PIN_PREFIX + name).encode()] = msgspec.json.encode(pin)
        our_origin = remembered.origin.encode("latin-1")
        is_behind = revision < remembered.revision and origin in (our_origin, b"")
        is_another_hash = not origin or origin != our_origin
        if is_behind or (is_another_hash and fields):
            stamp = secrets.token_hex(8)
            arguments: Command = (stamp, our_origin or stamp, max(1, remembered.revision), *chain(*fields.items()))
            await redis.call(*script(_RESTORE, [redis.keys.pins], *arguments))

    def _decode_hash(self, fields: dict[bytes, bytes]) -> SavedPins:
        self._version_read = [fields.get(name) for name in _VERSION_FIELDS]
        self._unreadable = {}
        by_name = {}
        for field, encoded in fields.items():
            if not field.startswith(_PIN_PREFIX.encode()):
                continue
            if pin := _decode(field, encoded):
                by_name[pin.pin.name] = pin
            else:
                self._unreadable[field] = encoded
        return SavedPins(by_name, fields.get(b"origin", b"").decode("latin-1"), _number(fields.get(b"revision")))


def _number(text: bytes | None) -> int:
    return parse_count(text) or 0


def _decode(field: bytes, value: bytes) -> FleetPin | None:
    try:
        return decode_versioned(value, FleetPin, PIN_VERSION)
    except ValueError as error:
        log.warning("skipping %r in Redis: %s", field.decode(errors="replace"), error)
        return None
