"""Passes workers' replies to one client, byte for byte unless the operator has asked for a change."""

import asyncio
from typing import NamedTuple

from worker.net.http import CACHED_TOKENS
from worker.protocol.errors import RequestError
from worker.protocol.reply_scanner import Failure, StreamScanner, is_cut_json, read_whole
from worker.protocol.stream_events import EVENT_ENDS, ReplyTail, Usage
from worker.rendering.chat import GENERATING_PATHS

from ..dispatch.contract import OpenAttempt
from ..prompts.preprocessor import Prepared
from ..prompts.stored import ids_in, ids_in_events, ids_in_start
from ..scheduling.request import Traits
from .http.headers import Headers
from .http.reply import Reply, UpstreamError
from .http.request import HttpRequest
from .transcript import Transcript
from .usage_hider import UsageHider

HOLD_S = 10.0
HOLD_BYTES = 64 << 10
EVENT_STREAM = "text/event-stream"
_JSON = "application/json"


class FailedReplyError(Exception):
    """A reply with a status of success has said that it failed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__("it answered with an error under a status of success")
        self.failure = failure


class Delivery(NamedTuple):
    """One worker's reply on its way to the client."""

    reply: Reply
    headers: Headers  # as the client gets them
    usage: Usage  # to fill in
    attempt: OpenAttempt | None = None  # to report to, unless the reply is an error that is passed on
    opens_after_prefill: bool = False  # the engine sends a bare role or `message_start` once it has computed the prompt


