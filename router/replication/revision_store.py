"""Where the rollout's state and each router's counts are kept: in the state file, and in Redis if there is one."""

from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from redis.exceptions import RedisError
from xxhash import xxh3_64_hexdigest

from worker.net.redis_link import RedisLink, expiring, script
from worker.protocol.versioned import decode_versioned

from ..scheduling.canary import CanaryMetrics
from .revisions import STATE_VERSION, State
from .state_file import StateFile

CANARIES_TTL_MS = 60_000

_SWAP = """
if (redis.call('HGET', KEYS[1], 'stamp') or '') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'stamp', ARGV[2], 'state', ARGV[3])
return 1
"""


class CanaryStep(Struct):
    step: int
    new: CanaryMetrics
    old: CanaryMetrics


class CanaryReport(Struct):
    """What one router has seen of a rollout."""

    revision: int
    at: float
    models: dict[str, CanaryStep]


class RolloutStore:
    """Redis's state is the truth, unless a router remembers a later one: then Redis has lost it.

    `join` is awaited before Redis is first used. It may change what the file holds.
    """

    def __init__(
        self, redis: RedisLink | None, file: StateFile | None = None, join: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._file = file or StateFile()
        self.state = self._file.saved.revisions
        self._redis = redis
        self._join = join
        self._stamp: bytes | None = None  # of what Redis holds, once that is known
        self._unsaved = False

    async def refresh(self) -> None:
        if self._redis:
            await self._read(self._redis)
        await self._file.keep(revisions=self.state)

    async def change(self, step: Callable[[State], State], *, must_last: bool = False) -> None:
        """`step` is run again if another router changes the state first.

        With `must_last`, a change that neither Redis nor the file can keep raises RequestError.
        """
        while True:
            await self.refresh()
            changed = step(self.state)
            if changed == self.state:
                return
            changed = replace(changed, serial=self.state.serial + 1)
            if must_last and self._redis is None:
                await self._file.confirm(revisions=changed)
            if await self._save(changed):
                await self._file.keep(revisions=self.state)
                return

    async def change_alone(self, changed: State) -> None:
        """For what cannot wait until Redis is back. It is written then, unless another router's got there first."""
        self.state, self._unsaved = replace(changed, serial=self.state.serial + 1), True
        await self._file.keep(revisions=self.state)

    async def _read(self, redis: RedisLink) -> None:
        if self._join:
            await self._join()
            self._join, self.state = None, self._file.saved.revisions
        if (await redis.call("HGET", redis.keys.rollout, "stamp") or b"") != self._stamp:
            fields = await redis.call("HMGET", redis.keys.rollout, "stamp", "state")
            stored = _decode(fields[1]) if fields[1] else State()
            self._stamp, self._unsaved = fields[0] or b"", stored.serial < self.state.serial
            self.state = self.state if self._unsaved else stored
        if self._unsaved:
            await self._save(self.state)

    async def canaries(self, router_id: str, own: CanaryReport) -> dict[str, CanaryReport]:
        if self._redis is None:
            return {router_id: own}
        tell = expiring(CANARIES_TTL_MS, "HSET", self._redis.keys.witnesses, router_id, msgspec.json.encode(own))
        _, flat = await self._redis.batch([tell, ("HGETALL", self._redis.keys.witnesses)])
        pairs = zip(flat[::2], flat[1::2], strict=True)
        found = {name.decode(errors="replace"): _canary(value) for name, value in pairs}
        current = {name: each for name, each in found.items() if each and each.revision >= own.revision}
        if outdated := found.keys() - current.keys():
            await self._redis.call("HDEL", self._redis.keys.witnesses, *outdated)
        return {name: each for name, each in current.items() if each.revision == own.revision}

    async def _save(self, state: State) -> bool:
        if self._redis:
            encoded = msgspec.json.encode(state)
            stamp = xxh3_64_hexdigest(encoded).encode()
            if not await self._redis.call(
                *script(_SWAP, [self._redis.keys.rollout], self._stamp or b"", stamp, encoded)
            ):
                return False
            self._stamp = stamp
        self.state, self._unsaved = state, False
        return True


def _decode(data: bytes) -> State:
    try:
        return decode_versioned(data, State, STATE_VERSION)
    except ValueError as error:
        raise RedisError(f"cannot read the fleet's revisions: {error}") from None


def _canary(data: bytes) -> CanaryReport | None:
    try:
        return msgspec.json.decode(data, type=CanaryReport)
    except (ValueError, RecursionError):
        return None
