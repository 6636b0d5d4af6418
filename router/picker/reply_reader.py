"""Reads a worker's reply as Envoy shows it to the picker, and reports to the dispatcher what it says."""

from worker.protocol.errors import RequestError
from worker.protocol.reply_scanner import Failure, StreamScanner, read_whole
from worker.protocol.stream_events import EVENT_ENDS, ReplyTail
from worker.rendering.chat import GENERATING_PATHS

from ..dispatch.contract import Breakage, Facts, OpenAttempt
from ..prompts.preprocessor import Prepared
from ..prompts.stored import ids_in, ids_in_events, ids_in_start
from ..proxy.http.headers import Headers
from ..proxy.relay import EVENT_STREAM
from ..proxy.usage_hider import UsageHider

WHOLE_BYTES = 1 << 20  # a longer reply is passed on as it comes


class ReplyReader:
    """`feed` and `finish` return what the client gets. They fill in `facts`, whose status is one of success."""

    def __init__(self, path: str, prepared: Prepared, headers: Headers, attempt: OpenAttempt, facts: Facts) -> None:
        traits = prepared.request.traits
        self.has_output = False
        self._path = path
        self._attempt = attempt
        self._facts = facts
        self._is_generation = path.rstrip("/") in GENERATING_PATHS
        self._collection = traits.stored.collection  # until its ids have been found
        self._hider = UsageHider() if prepared.hides_usage else None
        is_readable = "content-encoding" not in headers
        is_stream = is_readable and headers.get("content-type", "").lower().startswith(EVENT_STREAM)
        self._scanner = StreamScanner(facts.usage, traits.choices) if is_stream else None
        self._held: bytearray | None = bytearray() if is_readable and not is_stream else None
        self._tail = ReplyTail()
        if self._scanner and not self._is_generation:
            self._scanner.ignore_errors()

    @property
    def is_complete(self) -> bool:
        """Whether the client has all that matters. An SDK leaves as soon as it has."""
        return self._scanner is not None and self._scanner.said_all and self._facts.breakage is None

    @property
    def events(self) -> int | None:
        return self._scanner.events if self._scanner else None

    def feed(self, chunk: bytes) -> bytes:
        if self._facts.breakage:
            return b""
        if self._scanner:
            return self._pass_events(self._scanner, self._scanner.feed(chunk))
        if self._held is not None:
            self._held += chunk
            if len(self._held) <= WHOLE_BYTES:
                return b""
            chunk, self._held = bytes(self._held), None
            if self._collection:
                self._attempt.stored(ids_in_start([chunk], self._collection))
        self._note_output()
        return self._tail.note(chunk)

    def finish(self) -> bytes:
        if self._facts.breakage:
            return b""
        if self._scanner:
            return self._finish_stream(self._scanner)
        body = bytes(self._held or b"")
        if self._held is None:
            self._tail.read_usage(self._facts.usage)
        elif not self._is_generation:
            self._facts.usage.read(body)
        elif failure := read_whole(body, self._facts.usage):
            self._note_failure(failure)
            return body
        self._note_output()
        if body and self._collection:
            self._attempt.stored(ids_in(body, self._collection))
        return body

    def _pass_events(self, scanner: StreamScanner, events: bytes) -> bytes:
        if scanner.has_output and not scanner.failure:
            self._note_output(scanner.opens_with_tool_call)
        if self._collection and (found := ids_in_events(events, self._collection)):
            self._collection = ""
            self._attempt.stored(found)
        if self._hider:
            events = self._hider.edit(events)
        return events + self._error_event(scanner, scanner.failure) if scanner.failure else events

    def _finish_stream(self, scanner: StreamScanner) -> bytes:
        unfinished_event = scanner.finish()
        if scanner.failure or (self._is_generation and not scanner.said_all):
            return self._error_event(scanner, scanner.failure)
        self._note_output()
        return self._hider.edit(unfinished_event) + self._hider.release() if self._hider else unfinished_event

    def _error_event(self, scanner: StreamScanner, failure: Failure | None) -> bytes:
        """A broken stream must never look finished."""
        held = self._hider.release() if self._hider else b""
        if failure is None:
            self._facts.breakage = Breakage("its stream has no proper end")
            failure = Failure(502, "the worker broke off its reply")
        else:
            self._note_failure(failure)
        if failure.shown.endswith(EVENT_ENDS) and (not scanner.response or b"response.failed" in failure.shown):
            return held + failure.shown
        error = RequestError(failure.message, status=failure.status, code="worker_failed")
        return held + error.event(self._path, scanner.response, scanner.next_sequence_number)

    def _note_failure(self, failure: Failure) -> None:
        problem = "it answered with an error under a status of success"
        self._facts.breakage = Breakage(problem, named_status=failure.status)

    def _note_output(self, is_tool_call: bool = False) -> None:
        if not self.has_output:
            self.has_output = True
            self._attempt.prefill_done()
            self._attempt.output(is_tool_call)
