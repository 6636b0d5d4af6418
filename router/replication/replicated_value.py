"""A value that all routers of a fleet share through Redis, and that each also keeps in its state file."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, Literal, Protocol, TypeVar

from worker.net.redis_link import RedisLink

from .state_file import StateFile

Value = TypeVar("Value")
Change = TypeVar("Change")
Change_contra = TypeVar("Change_contra", contravariant=True)

Join = Callable[[], Awaitable[None]]


class RedisLayout(Protocol[Value, Change_contra]):
    """How one kind of value is changed, and how it is stored in Redis. Only one call runs at a time."""

    def apply(self, value: Value, change: Change_contra) -> Value | None:
        """Returns the changed value, or None if there is nothing to write."""

    async def read(self, redis: RedisLink, remembered: Value) -> Value:
        """Returns the value in Redis. If Redis has lost data that `remembered` holds, it writes that back first."""

    async def write(self, redis: RedisLink, changed: Value, change: Change_contra) -> Value | None:
        """Returns the value as stored, or None if another router wrote first and the change must be applied again."""


class ReplicatedValue(Generic[Value, Change]):
    """One router's replica of a shared value. Any task may call it, and calls run one at a time.

    - Redis is the source of truth, unless it has lost data. Then routers write back what they remember.
    - The state file keeps the value too, in its field `part`. Without Redis, that is the only lasting copy.
    - `join` is awaited before Redis is first used. It refuses another fleet's Redis, and may reset the state file.

    `refresh` and `change` raise REDIS_FAULTS while Redis fails, and `value` then stays as it was last known.
    """

    def __init__(
        self,
        layout: RedisLayout[Value, Change],
        part: Literal["revisions", "pins"],
        redis: RedisLink | None,
        file: StateFile,
        join: Join | None,
    ) -> None:
        self.value: Value = getattr(file.saved, part)
        self._layout = layout
        self._part = part
        self._redis = redis
        self._file = file
        self._join = join
        self._lock = asyncio.Lock()  # without it, a slow read could overwrite the result of a later write

    async def refresh(self) -> None:
        async with self._lock:
            await self._refresh()

    async def change(self, change: Change, *, must_last: bool) -> None:
        """Applies `change` to the latest value.

        With `must_last`, a change that neither Redis nor the state file can keep is refused with RequestError.
        """
        async with self._lock:
            while True:
                await self._refresh()
                changed = self._layout.apply(self.value, change)
                if changed is None:
                    return
                if self._redis:
                    changed = await self._layout.write(self._redis, changed, change)
                elif must_last and changed != self.value:
                    await self._file.confirm(**{self._part: changed})
                if changed is not None:
                    await self._adopt(changed)
                    return

    async def change_locally(self, change: Change) -> None:
        """Applies `change` without Redis. To a later `refresh`, that looks like data which Redis has lost."""
        async with self._lock:
            changed = self._layout.apply(self.value, change)
            if changed is not None:
                await self._adopt(changed)

    async def _refresh(self) -> None:
        latest = self.value
        if self._redis:
            await self._join_once()
            latest = await self._layout.read(self._redis, self.value)
        await self._adopt(latest)

    async def _join_once(self) -> None:
        if self._join:
            await self._join()
            self._join = None
            self.value = getattr(self._file.saved, self._part)

    async def _adopt(self, value: Value) -> None:
        self.value = value
        await self._file.keep(**{self._part: value})
