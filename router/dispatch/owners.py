"""Keeps each stored response and job to the tenant that made it, and finds the worker that has it."""

import asyncio
import time

from worker.protocol.errors import RequestError

from ..prompts.session_names import stored_key
from ..replication.stored_ids import Entry, StoredIds
from ..scheduling.placer import Placer
from ..scheduling.request import NO_USE, StoredId, StoredUse
from ..scheduling.tenants import Caller
from ..scheduling.worker_view import WorkerView

SECOND_LOOK_S = 0.1  # a client can be back with an id before the process that gave it out has recorded it


class Owners:
    """The session table holds the ids that are in use, and `record` holds them all."""

    def __init__(self, placer: Placer, record: StoredIds) -> None:
        self._placer = placer
        self._record = record

    async def home_of(self, use: StoredUse, caller: Caller) -> str | None:
        """The id of the worker that has what the request names. Raises RequestError unless that is the caller's.

        Where there are no tenants, an id that the router has not seen is tried on each worker in turn.
        """
        if use.lists and caller.tenant:
            message = "an engine's list has every tenant's items: ask for each of yours by its id"
            raise RequestError(message, status=403, code="listing_forbidden")
        homes = [await self._find(each, caller) for each in use.named]
        return homes[0] if homes else None

    def note(self, use: StoredUse, caller: Caller, worker: WorkerView, found: list[StoredId]) -> None:
        """For the ids in a successful reply, before its client can have them."""
        sessions, now_s = self._placer.sessions, time.monotonic()
        for stored in found:
            key = stored_key(stored, caller)
            is_new = stored not in use.named or sessions.home(key, now_s) != worker.id
            if self._has_room_in_sessions():
                sessions.bind(key, worker.id, now_s)
            if is_new:
                self._record.add(Entry(caller.digest, key, worker.id))
        self._placer.replicas.note_change(worker)

    def note_found(self, stored: StoredId, caller: Caller, worker: WorkerView) -> None:
        """A worker has proved to have an id that the router had forgotten."""
        self.note(NO_USE, caller, worker, [stored])

    def _has_room_in_sessions(self) -> bool:
        """Most stored ids are never used, and must not push out named sessions while the record has them."""
        sessions = self._placer.sessions
        return len(sessions) < sessions.rules.limit // 2 or not self._record.is_kept

    async def _find(self, stored: StoredId, caller: Caller) -> str | None:
        key = stored_key(stored, caller)
        if not caller.tenant:
            try:
                return await self._look(key, caller)
            except RequestError:
                return None
        if home := await self._look(key, caller):
            return home
        await asyncio.sleep(SECOND_LOOK_S)
        if home := await self._look(key, caller):
            return home
        raise RequestError("this tenant has nothing stored with that id", status=404, code="not_found")

    async def _look(self, key: int, caller: Caller) -> str | None:
        sessions = self._placer.sessions
        if home := sessions.home(key, time.monotonic()):
            return home
        if home := await self._record.worker_of(caller.digest, key):
            sessions.bind(key, home, time.monotonic())
        return home
