"""Carries one client request to the workers that the dispatcher names, and their reply back."""

import asyncio
import logging
from collections.abc import Sequence

from worker.protocol.errors import RequestError
from worker.protocol.reply_scanner import Failure
from worker.protocol.stream_events import Usage

from ..dispatch.contract import ABORTED, Arrival, Breakage, Ending, Facts, Leg, NoRetryError, OpenAttempt, OpenRequest
from ..dispatch.outcomes import may_be_retried
from ..fleet.pool import TokenizationProfile
from ..prompts.preprocessor import Prepared, Preprocessor, credentials_of
from ..telemetry.request_log import Outcome
from .continuation import Continuation
from .front_end import ProxySettings
from .http.headers import Headers, end_to_end
from .http.reply import Reply, UpstreamError
from .http.request import HttpRequest
from .http.transport import ShortageError, TooLateError, Transport
from .relay import EVENT_STREAM, Delivery, FailedReplyError, Relay
from .reply_headers import NO_RETRY, edit_reply_headers, retry_after_s
from .split_sender import PrefillLegError, SplitSender
from .websocket import model_in_query, relay_frames
from .worker_bodies import plain_body, worker_body
from .worker_headers import worker_headers

log = logging.getLogger("warmroute.gateway")


class Exchange:
    """It reports facts about each attempt, and leaves it to the dispatcher whether there is another."""

    def __init__(
        self,
        request: HttpRequest,
        arrival: Arrival,
        settings: ProxySettings,
        preprocessor: Preprocessor,
        transport: Transport,
    ) -> None:
        self.ending = Ending()
        self._request = request
        self._arrival = arrival
        self._settings = settings
        self._preprocessor = preprocessor
        self._transport = transport
        self._relay = Relay(request)
        self._continuation: Continuation | None = None
        # The last worker's error, which is passed on if the request is not retried: by its status, or in its reply.
        self._refusal: tuple[Reply, Sequence[Leg]] | None = None
        self._failure: Failure | None = None
        self._prepared: Prepared

    async def run(self, opened: OpenRequest) -> None:
        """Raises RequestError if no worker's reply has reached the client whole."""
        request = self._request
        caller = self._arrival.caller
        if request.is_websocket:
            prepared = self._preprocessor.prepare_handshake(request.headers, model_in_query(request.target), caller)
        else:
            prepared = await self._preprocessor.prepare(
                request.method, request.path, request.headers, request.body, caller
            )
        self._prepared = prepared
        request.hold(len(prepared.edited_body or b""))
        if prepared.resumable:
            self._continuation = Continuation(self._preprocessor, request, prepared)
        self._relay.expect(prepared, self._continuation.transcript if self._continuation else None)
        try:
            while self.ending.outcome == "cancelled":
                await self._try_next(opened)
        finally:
            self._forget_error()

    def break_off(self, error: RequestError) -> bool:
        """Ends a reply that has begun, so that it cannot look whole. False if none has."""
        if not self._relay.begun:
            return False
        self.ending.outcome = "broken"
        self._relay.break_off(error)
        return True

    async def _try_next(self, opened: OpenRequest) -> None:
        try:
            attempt = await opened.next(self._prepared.request)
        except NoRetryError as error:
            await self._give_up(error)
            return
        self._forget_error()
        facts = Facts()
        try:
            await self._attempt(attempt, facts)
        except UpstreamError as error:
            facts.breakage = Breakage(str(error), error.unreachable, error.timed_out, 503 if error.busy else None)
        except FailedReplyError as error:
            self._failure = error.failure
            facts.breakage = Breakage(str(error), named_status=error.failure.status)
        except PrefillLegError as error:
            self._refusal = (error.refusal, attempt.legs[:1]) if error.refusal else None
        except TooLateError:
            facts.is_stale = True
        except ShortageError as error:
            facts.own_fault = True
            log.warning("the router cannot open a connection to a worker: %s", error)
            message = "the router is out of connections"
            raise RequestError(message, status=503, code="router_full", headers={"Retry-After": "1"}) from None
        except asyncio.CancelledError:
            if self._relay.complete:  # an SDK leaves as soon as it has the end
                self.ending.outcome = "served"
            facts.client_left = self.ending.outcome != "served"
            raise
        except Exception:
            facts.own_fault = True
            raise
        finally:
            attempt.end(facts)
        if self._relay.begun and self.ending.outcome == "cancelled":
            await self._resume(attempt.legs[-1])

    async def _attempt(self, attempt: OpenAttempt, facts: Facts) -> None:
        """Fills in `facts` as it goes, so that they are right if the client leaves."""
        if attempt.wants_body:
            body = self._prepared.edited_body or self._request.body
            attempt.show_body(body, credentials_of(self._request.headers, self._arrival.caller))
        if len(attempt.legs) == 1:
            await self._take_reply(await self._send(attempt.legs[0]), attempt, facts)
            return
        request, limit_bytes = self._request, self._transport.limits.max_body_bytes
        plain = plain_body(request.headers, request.body, self._prepared, limit_bytes)
        sender = SplitSender(self._transport, request, plain, attempt, self._worker_headers)
        try:
            reply = await sender.send(self._timeout_s(), self._prepared.request.traits.streamed)
            sender.watch(reply)
            await self._take_reply(reply, attempt, facts)
            if self.ending.outcome == "served":
                await sender.finish()
        finally:
            sender.close()

    async def _take_reply(self, reply: Reply, attempt: OpenAttempt, facts: Facts) -> None:
        facts.status = reply.status
        if may_be_retried(reply.status):
            facts.retry_after_s = retry_after_s(reply.headers)
            self._refusal = reply, attempt.legs
            return
        if reply.status == 101:
            await self._relay_websocket(reply, attempt, facts)
            return
        try:
            if self._relay.begun and (reply.status != 200 or reply.content_type != EVENT_STREAM):
                raise _broken()
            await self._deliver(reply, attempt.legs, facts.usage, attempt if reply.status < 300 else None)
        finally:
            facts.usage.output_tokens = facts.usage.output_tokens or self._relay.events
            facts.paced = not reply.was_paused
            reply.close()

    async def _relay_websocket(self, reply: Reply, attempt: OpenAttempt, facts: Facts) -> None:
        """Once it is open, no other worker can take it, and a client that hangs up has been served."""
        facts.paced = False
        self.ending = Ending("served", reply.status)
        attempt.prefill_done()
        attempt.output()
        try:
            await relay_frames(self._request, reply, self._reply_headers(reply, attempt.legs))
        except Exception:
            self.ending.outcome = "broken"
            raise
        finally:
            reply.close()
            self._request.end()

    async def _send(self, leg: Leg) -> Reply:
        request, prepared = self._request, self._prepared
        headers = self._worker_headers(leg)
        body = worker_body(request.headers, request.body, prepared, leg, headers, self._transport.limits.max_body_bytes)
        if request.is_websocket:
            headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
        once = prepared.request.traits.stored.starts_job
        return await self._transport.send(
            leg.url, request.method, request.target, headers, body, self._timeout_s(), once=once
        )

    def _worker_headers(self, leg: Leg) -> Headers:
        return worker_headers(self._request.headers, self._arrival, self._prepared, leg, self._settings.worker_api_key)

    def _timeout_s(self) -> float:
        limits = self._transport.limits
        shows_first_token = self._prepared.request.traits.streamed or self._request.is_websocket
        return limits.first_token_timeout_s if shows_first_token else limits.reply_timeout_s

    async def _deliver(self, reply: Reply, legs: Sequence[Leg], usage: Usage, successful: OpenAttempt | None) -> None:
        self.ending.status = reply.status
        leg = legs[-1]
        opens_after_prefill = (
            isinstance(leg.tokenization, TokenizationProfile) and leg.tokenization.engine.opens_after_prefill
        )
        headers = self._reply_headers(reply, legs)
        await self._relay.deliver(Delivery(reply, headers, usage, successful, opens_after_prefill))
        self.ending.outcome = Ending.of_status(reply.status).outcome

    async def _give_up(self, error: NoRetryError) -> None:
        """The client gets the last worker's own error, if there was one."""
        if error.code == ABORTED:
            raise error
        if self._failure or self._relay.begun:
            self._end_broken()
        elif self._refusal:
            try:
                await self._deliver(*self._refusal, Usage(), None)
            except UpstreamError:
                raise _broken() from None
        else:
            if self._prepared.request.traits.stored.starts_job:
                error.headers |= NO_RETRY
            raise error

    def _end_broken(self) -> None:
        if self._failure is None:
            raise _broken()
        outcome: Outcome = "broken" if self._relay.begun else "failed"
        try:
            self._relay.pass_on(self._failure)
        except RequestError as error:
            if self._prepared.request.traits.stored.starts_job:
                error.headers |= NO_RETRY
            raise
        self.ending.outcome = outcome

    async def _resume(self, broken_leg: Leg) -> None:
        """After a stream has broken: makes the rest of it the request, or ends it if nothing is missing."""
        if self._refusal:  # the rest has been worked out already, and this worker would not take it
            return
        if not (self._continuation and self._relay.transcript and self._continuation.possible):
            self._end_broken()
            return
        rest = await self._continuation.rest(broken_leg)
        self.ending.resumed += 1
        if isinstance(rest, Prepared):
            self._prepared = rest
        else:
            self._relay.finish(rest)
            self.ending.outcome = "served"

    def _forget_error(self) -> None:
        if self._refusal:
            self._refusal[0].close()
        self._refusal = self._failure = None

    def _reply_headers(self, reply: Reply, legs: Sequence[Leg]) -> Headers:
        headers = end_to_end(reply.headers)
        edit_reply_headers(headers, reply.status, legs, self._arrival, self._prepared, self._settings.reply_headers)
        return headers


def _broken() -> RequestError:
    return RequestError("the worker broke off its reply", status=502, code="worker_failed")
