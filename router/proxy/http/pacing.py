"""Spreads a burst of new requests over turns of the event loop, so that probes, streams and health checks go on."""

import asyncio
import time
from collections import deque

LEAST_COST_BYTES = 8 << 10  # placing any request takes about as long as reading so much of a body
TURN_BYTES = 64 << 10
BYTES_PER_S = 4 << 20  # a turn that other work has made long lets in more, so that new requests are never starved
ACCEPTING_S = 0.05


class Pacer:
    """The loop accepts one connection a turn, and a probe waits behind all the others. So accepting goes first."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._allowed_bytes = TURN_BYTES
        self._accepted = False
        self._turn_s: float | None = None  # when requests were last let in; None while no turn is scheduled

    def note_connection(self) -> None:
        self._accepted = True

    def wait(self, body_bytes: int) -> asyncio.Future[None] | None:
        """None if the request may start at once."""
        loop, cost_bytes = asyncio.get_running_loop(), max(LEAST_COST_BYTES, body_bytes)
        if self._turn_s is None:
            self._turn_s, self._allowed_bytes = time.monotonic(), TURN_BYTES
            loop.call_soon(self._next_turn)
        if self._allowed_bytes > 0 and not self._waiting and not self._is_accepting():
            self._allowed_bytes -= cost_bytes
            return None
        self._waiting.append((cost_bytes, loop.create_future()))
        return self._waiting[-1][1]

    def _is_accepting(self) -> bool:
        return self._accepted and self._turn_s is not None and time.monotonic() - self._turn_s < ACCEPTING_S

    def _next_turn(self) -> None:
        if not self._waiting:
            self._turn_s, self._accepted = None, False
            return
        if not self._is_accepting():
            self._let_in()
        self._accepted = False
        asyncio.get_running_loop().call_soon(self._next_turn)

    def _let_in(self) -> None:
        now_s = time.monotonic()
        turn_s = 0.0 if self._accepted else now_s - (self._turn_s or now_s)
        self._turn_s, self._allowed_bytes = now_s, TURN_BYTES + round(turn_s * BYTES_PER_S)
        while self._waiting and self._allowed_bytes > 0:
            cost_bytes, waiter = self._waiting.popleft()
            if not waiter.cancelled():
                self._allowed_bytes -= cost_bytes
                waiter.set_result(None)