class Relay:
    """Writes one client's reply. A resumed stream is made up of several workers' replies.

    The status and a stream's preamble are held until the first output, so that a retry is invisible until then. Only
    whole events go to the client, so that a break leaves none half sent.
    """

    def __init__(self, request: HttpRequest) -> None:
        self.begun = False  # whether the client has a byte of a reply that has not ended
        self.transcript: Transcript | None = None
        self._request = request
        self._hider: UsageHider | None = None
        self._is_generation = False  # so it is judged by what its reply says, and not by its status alone
        self._prepared: Prepared
        self._traits: Traits
        self._delivery: Delivery
        self._scanner: StreamScanner | None = None
        self._held = b""
        self._hold_timer: asyncio.TimerHandle | None = None
        self._awaits_prefill = self._awaits_output = self._awaits_ids = False
        self._passes_plain = False  # nothing needs to see the events that are only more output
        self._last_written = b"\n\n"

    def expect(self, prepared: Prepared, transcript: Transcript | None) -> None:
        request = self._request
        self._prepared = prepared
        self._traits = prepared.request.traits
        self._is_generation = request.method == "POST" and request.path.rstrip("/") in GENERATING_PATHS
        self._hider = UsageHider() if prepared.hides_usage else None
        self.transcript = transcript

    @property
    def complete(self) -> bool:
        """Whether the client has been given all that matters."""
        return self._scanner is not None and self._scanner.said_all and self._scanner.failure is None

    @property
    def events(self) -> int | None:
        """A stream without usage is taken to have one token in each event."""
        return self._scanner.events if self._scanner else None

    async def deliver(self, delivery: Delivery) -> None:
        """Raises UpstreamError or FailedReplyError. Another reply may then take this one's place, or go on from it."""
        reply = delivery.reply
        self._delivery = delivery
        self._scanner = None
        self._passes_plain = False
        self._held = b""
        self._awaits_prefill = self._awaits_output = delivery.attempt is not None
        self._awaits_ids = delivery.attempt is not None and bool(self._traits.stored.collection)
        cached = reply.headers.get(CACHED_TOKENS, "")
        if cached.isascii() and cached.isdigit() and len(cached) < 12:
            delivery.usage.cached_tokens = int(cached)
        is_readable = "content-encoding" not in reply.headers
        if reply.content_type == EVENT_STREAM and is_readable:
            await self._deliver_stream(delivery)
        elif reply.ended:
            self._deliver_whole(delivery, is_readable)
        else:
            await self._deliver_download(delivery, is_readable)

    def finish(self, last: bytes) -> None:
        """Ends the reply, after the events in `last`."""
        if self._hider:
            last = self._hider.edit(last) + self._hider.release()
        self._request.write(last)
        self._request.end()

    def pass_on(self, failure: Failure) -> None:
        """Gives the client the last reply's error, in a form that the makers' SDKs show as one."""
        error = RequestError(failure.message, status=failure.status, code="worker_failed")
        delivery, scanner = self._delivery, self._scanner
        if scanner is None and failure.shown:
            self._request.respond(delivery.reply.status, delivery.headers, failure.shown)
        elif scanner is None:
            error.status = 502 if failure.status == 500 else failure.status
            raise error
        else:
            self._commit()
            is_last_event = not scanner.response or b"response.failed" in failure.shown
            self.break_off(error, failure.shown if is_last_event else b"")

    def break_off(self, error: RequestError, event: bytes = b"") -> None:
        """A broken reply must never look finished: it gets an error event, or else loses its connection."""
        scanner = self._scanner
        self._write(self._hider.release() if self._hider else b"")
        if self._delivery.reply.content_type != EVENT_STREAM or scanner is None or self._is_inside_event():
            self._request.cut()
            return
        if not event.endswith(EVENT_ENDS):
            event = error.event(self._request.path, scanner.response, scanner.next_sequence_number)
        self._request.write(event)
        self._request.end()

    def _deliver_whole(self, delivery: Delivery, is_readable: bool) -> None:
        reply = delivery.reply
        body = reply.take()
        if delivery.attempt and is_readable:
            self._check_whole(reply, body, delivery.usage)
        self._note_output()
        if self._awaits_ids and delivery.attempt:
            delivery.attempt.stored(ids_in(body, self._traits.stored.collection))
        self._request.respond(reply.status, delivery.headers, body)

    def _check_whole(self, reply: Reply, body: bytes, usage: Usage) -> None:
        if not self._is_generation:
            usage.read(body)
        elif failure := read_whole(body, usage):
            raise FailedReplyError(failure)
        elif not body or reply.content_type == "text/html":
            raise UpstreamError("its reply is no answer to the request")
        was_parsed = usage.prompt_tokens is not None
        if body and reply.content_type == _JSON and not was_parsed and is_cut_json(body):
            raise UpstreamError("its reply stops in the middle")

    async def _deliver_download(self, delivery: Delivery, is_readable: bool) -> None:
        reply = delivery.reply
        if self._is_generation and delivery.attempt and reply.content_type == "text/html":
            raise UpstreamError("its reply is no answer to the request")
        self.transcript = self._hider = None
        self._note_output()
        if self._awaits_ids and delivery.attempt and is_readable:
            delivery.attempt.stored(ids_in_start(reply.parts, self._traits.stored.collection))
        self._commit()
        is_json = reply.content_type == _JSON and is_readable
        tail = ReplyTail()
        await reply.pump(lambda chunk: self._write(tail.note(chunk)))
        if is_json and delivery.attempt:
            tail.read_usage(delivery.usage)
        if is_json and not reply.framed and not self._last_written.rstrip().endswith((b"}", b"]")):
            raise UpstreamError("it closed the connection")
        self._request.end()

    async def _deliver_stream(self, delivery: Delivery) -> None:
        reply = delivery.reply
        scanner = self._scanner = StreamScanner(delivery.usage, self._traits.choices)
        is_judged = self._is_generation and delivery.attempt is not None
        if not is_judged:
            scanner.ignore_errors()
            self._note_output()
        # A job's client needs its id, and a job is never retried.
        if self.begun or not is_judged or self._traits.stored.starts_job:
            self._commit()
        try:
            try:
                await reply.pump(self._forward_events)
            finally:
                unfinished_event = scanner.finish()
                if self._hold_timer:
                    self._hold_timer.cancel()
                    self._hold_timer = None
        except UpstreamError:
            if not (scanner.failure or (scanner.done and scanner.has_output)):
                raise
        if scanner.failure:
            raise FailedReplyError(scanner.failure)
        if is_judged and not (scanner.said_all and (scanner.done or reply.framed)):
            raise UpstreamError("its stream has no proper end" if scanner.has_output else "its stream has no answer")
        if unfinished_event.strip() and not (scanner.done or (reply.framed and not is_judged)):
            raise UpstreamError("its stream stops inside an event")
        self._note_output()
        self._commit()
        self.finish(unfinished_event)

    def _forward_events(self, chunk: bytes) -> bool:
        """Returns whether the reply has made progress, so that its timeout starts again."""
        scanner = self._scanner
        assert scanner is not None
        events = scanner.feed(chunk)
        if scanner.was_plain and self._passes_plain:
            self._last_written = events[-3:]
            self._request.write(events)
            return True
        if self._awaits_output and not scanner.failure:
            self._follow_opening(scanner)
        if self.begun:
            self._send_events(events)
        else:
            self._hold(events, scanner)
        if scanner.failure and not self._delivery.reply.ended:
            self._delivery.reply.close()
        is_watched = self._awaits_output or self._awaits_ids or self.transcript or (self._hider and self._hider.holds)
        self._passes_plain = self.begun and not is_watched
        return scanner.progressed

    def _follow_opening(self, scanner: StreamScanner) -> None:
        delivery = self._delivery
        if scanner.has_output:
            self._note_output(scanner.opens_with_tool_call)
        elif scanner.began_choice and delivery.opens_after_prefill and self._awaits_prefill and delivery.attempt:
            self._awaits_prefill = False
            delivery.reply.note_prefill_done()
            delivery.attempt.prefill_done()

    def _note_output(self, is_tool_call: bool = False) -> None:
        attempt = self._delivery.attempt
        if attempt and self._awaits_output:
            if self._awaits_prefill:
                attempt.prefill_done()
            attempt.output(is_tool_call)
            self._awaits_prefill = self._awaits_output = False

    def _hold(self, events: bytes, scanner: StreamScanner) -> None:
        self._held += events
        if scanner.failure:
            return
        if scanner.has_output or len(self._held) > HOLD_BYTES:
            self._commit()
        elif self._hold_timer is None:
            self._hold_timer = asyncio.get_running_loop().call_later(HOLD_S, self._commit)

    def _commit(self) -> None:
        """From here on, the client has this reply."""
        delivery = self._delivery
        if not self._request.open:
            return
        if not self.begun:
            self.begun = True
            self._request.begin(delivery.reply.status, delivery.headers)
        self._request.follow_pauses(delivery.reply.pause)
        if not self._prepared.resumable:  # only that needs the request again
            self._request.drop_body()
            self._prepared.edited_body = None
        held = self._held
        self._held = b""
        self._send_events(held)

    def _send_events(self, events: bytes) -> None:
        if not events:
            return
        if self._awaits_ids:
            self._look_for_ids(events)
        if self.transcript:
            if self._scanner and self._scanner.overflowed:
                self.transcript.invalidate()
            events = self.transcript.edit(events)
        if self._hider:
            events = self._hider.edit(events)
        self._write(events)

    def _write(self, chunk: bytes) -> bool:
        if chunk:
            self._last_written = chunk[-3:]
            self._request.write(chunk)
        return True

    def _is_inside_event(self) -> bool:
        """Only an event over the cutter's limit is sent in pieces."""
        return not self._last_written.endswith(EVENT_ENDS) and bool(self._last_written.strip())

    def _look_for_ids(self, events: bytes) -> None:
        found = ids_in_events(events, self._traits.stored.collection)
        if found and self._delivery.attempt:
            self._awaits_ids = False
            self._delivery.attempt.stored(found)
