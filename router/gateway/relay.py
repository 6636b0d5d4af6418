"""Passes one worker's reply to the client, byte for byte."""

import contextlib
from collections.abc import Callable

from aiohttp import web

from worker.protocol.errors import RequestError
from worker.protocol.http import CACHED_TOKENS

from .transport import Reply, UpstreamError
from .usage import StreamScanner, Usage, UsageHider

MAX_HELD_BYTES = 16 << 20


class Relay:
    """First `receive`, which the client does not notice if it fails; then `deliver`."""

    def __init__(self, reply: Reply, hides_usage: bool, on_response_id: Callable[[str], None] | None) -> None:
        """`on_response_id` is called before the client can have that id."""
        self.reply = reply
        self.usage = Usage()
        self.complete = False  # the client has been given all that matters
        self.breakage: str | None = None
        self._scanner = StreamScanner(self.usage) if reply.content_type == "text/event-stream" else None
        self._hider = UsageHider() if hides_usage and self._scanner else None
        self._on_response_id = on_response_id
        self._held = b""
        self._ended = False
        cached = reply.headers.get(CACHED_TOKENS, "")
        if cached.isascii() and cached.isdigit() and len(cached) < 12:
            self.usage.cached_tokens = int(cached)

    @property
    def output_tokens(self) -> int | None:
        """A stream without usage is taken to have one token in each event."""
        return self.usage.output_tokens or (self._scanner.events if self._scanner else None)

    async def receive(self) -> None:
        """Reads a JSON reply whole, and of any other only the first bytes."""
        chunks, size = [], 0
        while not self._ended and size < (MAX_HELD_BYTES if self.reply.content_type == "application/json" else 1):
            chunks.append(await self.reply.read())
            size += len(chunks[-1])
            self._ended = not chunks[-1]
        self._held = b"".join(chunks)

    async def deliver(
        self,
        request: web.Request,
    ) -> web.StreamResponse:
        headers = self.reply.headers
        if self._ended:
            self.usage.read(self._held)
            self._tell_response_id()
            self.complete = True
            return web.Response(body=self._held, status=self.reply.status, headers=headers)
        response = web.StreamResponse(status=self.reply.status, headers=headers)
        with contextlib.suppress(ConnectionError):  # the client left
            await response.prepare(request)
            try:
                await self._stream(response)
            except UpstreamError as error:
                if not self.complete:
                    await self._break_off(request, response, error)
        return response

    async def _stream(self, response: web.StreamResponse) -> None:
        chunk = self._held
        while chunk:
            if self._scanner:
                self._scanner.feed(chunk)
                self.complete = self._scanner.done
                self._tell_response_id()
            if chunk := self._hider.feed(chunk) if self._hider else chunk:
                self._held = chunk
                await response.write(chunk)
            chunk = await self.reply.read()
        if self._hider and (rest := self._hider.feed(b"")):
            await response.write(rest)
        self.complete = True

    def _tell_response_id(self) -> None:
        if self._on_response_id and self.usage.response_id:
            self._on_response_id(self.usage.response_id)
            self._on_response_id = None

    async def _break_off(self, request: web.Request, response: web.StreamResponse, error: UpstreamError) -> None:
        """A broken reply must never look finished: it gets an error event, or else loses its connection."""
        self.breakage = str(error)
        if self._scanner:
            failure = RequestError("the worker broke off its reply", status=502, code="worker_failed")
            await response.write((b"" if self._held.endswith(b"\n\n") else b"\n\n") + failure.event(request.path))
        elif request.transport:
            request.transport.close()
