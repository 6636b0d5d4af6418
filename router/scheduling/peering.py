"""How a worker can exchange KV with others."""

import math
from collections.abc import Hashable

from msgspec import Struct

FAILURES_TO_REST = 3
REST_S = 60.0


class Peering(Struct, frozen=True):
    identity: Hashable = None  # KV moves only between equal ones
    transfer: str | None = None  # the name of its protocol for split requests
    needs_partner: bool = False  # it serves only split requests
    bootstrap_port: int | None = None
    copies: bool = False  # whether it takes and gives copies
    peer_port: int | None = None  # of vLLM's peer tier. Without one it copies as our worker does, and reports the time

    @property
    def pairing(self) -> Hashable:
        """A prefill and a decode worker can share a request if this is equal."""
        return self.identity, self.transfer


class CopyFailures:
    """A worker whose copies keep failing is priced without them, and tries one again every minute."""

    def __init__(self) -> None:
        self.in_a_row = 0
        self._until_s = -math.inf

    @property
    def are_lasting(self) -> bool:
        return self.in_a_row >= FAILURES_TO_REST

    def allow_trial(self, now_s: float) -> bool:
        return now_s >= self._until_s

    def note(self, copies: int, failures: int, now_s: float) -> None:
        self.in_a_row = 0 if copies > 0 else self.in_a_row + max(0, failures)
        if failures > 0:
            self._until_s = now_s + REST_S
