"""The choices of one API request, running in the engine, as pieces of text on the event loop."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from typing import Self

from msgspec import Struct

from ..cache.statistics import Hit
from ..engine.request import Output, Request
from .detokenizer import Detokenizer
from .logprobs import ScoredToken
from .reasoning import CLOSE_THOUGHT, OPEN_THOUGHT, ReasoningParser, Thinking
from .served import ServedModel
from .tool_calls import CLOSE_TAG, OPEN_TAG, CallDelta, ToolCallParser

PROMPT_TAIL_TOKENS = 8


class Decoding(Struct, frozen=True):
    """How tokens become a reply. Tool calls are looked for only if there are `tool_names`."""

    stop: Sequence[str] = ()
    skip_special_tokens: bool = True
    tool_names: Collection[str] = ()
    parallel_tool_calls: bool = True
    thinking: Thinking = Thinking.OFF


class Piece(Struct):
    """What one token adds to choice number `index`: reasoning, text, call deltas and logprobs. Any may be empty."""

    index: int
    text: str
    finish_reason: str | None
    calls: list[CallDelta] = []
    scored: list[ScoredToken] = []
    stop_string: str | None = None  # that ended the choice
    tokens: list[int] = []  # as sampled, a stop token included
    reasoning: str = ""


class _Choice:
    """Turns one request's tokens into pieces: detokenizes, applies stop strings, and finds reasoning and calls."""

    def __init__(self, index: int, model: ServedModel, request: Request, decoding: Decoding) -> None:
        tokenizer = model.renderer.tokenizer
        self._index = index
        self._chars = 0
        self._tokens_to_minimum = request.min_tokens
        self._parser = None
        if decoding.tool_names and (tool_format := model.style.tool_format):
            self._parser = ToolCallParser(tool_format, decoding.tool_names, decoding.parallel_tool_calls)
        self._detokenizer = Detokenizer(
            tokenizer, request.chain.tokens[-PROMPT_TAIL_TOKENS:], decoding.stop, decoding.skip_special_tokens
        )
        if self._parser:
            self._detokenizer.keep(tokenizer.token_id(OPEN_TAG), tokenizer.token_id(CLOSE_TAG))
        self.reasoning = None if decoding.thinking is Thinking.OFF else ReasoningParser(decoding.thinking)
        if self.reasoning:
            self._detokenizer.keep(tokenizer.token_id(OPEN_THOUGHT), tokenizer.token_id(CLOSE_THOUGHT))

    def piece(self, output: Output) -> Piece:
        piece = Piece(self._index, "", output.finish_reason)
        if output.token is not None:
            piece.tokens.append(output.token)
            self._tokens_to_minimum -= 1
        if output.token is not None and output.finish_reason != "stop":
            if output.logprobs:
                piece.scored.append(
                    ScoredToken(output.token, output.logprobs, self._chars + self._detokenizer.held_chars)
                )
            piece.text = self._detokenizer.push(output.token, may_stop=self._tokens_to_minimum < 0)
            self._chars += len(piece.text)
        if self._detokenizer.stopped:
            piece.finish_reason = "stop"
            piece.stop_string = self._detokenizer.stop_string
        if piece.finish_reason:
            piece.text += self._detokenizer.flush()
        if self.reasoning:
            piece.reasoning, piece.text = self.reasoning.push(piece.text, last=piece.finish_reason is not None)
        if self._parser:
            piece.text, piece.calls = self._parser.push(piece.text, last=piece.finish_reason is not None)
            if self._parser.finished or (self._parser.calls and piece.finish_reason == "stop"):
                piece.finish_reason = "tool_calls"
        return piece


class Generation:
    """One API request in the engine, as a context manager. Entering submits it; leaving aborts what still runs."""

    def __init__(self, model: ServedModel, request_id: str, requests: list[Request], decoding: Decoding) -> None:
        self.requests = requests
        self.prompts = [request for request in requests if not request.repeat]
        self.tokenizer = model.renderer.tokenizer
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.most_hit_tokens: int | None = None  # what a prefill worker computed for this request is no hit
        self._model = model
        self._request_id = request_id
        self._outputs: asyncio.Queue[Output] = asyncio.Queue()
        self._unfinished = {request: _Choice(index, model, request, decoding) for index, request in enumerate(requests)}

    def __enter__(self) -> Self:
        deliver = partial(self._model.mailbox.post, asyncio.get_running_loop(), self._outputs)
        self._model.engine.submit(self._request_id, self.requests, deliver)
        return self

    def __exit__(self, *_: object) -> None:
        self._model.engine.abort(self.requests)

    @property
    def hit(self) -> Hit:
        hits = [request.hit for request in self.prompts if request.hit]
        hit = Hit(sum(hit.device for hit in hits), sum(hit.host for hit in hits))
        if self.most_hit_tokens is None:
            return hit
        tokens = min(hit.tokens, self.most_hit_tokens)
        return Hit(min(hit.device, tokens), max(0, tokens - hit.device))

    async def pieces(self) -> AsyncIterator[Piece]:
        """One piece for each token, even if its text is still held back."""
        while self._unfinished:
            output = await self._outputs.get()
            if choice := self._unfinished.get(output.request):
                if output.error:
                    raise output.error
                if output.token is not None:
                    self.completion_tokens += 1
                    self.reasoning_tokens += choice.reasoning is not None and choice.reasoning.is_thinking
                piece = choice.piece(output)
                if piece.finish_reason:
                    del self._unfinished[output.request]
                    if not output.finish_reason:  # a stop string or a tool call ended it, which the engine cannot see
                        self._model.engine.abort([output.request])
                yield piece
