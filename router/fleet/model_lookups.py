"""Reads the workers' models again when a request names an unknown one, as it does an adapter that was just loaded."""

import asyncio
import contextlib
import time

from .control import CONTROL_FAULTS, Control, RefusedError
from .fleet import Fleet
from .member import Member
from .model_list import ask_models

MIN_INTERVAL_S = 0.25
CALLS_PER_S = 500  # in a large fleet, this bounds the rate
TIMEOUT_S = 1.0


class ModelLookups:
    """All requests that miss share one round of calls, so a flood of wrong names costs the workers little."""

    def __init__(self, fleet: Fleet, control: Control) -> None:
        self._fleet = fleet
        self._control = control
        self._next_round: asyncio.Task[None] | None = None  # it has made no call yet
        self._rounds: set[asyncio.Task[None]] = set()
        self._due_s = 0.0

    def close(self) -> None:
        for task in self._rounds:
            task.cancel()

    def is_unknown(self, model: str | None) -> bool:
        return self._fleet.lacks(model)

    async def look_again(self) -> None:
        """Returns once every ready worker has been asked since this call began."""
        if self._next_round is None:
            self._next_round = asyncio.create_task(self._ask_all())
            self._rounds.add(self._next_round)
            self._next_round.add_done_callback(self._rounds.discard)
        await asyncio.shield(self._next_round)

    async def _ask_all(self) -> None:
        await asyncio.sleep(max(0.0, self._due_s - time.monotonic()))
        self._next_round = None
        members = [member for member in self._fleet.members.values() if member.usable and member.models]
        self._due_s = time.monotonic() + max(MIN_INTERVAL_S, len(members) / CALLS_PER_S)
        changes = await asyncio.gather(*map(self._ask, members))
        if any(changes):
            self._fleet.regroup()

    async def _ask(self, member: Member) -> bool:
        """True if it lists something new. Faults are left to its health check."""
        with contextlib.suppress(*CONTROL_FAULTS, RefusedError):
            listed = await ask_models(self._control, member.url, (), TIMEOUT_S)
            if listed.cards and listed.cards.keys() != (member.models or {}).keys():
                member.note_models(listed)
                return True
        return False
