"""What the simulated engines share: how long a step takes, and the loop that takes steps."""

import math
from abc import ABC, abstractmethod
from typing import Protocol

from msgspec import Struct
from msgspec.structs import astuple, replace

from worker.protocol.feed import Load, Moves

from ...scheduling.request import TokenizedRequest
from .clock import Clock

STEP_TOKENS = 8192


class Timing(Struct, frozen=True):
    """The terms of a step's time. The defaults are estimates for an 8B model on an H100, from its FLOPs and bytes."""

    step_s: float = 7e-3
    token_s: float = 27e-6  # for each token computed
    pair_s: float = 1.16e-9  # for each query and key in prefill
    context_s: float = 43e-9  # for each token of context that decode reads
    restore_s: float = 2.7e-6  # for each token copied from the host tier

    def at_rates(self, prefill_tokens_per_s: float | None, decode_tokens_per_s: float | None) -> "Timing":
        """Scaled to a short prompt's prefill rate, and to one short stream's decode rate."""
        compute = 1 / (prefill_tokens_per_s * self.token_s) if prefill_tokens_per_s else 1.0
        memory = 1.0
        if decode_tokens_per_s:
            memory_s = 1 / decode_tokens_per_s - compute * self.token_s  # the part of a decode step that is not compute
            memory = max(memory_s, 0.01 / decode_tokens_per_s) / self.step_s
        return Timing(
            self.step_s * memory,
            self.token_s * compute,
            self.pair_s * compute,
            self.context_s * memory,
            self.restore_s * memory,
        )

    def reshaped(self, attention: float, context: float, restore: float) -> "Timing":
        """Changes the ratios between the terms, which the router's cost model takes as fixed."""
        return Timing(
            self.step_s, self.token_s, self.pair_s * attention, self.context_s * context, self.restore_s * restore
        )

    def slowed(self, factor: float) -> "Timing":
        return Timing(*(seconds * factor for seconds in astuple(self)))

    def prefill_s(self, start: int, end: int) -> float:
        return (end - start) * (self.token_s + self.pair_s * (start + end) / 2)

    def decode_s(self, requests: int, context_tokens: int) -> float:
        return requests * self.token_s + context_tokens * self.context_s


class Call(Protocol):
    """A request on an engine, with the callbacks by which the engine answers it."""

    request: TokenizedRequest
    output_tokens: int
    is_received: bool  # its prompt's KV has come from a prefill worker

    def first_token(self, cached_tokens: int) -> None: ...

    def end(self) -> None: ...

    def refuse(self) -> None: ...


class Publisher(Protocol):
    """Takes an engine's KV cache events, for its feed."""

    def __call__(self, moves: Moves) -> None: ...


class SimulatedEngine(ABC):
    """An engine's step loop. Identical decode steps run as one event, which is cut short when a request arrives."""

    def __init__(self, clock: Clock, timing: Timing, publish: Publisher) -> None:
        self.busy_s = 0.0
        self.copy_totals = Load()
        self._clock = clock
        self._timing = timing
        self._publish = publish
        self._stepping = False
        # The present run of identical steps.
        self._started_s = 0.0
        self._step_s = 0.0
        self._repeats = 0
        self._run_number = 0  # tells its end event from those of runs that were cut short

    def receive(self, call: Call) -> None:
        self._enqueue(call)
        if not self._stepping:
            self._stepping = True
            self._clock.after(0, self._start)
        elif self._repeats > 1:
            begun_steps = math.floor((self._clock.now_s - self._started_s) / self._step_s) + 1
            self._end_after(min(self._repeats, begun_steps))

    def report(self) -> Load:
        totals = self.copy_totals
        return replace(self.load(), copies=totals.copies, copy_tokens=totals.copy_tokens, copy_s=totals.copy_s)

    def count_copy(self, tokens: int, seconds: float) -> None:
        totals = self.copy_totals
        self.copy_totals = Load(
            copies=totals.copies + 1, copy_tokens=totals.copy_tokens + tokens, copy_s=totals.copy_s + seconds
        )

    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    def held_tokens(self, request: TokenizedRequest) -> int:
        """How much of the prompt it has in either tier."""

    @abstractmethod
    def take_copy(self, request: TokenizedRequest, start: int, end: int) -> None:
        """Puts these tokens' whole blocks into the host tier, if it still has those before them."""

    @abstractmethod
    def _enqueue(self, call: Call) -> None: ...

    @abstractmethod
    def _plan(self) -> tuple[float, int] | None:
        """The next step's length and how many times it can repeat unchanged, or None when there is no work."""

    @abstractmethod
    def _commit(self, repeats: int) -> None: ...

    def _start(self) -> None:
        planned = self._plan()
        self._stepping = planned is not None
        if planned:
            self._started_s = self._clock.now_s
            self._step_s, repeats = planned
            self._end_after(repeats)

    def _end_after(self, repeats: int) -> None:
        self._repeats = repeats
        self._run_number += 1
        self._clock.at(self._started_s + repeats * self._step_s, self._finish, self._run_number)

    def _finish(self, run_number: int) -> None:
        if run_number == self._run_number:
            repeats = self._repeats
            self._repeats = 0
            self.busy_s += repeats * self._step_s
            self._commit(repeats)
            self._start()
