"""What pin placement needs of a worker, whether or not its engine can pin."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Protocol

import msgspec

from ..fleet.control import CONTROL_FAULTS, RefusedError
from .pin_copies import PinCopy

PIN_TIMEOUT_S = 600.0  # a pin's prefill may wait behind clients' requests
PIN_FAULTS = (*CONTROL_FAULTS, RefusedError, msgspec.DecodeError)
TURN_S = 0.5


class HeldPin(Protocol):
    """One copy of a pin on one worker."""

    @property
    def tokens(self) -> int: ...

    @property
    def residency(self) -> float | None:
        """The share of it that was seen to be cached lately, where the engine may evict it."""


class PinHolder(Protocol):
    """One worker's pins. `LeasedPins` is for an engine that can pin, and `KeptWarm` for one that cannot."""

    # If true, the worker may evict the pins, and other routers cannot see that it holds them.
    best_effort: bool

    @property
    def held(self) -> Mapping[str, HeldPin]:
        """By label."""

    async def refresh(self) -> None:
        """Brings `held` up to date, if the worker can say. Never raises."""

    def is_due(self, copy: PinCopy) -> bool:
        """Whether the worker lacks the copy, or it is time to renew it."""

    async def pin(self, copy: PinCopy, at_once: bool) -> None:
        """Returns once the prefix is computed, or raises one of `PIN_FAULTS`. Calls for several copies may overlap.

        Without `at_once`, it may first wait a few seconds for another router to do it.
        """

    async def unpin(self, label: str) -> None:
        """Raises one of `PIN_FAULTS`, and the copy is then still held."""


class Turns:
    """Spaces one worker's pin prefills. Many quick ones run one at a time, and a slow one holds up none for long."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """The turn ends with the block, or after `TURN_S`."""
        await self._lock.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._lock.release)
            timer = asyncio.get_running_loop().call_later(TURN_S, turn.close)
            turn.callback(timer.cancel)
            yield
