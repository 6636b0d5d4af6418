"""What every API's reply has, and the shapes of chat and text completions: whole, or as the events of a stream."""

import time
from abc import ABC, abstractmethod
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from ..net.http import CACHED_TOKENS, REQUEST_ID
from ..protocol.errors import RequestError
from ..protocol.hashing import format_hash
from .generation import Generation, Piece
from .logprobs import chat_logprobs, completion_logprobs
from .options import Options, StreamOptions
from .tool_calls import CallDelta

MAX_HEADER_HASHES = 128  # 2.2 KB: all headers together stay within nginx's default buffer of 4 KB


class Reply(ABC):
    """Formats one `Generation`: its headers, and its JSON body or its events."""

    def __init__(self, generation: Generation, options: Options, request_id: str, model: str) -> None:
        self._generation = generation
        self._options = options
        self._request_id = request_id
        self._model = model
        self._prompt_tokens = sum(request.prompt_tokens for request in generation.prompts)

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> dict[str, Any]: ...

    @abstractmethod
    def preamble(self) -> bytes: ...

    @abstractmethod
    def event(self, piece: Piece) -> bytes: ...

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes:
        """The last event of a stream that cannot go on."""

    def headers(self) -> dict[str, str]:
        requests = self._generation.prompts
        headers = {REQUEST_ID: self._request_id}
        if all(request.hit is not None for request in requests):
            headers[CACHED_TOKENS] = str(self._generation.hit.tokens)
        chain = requests[0].chain
        hashes = chain.hashes[: requests[0].prompt_tokens // chain.block_size]
        if hashes:
            headers["x-warmroute-prefix-hash"] = format_hash(hashes[-1])
        if self._options.return_block_hashes:
            headers["x-warmroute-block-count"] = str(len(hashes))
            headers["x-warmroute-block-hashes"] = ",".join(map(format_hash, hashes[:MAX_HEADER_HASHES]))
        if self._options.pin_prefix:
            pinned_blocks = sum(len(request.pin.hashes) for request in requests if request.pin)
            headers["x-warmroute-pinned-tokens"] = str(pinned_blocks * chain.block_size)
        return headers


class CompletionReply(Reply):
    def __init__(self, generation: Generation, options: Options, request_id: str, model: str, chat: bool) -> None:
        super().__init__(generation, options, request_id, model)
        self._stream_options = options.stream_options or StreamOptions()
        self._chat = chat
        self._shown_prompts: set[int] = set()  # the choices whose prompt's ids have been sent
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{request_id}",
            "object": _object_name(chat, bool(options.stream)),
            "created": int(time.time()),
            "model": model,
        }

    def failure(self, error: RequestError) -> bytes:
        return error.event()

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        by_choice: list[list[Piece]] = [[] for _ in self._generation.requests]
        for piece in pieces:
            by_choice[piece.index].append(piece)
        choices = []
        for own in by_choice:
            joined = Piece(own[-1].index, "".join(piece.text for piece in own), own[-1].finish_reason)
            joined.scored = [scored for piece in own for scored in piece.scored]
            joined.tokens = [token for piece in own for token in piece.tokens]
            message: dict[str, Any] = {"role": "assistant", "content": joined.text}
            message |= _reasoning("".join(piece.reasoning for piece in own))
            if calls := _whole_calls([delta for piece in own for delta in piece.calls]):
                message |= {"content": joined.text or None, "tool_calls": calls}
            choices.append(self._choice(joined, {"message": message} if self._chat else {"text": joined.text}))
        return self._head | {"choices": choices, "usage": self._usage()} | self._sglext() | self._chat_prompt_ids()

    def preamble(self) -> bytes:
        """A chat stream starts with one chunk for each choice, which has only the role."""
        if not self._chat:
            return b""
        indexes = range(len(self._generation.requests))
        delta = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self._chunk([self._choice(Piece(index, "", None), delta)]) for index in indexes)

    def event(self, piece: Piece) -> bytes:
        has_output = piece.text or piece.reasoning or piece.calls or piece.scored
        if not (has_output or piece.finish_reason or self._options.return_token_ids):
            return b""
        if not self._chat:
            return self._chunk([self._choice(piece, {"text": piece.text})])
        delta: dict[str, Any] = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            delta |= _reasoning(piece.reasoning)
        if piece.calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in piece.calls]
        return self._chunk([self._choice(piece, {"delta": delta})])

    def ending(self) -> bytes:
        events = []
        if sglext := self._sglext():
            events.append(self._event({"choices": []} | sglext))
        if self._stream_options.include_usage:
            events.append(self._event({"choices": [], "usage": self._usage()}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def _choice(self, piece: Piece, content: dict[str, Any]) -> dict[str, Any]:
        logprobs = None
        if piece.scored or (not self._options.stream and self._options.reported_logprobs is not None):
            format_logprobs = chat_logprobs if self._chat else completion_logprobs
            logprobs = format_logprobs(self._generation.tokenizer, piece.scored)
        choice = {"index": piece.index, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        if self._options.return_token_ids:
            choice["token_ids"] = piece.tokens
            choice |= {} if self._chat else self._prompt_ids(piece.index)
        return choice

    def _prompt_ids(self, index: int) -> dict[str, Any]:
        """Once. As in vLLM, a completion has them in each choice, and a chat at its top level."""
        if index in self._shown_prompts:
            return {}
        self._shown_prompts.add(index)
        request = self._generation.requests[index]
        return {"prompt_token_ids": request.chain.tokens[: request.prompt_tokens].tolist()}

    def _chat_prompt_ids(self) -> dict[str, Any]:
        return self._prompt_ids(0) if self._chat and self._options.return_token_ids else {}

    def _chunk(self, choices: list[dict[str, Any]]) -> bytes:
        fields: dict[str, Any] = {"choices": choices} | self._chat_prompt_ids()
        if self._stream_options.include_usage:
            fields["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return self._event(fields)

    def _event(self, fields: dict[str, Any]) -> bytes:
        return b"data: " + msgspec.json.encode(self._head | fields) + b"\n\n"

    def _usage(self) -> dict[str, Any]:
        hit = self._generation.hit
        completion_tokens = self._generation.completion_tokens
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": hit.tokens, "cached_tokens_details": hit},
        }
        if reasoning_tokens := self._generation.reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage

    def _sglext(self) -> dict[str, Any]:
        if not self._options.return_cached_tokens_details:
            return {}
        return {"sglext": {"cached_tokens_details": self._generation.hit}}


def typed_event(kind: str, **members: Any) -> bytes:
    """An event of the Messages or the Responses API."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **members}))


def _object_name(chat: bool, stream: bool) -> str:
    if not chat:
        return "text_completion"
    return "chat.completion.chunk" if stream else "chat.completion"


def _reasoning(text: str) -> dict[str, str]:
    """Under vLLM's name and SGLang's, since clients read one or the other."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _call(delta: CallDelta) -> dict[str, Any]:
    if delta.name is None:
        return {"function": {"arguments": delta.arguments}}
    return {"id": delta.id, "type": "function", "function": {"name": delta.name, "arguments": delta.arguments}}


def _whole_calls(deltas: list[CallDelta]) -> list[dict[str, Any]]:
    calls = []
    for _, group in groupby(deltas, lambda delta: delta.index):
        own = list(group)
        calls.append(_call(replace(own[0], arguments="".join(delta.arguments for delta in own))))
    return calls
