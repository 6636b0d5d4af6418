"""The dispatcher on an event loop: it reads the clock, and waits where the core would call back."""

import asyncio
import time
from collections.abc import Mapping

from msgspec.structs import replace

from worker.protocol.errors import RequestError
from worker.rendering.chat import GENERATING_PATHS

from ..fleet.model_lookups import ModelLookups
from ..fleet.salt_checks import SaltChecks
from ..scheduling.request import NO_USE, StoredId, TokenizedRequest
from .attempt import Attempt
from .contract import Arrival, Ending, Facts
from .dispatcher import Dispatcher
from .model_waits import ModelWaits
from .owners import Owners
from .queue_timer import QueueTimer
from .request import HeldError, Request
from .restrictions import Restrictions, is_at


class LiveDispatcher:
    """Implements `Dispatching`. A router has one, however many processes serve its port."""

    def __init__(
        self, core: Dispatcher, owners: Owners, salt_checks: SaltChecks, lookups: ModelLookups | None = None
    ) -> None:
        self.core = core
        self.lookups = lookups
        self.owners = owners
        self.salt_checks = salt_checks
        self.timer = QueueTimer(core.queue)
        self.model_waits = ModelWaits(core.workers, core.queue)

    async def open(self, arrival: Arrival) -> "LiveRequest":
        return self.open_now(arrival)

    def open_now(self, arrival: Arrival) -> "LiveRequest":
        return LiveRequest(self, self.core.open(arrival, time.monotonic()))


class LiveRequest:
    """Implements `OpenRequest`."""

    __slots__ = ("_core", "_dispatcher", "_is_new", "_outcome", "_settled", "_tokenized")

    def __init__(self, dispatcher: LiveDispatcher, core: Request) -> None:
        self._dispatcher = dispatcher
        self._core = core
        self._is_new = True
        self._outcome: Attempt | RequestError | None = None
        self._settled: asyncio.Future[None] | None = None
        self._tokenized: TokenizedRequest

    async def next(self, tokenized: TokenizedRequest) -> "LiveAttempt":
        if self._is_new and self._lacks_model(tokenized):
            await self._look_for_model(tokenized)
        if self._is_new and self._dispatcher.model_waits.is_cold(tokenized.traits.model):
            await self._wait_for_worker(tokenized)
        if self._is_restricted(tokenized):
            if self._dispatcher.model_waits.is_held(tokenized.traits.model):  # its checks would send prompts
                self._core.let_in(tokenized, time.monotonic())
                await self._wait_out_holds()
            await self._keep_tenants_apart(tokenized)
        return self.next_now(tokenized) or await self.wait()

    def needs_checks(self, tokenized: TokenizedRequest) -> bool:
        """Whether `next` may have to wait before it joins the queue."""
        if not self._is_new:
            return False
        is_cold = self._dispatcher.model_waits.is_cold(tokenized.traits.model)
        return is_cold or self._is_restricted(tokenized) or self._lacks_model(tokenized)

    def next_now(self, tokenized: TokenizedRequest) -> "LiveAttempt | None":
        """None if the request is held. Then `wait` gives its attempt."""
        self._is_new = False
        self._tokenized = tokenized
        self._core.next(tokenized, self._settle, time.monotonic())
        if self._outcome is None:
            self._expect_outcome()
        return None if self._outcome is None or isinstance(self._outcome, HeldError) else self._take_outcome()

    async def wait(self) -> "LiveAttempt":
        while True:
            if self._outcome is None:
                assert self._settled is not None
                await self._settled
            if not isinstance(self._outcome, HeldError):
                return self._take_outcome()
            self._outcome = self._settled = None
            await self._wait_out_holds()
            self._core.join_queue(self._tokenized, self._settle, time.monotonic())
            if self._outcome is None:
                self._expect_outcome()

    def close(self, ending: Ending) -> None:
        self._core.close(ending, time.monotonic())
        self._dispatcher.timer.changed()

    def _expect_outcome(self) -> None:
        self._settled = asyncio.get_running_loop().create_future()
        self._dispatcher.timer.held(time.monotonic())

    async def _wait_out_holds(self) -> None:
        """Raises RequestError."""
        started_s = time.monotonic()
        try:
            while True:
                try:
                    return self._core.check_hold()
                except HeldError as held:
                    route = held.route
                await self._dispatcher.model_waits.wait_for_release(route)
        finally:
            self._core.record.held_s += time.monotonic() - started_s

    def _take_outcome(self) -> "LiveAttempt":
        outcome = self._outcome
        self._outcome = self._settled = None
        if isinstance(outcome, Attempt):
            return LiveAttempt(self._dispatcher, outcome)
        assert outcome is not None
        raise outcome

    def _settle(self, outcome: Attempt | RequestError) -> None:
        self._outcome = outcome
        if self._settled and not self._settled.done():
            self._settled.set_result(None)

    def _is_restricted(self, tokenized: TokenizedRequest) -> bool:
        return self._is_new and (self._core.caller.isolated or tokenized.traits.stored != NO_USE)

    def _lacks_model(self, tokenized: TokenizedRequest) -> bool:
        lookups = self._dispatcher.lookups
        return lookups is not None and lookups.is_unknown(tokenized.traits.model)

    async def _look_for_model(self, tokenized: TokenizedRequest) -> None:
        """The request was hashed as the base model's, whose blocks an adapter cannot hit."""
        assert self._dispatcher.lookups is not None
        self._core.describe(tokenized)
        await self._dispatcher.lookups.look_again()
        if not self._lacks_model(tokenized):
            tokenized.set_unmatched()

    async def _wait_for_worker(self, tokenized: TokenizedRequest) -> None:
        """The request was read while nobody knew how that worker tokenizes, so its hashes mean nothing."""
        started_s = time.monotonic()
        self._core.let_in(tokenized, started_s)
        try:
            await self._dispatcher.model_waits.wait_for_worker(tokenized.traits.model)
        finally:
            self._core.record.held_s += time.monotonic() - started_s
        tokenized.set_unmatched()

    async def _keep_tenants_apart(self, tokenized: TokenizedRequest) -> None:
        dispatcher, request, traits = self._dispatcher, self._core, tokenized.traits
        request.describe(tokenized)
        home_id = await dispatcher.owners.home_of(traits.stored, request.caller)
        request.restrictions = replace(
            request.restrictions or Restrictions(), home_id=home_id, may_search=not request.caller.tenant
        )
        if not request.caller.tenant:
            if traits.stored.named and home_id is None:  # a guess at its worker must not stick
                tokenized.set_traits(replace(traits, session=None, strict=False))
            return
        path = request.record.path.rstrip("/")
        if path in GENERATING_PATHS and dispatcher.core.tenants.keeps_several_apart:
            request.restrictions.salted_path = path
            await dispatcher.salt_checks.prepare(traits.model, path)


