"""The supervisor's end of the link to one serving process: it makes that process's calls on the dispatcher."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from worker.protocol.errors import RequestError, own_fault

from ..dispatch.contract import Ending
from ..dispatch.live import LiveAttempt, LiveDispatcher, LiveRequest
from ..proxy.front_end import FleetStatus, ProxyStats
from . import messages
from .link import Link
from .messages import ToServing, ToSupervisor
from .tokenizations import Tokenizations

log = logging.getLogger("warmroute.router")


class _Call(Struct):
    """One request of the serving process."""

    number: int
    request: LiveRequest
    waiting: asyncio.Task[None] | None = None  # for its next attempt
    attempt: LiveAttempt | None = None


class ServedLink:
    def __init__(self, dispatcher: LiveDispatcher, status: FleetStatus, tokenizations: Tokenizations) -> None:
        self.stats = ProxyStats()
        self.heard_s: float | None = None  # since it began to serve
        self._link: Link[ToServing, ToSupervisor] = Link(ToSupervisor, self._receive)
        self._dispatcher = dispatcher
        self._status = status
        self._tokenizations = tokenizations
        self._calls: dict[int, _Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def connect(self, sock: socket.socket) -> None:
        await self._link.connect(sock)

    async def wait_lost(self) -> None:
        await self._link.lost.wait()

    def send(self, message: ToServing) -> None:
        self._link.send(message)

    def close(self) -> None:
        """The requests that the process had open went with it."""
        for number in list(self._calls):
            self._close(number, Ending())
        self._link.close()

    def _receive(self, message: ToSupervisor) -> None:
        """A fault in one request must not cut off the process's others."""
        try:
            self._obey(message)
        except Exception as error:
            log.error("a request met a fault in the router", exc_info=error)
            if isinstance(message, messages.Open | messages.Next):
                self.send(messages.Refused.of(message.number, own_fault()))

    def _obey(self, message: ToSupervisor) -> None:
        match message:
            case messages.Open():
                self._open(message)
            case messages.Ask():
                self._start(self._answer(message))
            case messages.Heartbeat():
                self.stats = message.stats
                self.heard_s = time.monotonic()
            case messages.Close():
                self._close(message.number, message.ending)
            case _:
                if call := self._calls.get(message.number):  # if not, it was refused
                    self._go_on(call, message)

    def _go_on(self, call: _Call, message: ToSupervisor) -> None:
        if isinstance(message, messages.Next):
            self._next(call, message)
            return
        assert call.attempt is not None
        match message:
            case messages.PrefillLegEnded():
                call.attempt.prefill_leg_ended(message.facts)
            case messages.PrefillDone():
                call.attempt.prefill_done()
            case messages.Output():
                call.attempt.output(message.is_tool_call)
            case messages.End():
                call.attempt.end(message.facts)
            case messages.ShowBody():
                call.attempt.show_body(message.body, message.credentials)
            case messages.Stored():
                call.attempt.stored(message.ids)

    def _open(self, message: messages.Open) -> None:
        try:
            self._calls[message.number] = _Call(message.number, self._dispatcher.open_now(message.arrival))
        except RequestError as error:
            self.send(messages.Refused.of(message.number, error))
        else:
            if message.confirm:
                self.send(messages.Opened(message.number))

    def _next(self, call: _Call, message: messages.Next) -> None:
        """Most requests are placed at once, and get no task."""
        request, tokenized = call.request, self._tokenizations.unpack_request(message.variants)
        if request.needs_checks(tokenized):
            call.waiting = self._start(self._wait(call, partial(request.next, tokenized)))
            return
        try:
            attempt = request.next_now(tokenized)
        except Exception as error:
            self._refuse(call, error)
            return
        if attempt:
            self._give(call, attempt)
        else:
            call.waiting = self._start(self._wait(call, request.wait))

    async def _wait(self, call: _Call, wait: Callable[[], Coroutine[Any, Any, LiveAttempt]]) -> None:
        try:
            self._give(call, await wait())
        except Exception as error:
            self._refuse(call, error)
        call.waiting = None

    def _give(self, call: _Call, attempt: LiveAttempt) -> None:
        call.attempt = attempt
        legs = [replace(leg, tokenization=self._tokenizations.number_of(leg.tokenization)) for leg in attempt.legs]
        self.send(messages.Attempted(call.number, legs, attempt.wants_body))

    def _refuse(self, call: _Call, error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("a request met a fault in the router", exc_info=error)
            error = own_fault()
        self.send(messages.Refused.of(call.number, error))

    def _close(self, number: int, ending: Ending) -> None:
        if call := self._calls.pop(number, None):
            if call.waiting:
                call.waiting.cancel()
            call.request.close(ending)

    async def _answer(self, message: messages.Ask) -> None:
        try:
            ask = self._status.readiness if message.question == "readiness" else self._status.model_cards
            self.send(messages.Answer(message.number, await ask()))
        except RequestError as error:
            self.send(messages.Refused.of(message.number, error))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
