"""The step loop: a thread that runs the scheduler's plans on the model.

One lock guards the scheduler. The model runs outside it, so callers never wait for a step. On a device that
works by itself, each step is planned and launched before the one in flight is waited for.

Grammars work out their masks on other threads. A request whose mask is late sits out a step, and delays no other.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from ..protocol.errors import RequestError, own_fault
from ..protocol.feed import Moves
from .plan import Runner, Sampled
from .request import Output, Request
from .scheduler import Scheduler, Step

log = logging.getLogger("warmroute.engine")

PIN_EXPIRY_INTERVAL_S = 0.25
MASK_WAIT_S = 0.002  # most masks take far less
CLOSE_WAIT_S = 10.0

Deliver = Callable[[Output], None]
_Result = TypeVar("_Result")


class StepObserver(Protocol):
    """Follows the cache and the queue from outside the step loop. In a serving worker it is the `Feed`."""

    def publish(self, moves: Moves, reset: bool) -> None:
        """Blocks have changed tier or left the cache. `reset` is true if a reset, not eviction, caused that."""

    def note_queue(self, waiting: bool) -> None:
        """Called at each step, with whether any request is left waiting."""


class StepLoop:
    """Schedules, launches and commits steps on a thread of its own, until it is closed or a step fails.

    The observer and each request's `Deliver` are called in order, under the scheduler's lock, and must not block.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler, observer: StepObserver | None = None) -> None:
        self.failure: str | None = None
        self._observer = observer
        self._runner = runner
        self._scheduler = scheduler
        self._deliveries: dict[Request, Deliver] = {}
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._next_expiry_s = 0.0
        self._in_flight: tuple[Step, Callable[[], Sampled]] | None = None
        self._step_started_s: float | None = None  # while the device has work
        self._grammar_threads = ThreadPoolExecutor(scheduler.limits.running_requests, "grammar")
        self._awaited_masks: set[Request] = set()
        self._thread = threading.Thread(target=self._run, name="step-loop", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        """Why it takes no requests. A failure is final, whereas a step that seemed hung may yet end."""
        started_s, timeout_s = self._step_started_s, self._scheduler.limits.step_timeout_s
        if self.failure or started_s is None or time.monotonic() - started_s <= timeout_s:
            return self.failure
        return f"the engine is hung: a step has run for longer than --step-timeout-s, which is {timeout_s:g}"

    @property
    def has_stopped(self) -> bool:
        return not self._thread.is_alive()

    @contextmanager
    def scheduler(self) -> Iterator[Scheduler]:
        with self._changed:
            yield self._scheduler

    def submit(self, requests: list[Request], deliver: Deliver) -> None:
        """Queues all of the requests, or raises and queues none."""
        with self._changed:
            if problem := self.problem:
                raise RequestError(problem, status=503)
            try:
                for request in requests:
                    self._scheduler.add(request, time.monotonic())
                    self._deliveries[request] = deliver
            except RequestError:
                self.abort(requests)
                raise
            self._changed.notify()

    def abort(self, requests: list[Request]) -> None:
        with self._changed:
            for request in requests:
                if self._deliveries.pop(request, None):
                    self._scheduler.abort(request, time.monotonic())

    def between_steps(self, job: Callable[[], _Result]) -> Future[_Result]:
        """Runs `job` on the loop's thread, when every planned step has been launched. One runs before each step."""
        future: Future[_Result] = Future()
        with self._changed:
            if problem := self.problem:
                raise RequestError(problem, status=503)
            self._jobs.append((job, future))
            self._changed.notify()
        return future

    def reset(self) -> int:
        with self._changed:
            dropped_blocks = self._scheduler.pool.reset()
            self._publish_moves(reset=True)
            return dropped_blocks

    def close(self) -> None:
        """Does not wait for ever for a step."""
        self.fail("the engine has stopped")
        self._thread.join(CLOSE_WAIT_S)

    def _run(self) -> None:
        try:
            while not self.failure:
                self._step()
        except BaseException as error:
            # Blocks were cached when planned, so after a failed step nothing in the cache can be trusted.
            self.fail(f"the engine failed: {type(error).__name__}")
            log.exception("the step loop failed; this worker serves no more requests")
        self._grammar_threads.shutdown(wait=False, cancel_futures=True)
        while self._jobs:
            _, future = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                future.set_exception(RequestError(self.failure or "", status=503))

    def _step(self) -> None:
        if self._jobs:
            self._run_job()
        if self.failure:
            return
        step = self._schedule()
        if step:
            self._step_started_s = time.monotonic()
        launched = (step, self._runner.launch(step.plan)) if step else None
        if self._runner.overlaps:  # leave the new step running on the device, and commit the previous one
            launched, self._in_flight = self._in_flight, launched
        if launched:
            step, wait = launched
            self._commit(step, wait())
        if not self._in_flight:
            self._step_started_s = None

    def _run_job(self) -> None:
        job, future = self._jobs.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    def _schedule(self) -> Step | None:
        with self._changed:
            now_s = time.monotonic()
            if now_s >= self._next_expiry_s:
                self._scheduler.pins.expire(now_s)
                self._next_expiry_s = now_s + PIN_EXPIRY_INTERVAL_S
            step = self._scheduler.schedule(now_s) if self._scheduler.busy else None
            if step and self._awaited_masks and step.is_empty:
                step = None
            self._publish_moves(reset=False)
            if self._observer:
                self._observer.note_queue(self._scheduler.has_queue)
            if not (step or self._in_flight or self._jobs or self.failure):
                self._changed.wait(PIN_EXPIRY_INTERVAL_S)
            return step

    def _commit(self, step: Step, sampled: Sampled) -> None:
        with self._changed:
            outputs = self._scheduler.commit(step, sampled.tokens, time.monotonic(), sampled.logprobs)
            self._publish_moves(reset=False)
            self._deliver(outputs)
            constrained = [output for output in outputs if output.request.constraint and not output.request.finished]
            if constrained:
                self._await_masks(constrained)

    def _await_masks(self, outputs: list[Output]) -> None:
        requests = {output.request for output in outputs}
        self._awaited_masks |= requests
        for output in outputs:
            self._grammar_threads.submit(self._advance_grammar, output)
        self._changed.wait_for(lambda: self._awaited_masks.isdisjoint(requests), MASK_WAIT_S)

    def _advance_grammar(self, output: Output) -> None:
        request = output.request
        assert request.constraint is not None and output.token is not None
        mask = failure = None
        try:
            mask = request.constraint.advance(output.token)
        except BaseException as error:  # a panic in Rust is no Exception
            failure = error if isinstance(error, RequestError) else own_fault()
        with self._changed:
            request.constraint.mask = mask
            self._awaited_masks.discard(request)
            if failure:
                self._deliver([Output(request, error=failure)])
                self.abort([request])
            self._changed.notify()

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            request = output.request
            if deliver := self._deliveries.get(request):
                try:
                    deliver(output)
                except Exception as error:
                    log.error("a request is dropped, since its reader raised %s", type(error).__name__)
                    if not self.failure:
                        self.abort([request])
                if request.finished:
                    self._deliveries.pop(request, None)

    def _publish_moves(self, *, reset: bool) -> None:
        moves = self._scheduler.pool.take_moves()
        if self._observer and (moves or reset):
            self._observer.publish(moves, reset)

    def fail(self, reason: str) -> None:
        with self._changed:
            self.failure = self.failure or reason
            self._deliver([Output(request, error=RequestError(reason, status=500)) for request in self._deliveries])
            self._deliveries.clear()
            self._changed.notify()
