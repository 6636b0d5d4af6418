"""Stores the fleet's revisions, its rollout and its drained workers, as one replicated value."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace
from redis.exceptions import RedisError
from xxhash import xxh3_64_hexdigest

from worker.net.redis_link import RedisLink, script
from worker.protocol.versioned import decode_versioned

from .replicated_value import Join, ReplicatedValue
from .revisions import STATE_VERSION, State
from .state_file import StateFile

Step = Callable[[State], State]

# ARGV: the stamp that the router last saw, the new stamp, and the new state.
_COMPARE_AND_SET = """
if (redis.call('HGET', KEYS[1], 'stamp') or '') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'stamp', ARGV[2], 'state', ARGV[3])
return 1
"""


class RolloutStore:
    """The fleet's revisions and drained workers. `ReplicatedValue` has the rules by which routers share them."""

    def __init__(self, redis: RedisLink | None, file: StateFile | None = None, join: Join | None = None) -> None:
        self._replica = ReplicatedValue[State, Step](_RevisionLayout(), "revisions", redis, file or StateFile(), join)

    @property
    def state(self) -> State:
        """It stays the same object until the state changes."""
        return self._replica.value

    async def refresh(self) -> None:
        await self._replica.refresh()

    async def change(self, step: Step, *, must_last: bool = False) -> None:
        """`step` is run again if another router changes the state first.

        With `must_last`, a change that neither Redis nor the state file can keep raises RequestError.
        """
        await self._replica.change(step, must_last=must_last)

    async def change_alone(self, changed: State) -> None:
        """Replaces the present state without Redis, for a change that cannot wait, such as a rollback in an outage.

        It reaches Redis later, unless another router has written first. It is dropped if another task has changed the
        state in the meantime.
        """
        basis = self.state
        await self._replica.change_locally(lambda state: changed if state is basis else state)


class _RevisionLayout:
    """One hash with two fields: `state`, as JSON, and `stamp`, its digest. A write is a compare-and-set on the stamp.

    Each change raises the state's `serial`, so a lower serial in Redis shows that Redis has lost data.
    """

    def __init__(self) -> None:
        # What Redis held at the last read or write.
        self._stamp: bytes | None = None
        self._serial = 0

    def apply(self, value: State, change: Step) -> State | None:
        changed = change(value)
        return None if changed == value else replace(changed, serial=value.serial + 1)

    async def read(self, redis: RedisLink, remembered: State) -> State:
        stamp = await redis.call("HGET", redis.keys.rollout, "stamp") or b""
        if stamp != self._stamp:
            stamp, encoded = await redis.call("HMGET", redis.keys.rollout, "stamp", "state")
            stored = _decode(encoded) if encoded else State()
            self._stamp = stamp or b""
            self._serial = stored.serial
            if stored.serial >= remembered.serial:
                return stored
        if self._serial < remembered.serial:
            await self._compare_and_set(redis, remembered)
        return remembered

    async def write(self, redis: RedisLink, changed: State, change: Step) -> State | None:
        return changed if await self._compare_and_set(redis, changed) else None

    async def _compare_and_set(self, redis: RedisLink, state: State) -> bool:
        encoded = msgspec.json.encode(state)
        stamp = xxh3_64_hexdigest(encoded).encode()
        command = script(_COMPARE_AND_SET, [redis.keys.rollout], self._stamp or b"", stamp, encoded)
        if not await redis.call(*command):
            return False
        self._stamp = stamp
        self._serial = state.serial
        return True


def _decode(data: bytes) -> State:
    try:
        return decode_versioned(data, State, STATE_VERSION)
    except ValueError as error:
        raise RedisError(f"cannot read the fleet's revisions: {error}") from None
