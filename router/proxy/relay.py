"""Passes workers' replies to one client, byte for byte unless the operator has asked for a change."""

from collections.abc import Callable

from worker.net.http import CACHED_TOKENS
from worker.protocol.errors import RequestError
from worker.protocol.stream_events import StreamScanner, Usage

from ..prompts.stored import IdScanner, ids_in
from ..scheduling.request import StoredId
from .http.connection import HttpRequest
from .http.headers import Headers
from .http.transport import Reply, UpstreamError
from .transcript import Transcript
from .usage_hider import UsageHider

OnIds = Callable[[list[StoredId]], None]


class Relay:
    """One client's reply. With resuming, several workers' replies may make it up."""

    def __init__(self, request: HttpRequest) -> None:
        self.begun = False  # whether the client has a byte of a reply that has not ended
        self.transcript: Transcript | None = None
        self._request = request
        self._hider: UsageHider | None = None
        self._scanner: StreamScanner | None = None
        self._ids: tuple[IdScanner, OnIds] | None = None
        self._last = b"\n\n"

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

        It fills in `usage`. `on_ids` is told of the reply's ids in `collection`, before the client can have them.
        """
        request = self._request
        cached = reply.headers.get(CACHED_TOKENS, "")
        if cached.isascii() and cached.isdigit() and len(cached) < 12:
            usage.cached_tokens = int(cached)
        if reply.content_type == "text/event-stream" and "content-encoding" not in reply.headers:
            self._scanner = StreamScanner(usage)
            self._ids = (IdScanner(collection), on_ids) if on_ids else None
        elif reply.ended:
            usage.read(body := reply.take())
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
        try:
            await reply.pump(self._pass)
        except UpstreamError:
            if not self.complete:
                raise
        if not (reply.framed or self.complete) and request.path.endswith("/completions") and self._scanner:
            raise UpstreamError("it closed the connection")
        self.finish(self.transcript.rest() if self.transcript else b"")

    def finish(self, last: bytes) -> None:
        if self._hider:
            last = (self._hider.feed(last) if last else b"") + self._hider.feed(b"")
        self._request.write(last)
        self._request.end()

    def break_off(self, error: RequestError) -> None:
        """A broken reply must never look finished: it gets an error event, or else loses its connection."""
        if self._scanner:
            self._write(self._hider.release() if self._hider else b"")
            gap = b"" if self._last.endswith((b"\n\n", b"\n\r\n")) else b"\n\n"
            self._request.write(gap + error.event(self._request.path))
            self._request.end()
        else:
            self._request.cut()

    def _pass(self, chunk: bytes) -> None:
        if self._scanner:
            self._scanner.feed(chunk)
            if self._ids:
                self._look_for_ids(chunk, *self._ids)
            if self.transcript:
                chunk = self.transcript.feed(chunk)
            if self._hider and chunk:
                chunk = self._hider.feed(chunk)
        self._write(chunk)

    def _write(self, chunk: bytes) -> None:
        if chunk:
            self._last = chunk[-3:]
            self._request.write(chunk)

    def _look_for_ids(self, chunk: bytes, scanner: IdScanner, on_ids: OnIds) -> None:
        if found := scanner.feed(chunk):
            self._ids = None
            on_ids(found)