class LiveAttempt:
    """Implements `OpenAttempt`."""

    __slots__ = ("_core", "_dispatcher", "legs", "wants_body")

    def __init__(self, dispatcher: LiveDispatcher, core: Attempt) -> None:
        self.legs = core.legs
        self.wants_body = core.wants_body
        self._dispatcher = dispatcher
        self._core = core

    def show_body(self, body: bytes, credentials: Mapping[str, str]) -> None:
        self._core.show_body(body, credentials, time.monotonic())

    def served_by(self, endpoint: str) -> None:
        """A gateway says where the request really went, as IP:PORT. An endpoint that is no worker changes nothing."""
        core = self._core
        workers = (worker for worker in self._dispatcher.core.placer.workers if is_at(worker, {endpoint}))
        if not is_at(core.worker, {endpoint}) and (worker := next(workers, None)):
            core.served_by(worker, time.monotonic())
            self.legs = core.legs

    def prefill_leg_ended(self, facts: Facts) -> None:
        self._core.prefill_leg_ended(facts, time.monotonic())
        self._dispatcher.timer.changed()

    def prefill_done(self) -> None:
        self._core.prefill_done(time.monotonic())
        self._dispatcher.timer.changed()

    def output(self, is_tool_call: bool = False) -> None:
        core = self._core
        core.output(time.monotonic(), is_tool_call)
        if core.tokenized.traits.stored.named and core.tokenized.traits.session is None:
            self._dispatcher.owners.note_found(core.tokenized.traits.stored.named[0], core.caller, core.worker)

    def stored(self, ids: list[StoredId]) -> None:
        core = self._core
        self._dispatcher.owners.note(core.tokenized.traits.stored, core.caller, core.worker, ids)

    def end(self, facts: Facts) -> None:
        self._core.end(facts, time.monotonic())
        self._dispatcher.timer.changed()
