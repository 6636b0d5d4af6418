"""The supervisor's dispatcher, as a serving process sees it. Only `next`, and `open` under a limit, wait for it."""

import asyncio
import itertools
from collections.abc import Mapping
from typing import Any, Literal

from worker.protocol.errors import RequestError

from ..dispatch.contract import Arrival, Ending, Facts, Leg
from ..scheduling.request import StoredId, TokenizedRequest
from . import messages
from .link import Link
from .messages import ToServing, ToSupervisor
from .tokenizations import Tokenizations

Reply = messages.Opened | messages.Attempted | messages.Answer | messages.Refused


class RemoteDispatcher:
    """Implements `Dispatching` and `FleetStatus`."""

    def __init__(self, link: Link[ToSupervisor, ToServing], tokenizations: Tokenizations) -> None:
        self.link = link
        self.tokenizations = tokenizations
        self._confirms_open = False
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Reply]] = {}  # that are expected, or have come and are not yet read
        self._is_lost = False

    def confirm_open(self, confirms: bool) -> None:
        """Where tenants have limits, a request over one must be refused before it costs any tokenizing."""
        self._confirms_open = confirms

    async def open(self, arrival: Arrival) -> "RemoteRequest":
        request = RemoteRequest(self, next(self._numbers))
        self.expect(request.number)  # a refusal may come at any time from now on
        send = self.link.send if self._confirms_open else self.link.send_soon
        send(messages.Open(request.number, arrival, self._confirms_open))
        if self._confirms_open:
            try:
                await self.reply_to(request.number)
            except BaseException:
                request.close(Ending())
                raise
        return request

    async def readiness(self) -> Any:
        return await self._ask("readiness")

    async def model_cards(self) -> Any:
        return await self._ask("model_cards")

    def expect(self, number: int) -> None:
        if number not in self._replies:
            self._replies[number] = asyncio.get_running_loop().create_future()
            if self._is_lost:
                self.receive(_orphaned(number))

    def forget(self, number: int) -> None:
        self._replies.pop(number, None)

    async def reply_to(self, number: int) -> Reply:
        """Raises the RequestError of a refusal."""
        try:
            reply = await self._replies[number]
        finally:
            self.forget(number)
        if isinstance(reply, messages.Refused):
            raise reply.error()
        return reply

    def receive(self, reply: Reply) -> None:
        expected = self._replies.get(reply.number)
        if expected and not expected.done():
            expected.set_result(reply)

    def lose(self) -> None:
        """The supervisor has gone. Replies that have begun go on, and nothing else can."""
        self._is_lost = True
        for number in self._replies:
            self.receive(_orphaned(number))

    async def _ask(self, question: Literal["readiness", "model_cards"]) -> Any:
        number = next(self._numbers)
        self.expect(number)
        self.link.send(messages.Ask(number, question))
        reply = await self.reply_to(number)
        assert isinstance(reply, messages.Answer)
        return reply.document


class RemoteRequest:
    """Implements `OpenRequest`."""

    def __init__(self, dispatcher: RemoteDispatcher, number: int) -> None:
        self.number = number
        self._dispatcher = dispatcher

    async def next(self, tokenized: TokenizedRequest) -> "RemoteAttempt":
        dispatcher = self._dispatcher
        dispatcher.expect(self.number)
        dispatcher.link.send(messages.Next(self.number, dispatcher.tokenizations.pack_request(tokenized)))
        reply = await dispatcher.reply_to(self.number)
        assert isinstance(reply, messages.Attempted)
        for leg in reply.legs:
            leg.tokenization = dispatcher.tokenizations.profile_of(leg.tokenization)
        return RemoteAttempt(dispatcher.link, self.number, tuple(reply.legs), reply.wants_body)

    def close(self, ending: Ending) -> None:
        self._dispatcher.forget(self.number)
        self._dispatcher.link.send_soon(messages.Close(self.number, ending))


class RemoteAttempt:
    """Implements `OpenAttempt`."""

    def __init__(
        self, link: Link[ToSupervisor, ToServing], number: int, legs: tuple[Leg, ...], wants_body: bool
    ) -> None:
        self.legs = legs
        self.wants_body = wants_body
        self._link = link
        self._number = number

    def show_body(self, body: bytes, credentials: Mapping[str, str]) -> None:
        self._link.send_soon(messages.ShowBody(self._number, body, dict(credentials)))

    def prefill_leg_ended(self, facts: Facts) -> None:
        self._link.send_soon(messages.PrefillLegEnded(self._number, facts))

    def prefill_done(self) -> None:
        self._link.send_soon(messages.PrefillDone(self._number))

    def output(self, is_tool_call: bool = False) -> None:
        self._link.send_soon(messages.Output(self._number, is_tool_call))

    def stored(self, ids: list[StoredId]) -> None:
        self._link.send(messages.Stored(self._number, ids))

    def end(self, facts: Facts) -> None:
        self._link.send_soon(messages.End(self._number, facts))


def _orphaned(number: int) -> messages.Refused:
    return messages.Refused.of(number, RequestError("the router is stopping", status=503, code="stopping"))
