"""One simulated request's client: it takes the request to the workers that the dispatcher names, and reports back."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from worker.protocol.errors import RequestError
from worker.protocol.stream_events import Usage
from worker.rendering.chat import COMPLETIONS

from ...dispatch.attempt import Attempt
from ...dispatch.contract import Arrival, Ending, Facts
from ...dispatch.legs import copy_wait_s
from ...scheduling.request import TokenizedRequest
from ...scheduling.tenants import Caller
from .engine import SimulatedEngine
from .results import Served
from .routers import SimulatedRouter

if TYPE_CHECKING:
    from .simulation import Simulation


class _PrefillCall:
    """The prefill leg, which asks for one token."""

    output_tokens = 1
    is_received = False

    def __init__(self, request: TokenizedRequest, on_end: Callable[[int], None], refuse: Callable[[], None]) -> None:
        self.request = request
        self._on_end = on_end
        self._refuse = refuse
        self._cached_tokens = 0

    def first_token(self, cached_tokens: int) -> None:
        self._cached_tokens = cached_tokens

    def end(self) -> None:
        self._on_end(self._cached_tokens)

    def refuse(self) -> None:
        self._refuse()


class Client:
    """It is also the `Call` on the worker that decodes."""

    def __init__(
        self, simulation: "Simulation", router: SimulatedRouter, index: int, request: TokenizedRequest
    ) -> None:
        self.request = request
        self.output_tokens = simulation.trace.requests[index].output_tokens
        self.is_received = False
        self._index = index
        self._simulation = simulation
        self._clock = simulation.clock
        self._router = router
        self._arrival_s = simulation.clock.now_s
        caller = Caller(self.request.traits.tenant, may_pin=True)
        arrival = Arrival("", COMPLETIONS, self._arrival_s, caller, takes_two_legs=True)
        self._opened = router.dispatcher.open(arrival, self._arrival_s)
        self._cached_tokens = 0
        self._first_token_s = 0.0
        self._attempt: Attempt

    def start(self) -> None:
        self._opened.next(self.request, self._settle, self._clock.now_s)
        self._router.settle()

    def first_token(self, cached_tokens: int) -> None:
        if not self.is_received:
            self._cached_tokens = cached_tokens
        self._first_token_s = self._clock.now_s
        if self.request.traits.streamed:
            self._show_first_token()

    def end(self) -> None:
        if not self.request.traits.streamed:
            self._show_first_token()
        served = Served(
            arrival_s=self._arrival_s,
            ttft_s=self._first_token_s - self._arrival_s,
            latency_s=self._clock.now_s - self._arrival_s,
            prompt_tokens=self.request.tokens,
            cached_tokens=self._cached_tokens,
            worker_id=self._attempt.worker.id,
            output_tokens=self.output_tokens,
            session=self._simulation.trace.requests[self._index].session,
        )
        self._finish(200, Usage(self.request.tokens, self._cached_tokens, self.output_tokens))
        self._simulation.complete(self._index, served)

    def refuse(self) -> None:
        self._finish(400, Usage())
        self._simulation.fail(self._index, "too_large_for_cache")

    def _settle(self, outcome: Attempt | RequestError) -> None:
        if isinstance(outcome, RequestError):
            self._close(outcome.status)
            self._simulation.fail(self._index, outcome.code or "refused")
            return
        self._attempt = outcome
        if outcome.prefill:
            call = _PrefillCall(self.request, self._hand_over, self.refuse)
            self._after_copy(outcome.prefill, lambda engine: engine.receive(call))
        else:
            self._after_copy(outcome, self._send)

    def _after_copy(self, leg: Attempt, go_on: Callable[[SimulatedEngine], None]) -> None:
        match, engine = leg.active.match, self._simulation.engines[leg.worker.id]
        if match.source:
            source = self._simulation.engines[match.source.id]
            self._copy(source, engine, match.tokens, copy_wait_s(leg.worker, match.own_tokens, match.tokens), go_on)
        else:
            go_on(engine)

    def _copy(
        self,
        source: SimulatedEngine,
        engine: SimulatedEngine,
        most_tokens: int,
        within_s: float,
        go_on: Callable[[SimulatedEngine], None],
    ) -> None:
        start = engine.held_tokens(self.request)
        tokens = min(most_tokens, source.held_tokens(self.request)) - start
        if tokens <= 0:
            go_on(engine)
            return
        tokens, seconds = self._simulation.network.send(source, tokens, within_s)

        def arrive() -> None:
            engine.take_copy(self.request, start, start + tokens)
            engine.count_copy(tokens, seconds)
            self._simulation.moved["copied_tokens"] += tokens
            go_on(engine)

        self._clock.after(seconds, arrive)

    def _hand_over(self, cached_tokens: int) -> None:
        attempt, simulation = self._attempt, self._simulation
        assert attempt.prefill is not None
        self.is_received = True
        self._cached_tokens = cached_tokens
        attempt.prefill_leg_ended(Facts(200, usage=Usage(self.request.tokens, cached_tokens)), self._clock.now_s)
        self._clock.after(0, self._router.changed)
        source, engine = simulation.engines[attempt.prefill.worker.id], simulation.engines[attempt.worker.id]
        tokens, seconds = simulation.network.send(source, self.request.tokens - engine.held_tokens(self.request))
        simulation.moved["split_requests"] += 1
        if attempt.worker.peering.copies:
            engine.count_copy(tokens, seconds)
        self._clock.after(seconds, self._send, engine)

    def _send(self, engine: SimulatedEngine) -> None:
        engine.receive(self)
        # Only its hashes are read from here on, and an overloaded fleet queues gigabytes of tokens.
        self.request.prompts = [b""]

    def _show_first_token(self) -> None:
        self._attempt.prefill_done(self._clock.now_s)
        self._attempt.output(self._clock.now_s)
        self._clock.after(0, self._router.changed)

    def _finish(self, status: int, usage: Usage) -> None:
        self._attempt.end(Facts(status, usage=usage), self._clock.now_s)
        self._clock.after(0, self._router.changed)
        self._close(status)

    def _close(self, status: int) -> None:
        self._opened.close(Ending.of_status(status), self._clock.now_s)
