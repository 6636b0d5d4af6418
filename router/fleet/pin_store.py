"""Where fleet pins are kept: in memory, and in Redis where there is one."""

import logging
import secrets
from typing import Any

import msgspec
from msgspec import Struct
from redis.asyncio import Redis

from worker.protocol.errors import RequestError
from worker.protocol.pins import NamedPin
from worker.protocol.redis_layout import PREFIX, REDIS_FAULTS

from .control import describe

log = logging.getLogger("warmroute.pins")

PINS_KEY = f"{PREFIX}:pins"
PIN_VERSION = 1
_ORIGIN, _REVISION, _PIN = "origin", "revision", "pin:"


class FleetPin(Struct):
    pin: NamedPin
    expires_at: float | None = None  # Unix time
    version: int = PIN_VERSION


class PinStore:
    """Redis's copy is the truth, unless it has been lost: then routers write back what they remember.

    The hash's `origin` field is random, so a router can tell a new hash from one whose pins were removed.
    """

    def __init__(self, redis: Redis | None) -> None:
        self.pins: dict[str, FleetPin] = {}
        self._redis = redis
        self._seen: list[Any] = [None, None]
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
        seen = await self._redis.hmget(PINS_KEY, [_ORIGIN, _REVISION])
        if seen == self._seen:
            return
        if self.pins and self._seen[0] and seen[0] != self._seen[0]:
            async with self._redis.pipeline(transaction=True) as pipe:
                for name, pin in self.pins.items():
                    pipe.hsetnx(PINS_KEY, _PIN + name, msgspec.json.encode(pin))
                await _commit(pipe)
        fields: Any = await self._redis.hgetall(PINS_KEY)
        if writes == self._writes:  # or this read may predate a write of our own
            self._seen = [fields.get(_ORIGIN.encode()), fields.get(_REVISION.encode())]
            pins = (_decode(field, value) for field, value in fields.items() if field.startswith(_PIN.encode()))
            self.pins = {pin.pin.name: pin for pin in pins if pin}

    async def _write(self, name: str, value: bytes | None) -> None:
        if self._redis is None:
            return
        try:
            await self.refresh()
            async with self._redis.pipeline(transaction=True) as pipe:
                if value:
                    pipe.hset(PINS_KEY, _PIN + name, value)
                else:
                    pipe.hdel(PINS_KEY, _PIN + name)
                origin = await _commit(pipe)
        except REDIS_FAULTS as error:
            message = f"pins are stored in Redis, which cannot be written now: {describe(error)}"
            raise RequestError(message, status=503, code="redis_unavailable") from None
        self._writes += 1
        self._seen = [origin, None]


async def _commit(pipe: Any) -> bytes:
    pipe.hsetnx(PINS_KEY, _ORIGIN, secrets.token_hex(8))
    pipe.hincrby(PINS_KEY, _REVISION, 1)
    pipe.hget(PINS_KEY, _ORIGIN)
    return bytes((await pipe.execute())[-1])


def _decode(field: bytes, value: bytes) -> FleetPin | None:
    try:
        pin = msgspec.json.decode(value, type=FleetPin)
        if pin.version == PIN_VERSION:
            return pin
        problem = f"it has format version {pin.version}, and this release reads {PIN_VERSION}"
    except ValueError as error:
        problem = str(error)
    log.warning("skipping %r in Redis: %s", field.decode(errors="replace"), problem)
    return None
