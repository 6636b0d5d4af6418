"""Passes workers' replies to one client, byte for byte unless the operator has asked for a change."""

from collections.abc import Callable

from worker.net.http import CACHED_TOKENS
from worker.protocol.errors import RequestError
from worker.protocol.stream_events import EVENT_ENDS, StreamScanner, Usage

from ..prompts.stored import ids_in, ids_in_events
from ..scheduling.request import StoredId
from .http.connection import HttpRequest
from .http.headers import Headers
from .http.transport import Reply, UpstreamError
from .transcript import Transcript
from .usage_hider import UsageHider

OnIds = Callable[[list[StoredId]], None]


class Relay:
    """Writes one client's reply. A resumed stream is made up of several workers' replies.

    A stream is cut into events once, by its scanner, for all that read or edit it. Without an edit, each chunk goes to
    the client as it arrives. With one, only whole events do, so that a break leaves none half sent.
    """

    def __init__(self, request: HttpRequest) -> None:
        self.begun = False  # whether the client has a byte of a reply that has not ended
        self.transcript: Transcript | None = None
        self._request = request
        self._hider: UsageHider | None = None
        self._scanner: StreamScanner | None = None
        self._awaited_ids: tuple[str, OnIds] | None = None  # a collection and its callback, until the ids have come
        self._last_written = b"\n\n"

    def edit_stream(self, hides_usage: bool, transcript: Transcript | None) -> None:
        self._hider = UsageHider() if hides_usage else None
        self.transcript = transcript

    @property
    def complete(self) -> bool:
        """Whether the client has been given all that matters."""
        return self._scanner is not None and self._scanner.done

    @property
    def events(self) -> int | None:
        """A stream without usage is taken to have one token in each event."""
        return self._scanner.events if self._scanner else None

    async def deliver(
        self, reply: Reply, headers: Headers, usage: Usage, collection: str, on_ids: OnIds | None
    ) -> None:
        """Raises UpstreamError if the reply breaks off. Another may then go on from there.

        It fills in `usage`. `on_ids` is called with the reply's ids in `collection`, before the client can have them.
        """
        request = self._request
        cached = reply.headers.get(CACHED_TOKENS, "")
        if cached.isascii() and cached.isdigit() and len(cached) < 12:
            usage.cached_tokens = int(cached)
        if reply.content_type == "text/event-stream" and "content-encoding" not in reply.headers:
            self._scanner = StreamScanner(usage)
            self._awaited_ids = (collection, on_ids) if on_ids else None
        elif reply.ended:
            body = reply.take()
            usage.read(body)
            if on_ids:
                on_ids(ids_in(body, collection))
            request.respond(reply.status, headers, body)
            return
        else:
            self.transcript = self._hider = None
        if not self.begun:
            self.begun = True
            request.begin(reply.status, headers)
        request.follow_pauses(reply.pause)
        unfinished_event = await self._pump(reply)
        if not (reply.framed or self.complete) and request.path.endswith("/completions") and self._scanner:
            raise UpstreamError("it closed the connection")
        self.finish(unfinished_event if self.transcript or self._hider else b"")

    def finish(self, last: bytes) -> None:
        """Ends the reply, after the events in `last`."""
        if self._hider:
            last = self._hider.edit(last) + self._hider.release()
        self._request.write(last)
        self._request.end()

    def break_off(self, error: RequestError) -> None:
        """A broken reply must never look finished: it gets an error event, or else loses its connection."""
        if self._scanner:
            self._write(self._hider.release() if self._hider else b"")
            gap = b"" if self._last_written.endswith(EVENT_ENDS) else b"\n\n"
            self._request.write(gap + error.event(self._request.path))
            self._request.end()
        else:
            self._request.cut()

    async def _pump(self, reply: Reply) -> bytes:
        """Forwards the body, and returns its unfinished last event. A break after the end marker is no error."""
        try:
            try:
                await reply.pump(self._forward)
            finally:
                unfinished_event = self._scanner.finish() if self._scanner else b""
        except UpstreamError:
            if not self.complete:
                raise
        return unfinished_event

    def _forward(self, chunk: bytes) -> None:
        if scanner := self._scanner:
            events = scanner.feed(chunk)
            if self._awaited_ids:
                self._look_for_ids(events, *self._awaited_ids)
            if self.transcript:
                if scanner.overflowed:
                    self.transcript.invalidate()
                chunk = events = self.transcript.edit(events)
            if self._hider:
                chunk = self._hider.edit(events)
        self._write(chunk)

    def _write(self, chunk: bytes) -> None:
        if chunk:
            self._last_written = chunk[-3:]
            self._request.write(chunk)

    def _look_for_ids(self, events: bytes, collection: str, on_ids: OnIds) -> None:
        if found := ids_in_events(events, collection):
            self._awaited_ids = None
            on_ids(found)
