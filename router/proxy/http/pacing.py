"""Spreads a burst of new requests over iterations of the event loop, so that probes, streams and health checks run."""

import asyncio
import time
from collections import deque

LEAST_COST_BYTES = 8 << 10  # placing any request takes about as long as reading so much of a body
ITERATION_BYTES = 64 << 10  # of request bodies admitted in one iteration
BYTES_PER_S = 4 << 20  # an iteration that other work has made long admits more, so that new requests never starve
ACCEPTING_S = 0.05  # the longest that requests wait while new connections are accepted


class Pacer:
    """Admits a budget of request bytes in each iteration of the event loop.

    The loop accepts one connection in each iteration, and a probe's waits behind all others. So accepting goes first.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._allowed_bytes = ITERATION_BYTES
        self._accepted = False
        self._admitted_s: float | None = None  # when requests were last admitted; None while the pacer is idle

    def note_connection(self) -> None:
        self._accepted = True

    def wait(self, body_bytes: int) -> asyncio.Future[None] | None:
        """None if the request may start at once."""
        loop = asyncio.get_running_loop()
        cost_bytes = max(LEAST_COST_BYTES, body_bytes)
        if self._admitted_s is None:
            self._admitted_s = time.monotonic()
            self._allowed_bytes = ITERATION_BYTES
            loop.call_soon(self._next_iteration)
        if self._allowed_bytes > 0 and not self._waiting and not self._is_accepting():
            self._allowed_bytes -= cost_bytes
            return None
        waiter = loop.create_future()
        self._waiting.append((cost_bytes, waiter))
        return waiter

    def _is_accepting(self) -> bool:
        return self._accepted and self._admitted_s is not None and time.monotonic() - self._admitted_s < ACCEPTING_S

    def _next_iteration(self) -> None:
        if not self._waiting:
            self._admitted_s = None
            self._accepted = False
            return
        if not self._is_accepting():
            self._admit()
        self._accepted = False
        asyncio.get_running_loop().call_soon(self._next_iteration)

    def _admit(self) -> None:
        now_s = time.monotonic()
        elapsed_s = 0.0 if self._accepted else now_s - (self._admitted_s or now_s)
        self._admitted_s = now_s
        self._allowed_bytes = ITERATION_BYTES + round(elapsed_s * BYTES_PER_S)
        while self._waiting and self._allowed_bytes > 0:
            cost_bytes, waiter = self._waiting.popleft()
            if not waiter.cancelled():
                self._allowed_bytes -= cost_bytes
                waiter.set_result(None)
