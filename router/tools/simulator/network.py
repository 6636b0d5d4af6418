"""The links over which simulated workers send each other KV."""

from .clock import Clock
from .engine import SimulatedEngine

TOKEN_BYTES = 128 << 10  # of an 8B model's KV
LATENCY_S = 0.005


class Network:
    """Each worker sends one transfer at a time, in the order in which they are asked for."""

    def __init__(self, clock: Clock, gb_per_s: float) -> None:
        self._clock = clock
        self._token_s = TOKEN_BYTES / (gb_per_s * 1e9)
        self._free_s: dict[SimulatedEngine, float] = {}

    def send(self, source: SimulatedEngine, tokens: int, within_s: float = float("inf")) -> tuple[int, float]:
        """How many of the tokens arrive within the time, and when the transfer ends, in seconds from now."""
        now_s = self._clock.now_s
        wait_s = max(0.0, self._free_s.get(source, 0.0) - now_s) + LATENCY_S
        sent_tokens = int(min(tokens, max(0.0, within_s - wait_s) / self._token_s))
        if sent_tokens:
            self._free_s[source] = now_s + wait_s - LATENCY_S + sent_tokens * self._token_s
        return sent_tokens, min(within_s, wait_s + tokens * self._token_s)
