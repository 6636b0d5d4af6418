"""Runs the hold queue on the event loop."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence

from worker.protocol.errors import RequestError

from ..placement.job import Job
from ..placement.placer import Counts, Placer
from ..placement.queue import HoldQueue, Placed, Priority, QueueLimits, Ticket
from ..placement.steering import Steering
from ..placement.view import WorkerView

REST_RATIO = 4  # after a pass over the queue, the loop is left alone for this many times as long
LONG_REST_S = 0.002  # freed room does not wait out a longer rest


class Waiting:
    def __init__(self, placer: Placer, limits: QueueLimits, running: Mapping[str, int]) -> None:
        self.queue = HoldQueue(placer, limits, running)
        self._placer = placer
        self._timer: asyncio.Handle | None = None
        self._due_s = self._rested_s = 0.0

    async def place(
        self, job: Job, priority: Priority, workers: Callable[[], Sequence[WorkerView]], steering: Steering | None
    ) -> Placed:
        """The caller owns the flight once this returns."""
        outcomes: list[Placed | RequestError] = []
        ticket = Ticket(job, priority, workers, outcomes.append, steering)
        self.queue.submit(ticket, time.monotonic())
        if not outcomes:
            await self._wait(ticket, outcomes)
        if isinstance(outcomes[0], RequestError):
            raise outcomes[0]
        return outcomes[0]

    async def _wait(self, ticket: Ticket, outcomes: list[Placed | RequestError]) -> None:
        settled = asyncio.Event()

        def settle(outcome: Placed | RequestError) -> None:
            outcomes.append(outcome)
            settled.set()

        ticket.settle = settle
        self._release_by(self.queue.next_release_s(ticket.arrival_s))
        try:
            await settled.wait()
        except asyncio.CancelledError:
            self.queue.withdraw(ticket)
            if outcomes and isinstance(outcomes[0], Placed):
                self._placer.finish(outcomes[0].flight, Counts(), time.monotonic())
                self._placer.breakers.dismiss(outcomes[0].flight)
            raise

    def changed(self) -> None:
        """A worker may have room now."""
        if self.queue and self._rested_s - (now_s := time.monotonic()) > LONG_REST_S:
            self.queue.release_fronts(now_s)
        self._release_by(0)

    def _release_by(self, due_s: float) -> None:
        if not self.queue:
            return
        due_s = max(due_s, self._rested_s)
        if self._timer and self._due_s <= due_s:
            return
        if self._timer:
            self._timer.cancel()
        self._due_s = due_s
        self._timer = asyncio.get_running_loop().call_later(max(0.0, due_s - time.monotonic()), self._release)

    def _release(self) -> None:
        self._timer, started_s = None, time.monotonic()
        self.queue.release(started_s)
        ended_s = time.monotonic()
        self._rested_s = ended_s + REST_RATIO * (ended_s - started_s)
        self._release_by(self.queue.next_release_s(ended_s))
