"""A worker's reply, as the proxy reads it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .headers import Headers
from .memory import BodyMemory

if TYPE_CHECKING:
    from .transport import WorkerConnection

MAX_HELD_BYTES = 16 << 20

Sink = Callable[[bytes], bool]


class UpstreamError(Exception):
    """The worker could not be reached, or broke off its reply."""

    def __init__(self, message: str, *, unreachable: bool = False, timed_out: bool = False, busy: bool = False) -> None:
        super().__init__(message)
        self.busy = busy  # it would not have started the request, and is not at fault
        self.unreachable = unreachable
        self.timed_out = timed_out


class Reply:
    """A worker's reply. When `Transport.send` returns it, its body has at least its first bytes.

    A JSON body is whole, unless there is no room for it in memory. After a 101, the body is all that follows.
    """

    __slots__ = (
        "_connection",
        "_held_bytes",
        "_memory",
        "after_prefill_s",
        "content_type",
        "ended",
        "framed",
        "headers",
        "parts",
        "size_bytes",
        "status",
        "was_paused",
    )

    def __init__(self, connection: "WorkerConnection", memory: BodyMemory) -> None:
        self.status = 0
        self.headers = Headers()
        self.content_type = ""
        self.parts: list[bytes] = []
        self.size_bytes = 0  # on the wire
        self.ended = False
        self.framed = True  # it has a length or chunks; without either, a worker's death looks like the end
        self.was_paused = False
        self.after_prefill_s: float | None = None  # the timeout from then on, if the one before is shorter
        self._connection = connection
        self._memory = memory
        self._held_bytes = 0

    def reserve(self) -> bool:
        """Whether there is room to hold it whole, as far as its size is known. The room lasts until `take`."""
        size_bytes = max(self.size_bytes, int(self.headers.get("content-length", "").lstrip("0") or 0))
        more_bytes = size_bytes - self._held_bytes
        if size_bytes > MAX_HELD_BYTES or (more_bytes and not self._memory.fits_reply(more_bytes)):
            return False
        self._memory.reply_bytes += more_bytes
        self._held_bytes = size_bytes
        return True

    def take(self) -> bytes:
        data = b"".join(self.parts)
        self.parts.clear()
        if self._held_bytes:
            self._release()
        return data

    async def pump(self, sink: Sink) -> None:
        """Calls `sink` as bytes arrive, straight from the socket's callback, until the end.

        `sink` returns whether they were progress. A keep-alive is none, and does not put off the timeout.
        """
        if sink(self.take()) and self._connection.reply is self:
            self._connection.note_progress()
        if not self.ended:
            await self._connection.wait(sink)

    def pause(self, paused: bool) -> None:
        self.was_paused = True
        if self._connection.reply is self:
            self._connection.pause(paused)

    def write(self, data: bytes) -> None:
        """To the worker, after a 101."""
        if self._connection.reply is self:
            self._connection.write(data)

    def follow_pauses(self, on_pause: Callable[[bool], None]) -> None:
        """`on_pause` is called when the worker falls behind in reading what `write` gave, and when it catches up."""
        self._connection.follow_pauses(on_pause)

    def note_prefill_done(self) -> None:
        if self.after_prefill_s and self._connection.reply is self:
            self._connection.allow(self.after_prefill_s)

    def give_up(self) -> None:
        """Breaks a reply off, unless it has got beyond its preamble."""
        if self._connection.reply is self and self._connection.may_move:
            self._connection.drop("its prefill worker failed")

    def close(self) -> None:
        """Before the end, this drops the connection, which is how a worker learns to stop."""
        self._release()
        if self._connection.reply is self:
            self._connection.drop("it was closed")

    def _release(self) -> None:
        self._memory.reply_bytes -= self._held_bytes
        self._held_bytes = 0
