"""Counts the bodies in a process's memory against `--max-held-bytes`."""

from collections import deque

from worker.protocol.errors import RequestError

SLICE_BYTES = 256 << 10  # a reply up to this size is a part of what any connection costs, and is not counted
REPLY_SHARE = 0.25  # so that clients who do not read leave room for the others' requests


class BodyMemory:
    """A request that does not fit is refused. A reply that does not fit goes at its client's pace instead."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.request_bytes = 0
        self.reply_bytes = 0

    @property
    def held_bytes(self) -> int:
        return self.request_bytes + self.reply_bytes

    def hold_request(self, size_bytes: int) -> None:
        """Raises RequestError."""
        if self.request_bytes + self.reply_bytes + size_bytes > self.limit_bytes:
            message = f"the bodies in the router's memory are at their limit of {self.limit_bytes} bytes"
            raise RequestError(message, status=503, code="memory_limit", headers={"Retry-After": "1"})
        self.request_bytes += size_bytes

    def fits_reply(self, size_bytes: int) -> bool:
        fits_share = self.reply_bytes + size_bytes <= REPLY_SHARE * self.limit_bytes
        return fits_share and self.held_bytes + size_bytes <= self.limit_bytes


class Outbox:
    """What waits for a client that is behind in reading. Each part counts in full until its last slice is taken."""

    def __init__(self, memory: BodyMemory) -> None:
        self.parts: deque[bytes] = deque()
        self._taken_bytes = 0  # of the first part
        self._memory = memory

    def add(self, part: bytes) -> None:
        self.parts.append(part)
        self._memory.reply_bytes += len(part)

    def take_slice(self) -> bytes:
        first = self.parts[0]
        taken = first[self._taken_bytes : self._taken_bytes + SLICE_BYTES]
        self._taken_bytes += len(taken)
        if self._taken_bytes == len(first):
            self._drop_first()
        return taken

    def discard(self) -> None:
        while self.parts:
            self._drop_first()

    def _drop_first(self) -> None:
        self._memory.reply_bytes -= len(self.parts.popleft())
        self._taken_bytes = 0
