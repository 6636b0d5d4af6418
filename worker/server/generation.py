"""The prompts of one API request, running in the engine, as pieces of text on the event loop."""

import asyncio
from collections.abc import AsyncIterator
from typing import Self

from msgspec import Struct

from ..cache.statistics import Hit
from ..engine.request import Output, Request
from .detokenizer import Detokenizer
from .served import ServedModel

PROMPT_TAIL_TOKENS = 8


class Piece(Struct):
    index: int
    text: str
    finish_reason: str | None


class Generation:
    """Entering starts the requests; leaving aborts those that are still running."""

    def __init__(
        self,
        model: ServedModel,
        request_id: str,
        requests: list[Request],
        stop: list[str] | None = None,
        skip_special_tokens: bool = True,
    ) -> None:
        self.requests = requests
        self.completion_tokens = 0
        self._engine = model.engine
        self._request_id = request_id
        self._outputs: asyncio.Queue[Output] = asyncio.Queue()
        self._unfinished = {
            request: (
                index,
                Detokenizer(
                    model.renderer.tokenizer,
                    request.chain.tokens[-PROMPT_TAIL_TOKENS:],
                    stop or (),
                    skip_special_tokens,
                ),
            )
            for index, request in enumerate(requests)
        }

    def __enter__(self) -> Self:
        loop = asyncio.get_running_loop()

        def deliver(output: Output) -> None:
            loop.call_soon_threadsafe(self._outputs.put_nowait, output)

        self._engine.submit(self._request_id, self.requests, deliver)
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.loop.abort(self.requests)

    @property
    def hit(self) -> Hit:
        hits = [request.hit for request in self.requests if request.hit]
        return Hit(sum(hit.device for hit in hits), sum(hit.host for hit in hits))

    async def pieces(self) -> AsyncIterator[Piece]:
        """One piece for each token, even if its text is still held back."""
        while self._unfinished:
            output = await self._outputs.get()
            if output.error:
                raise output.error
            if output.request in self._unfinished:
                yield self._piece(output)

    def _piece(self, output: Output) -> Piece:
        index, detokenizer = self._unfinished[output.request]
        piece = Piece(index, "", output.finish_reason)
        if output.token is not None:
            self.completion_tokens += 1
            if output.finish_reason != "stop":
                piece.text = detokenizer.push(output.token)
        if detokenizer.stopped:
            piece.finish_reason = "stop"
            self._engine.loop.abort([output.request])
        if piece.finish_reason:
            piece.text += detokenizer.flush()
            del self._unfinished[output.request]
        return piece
