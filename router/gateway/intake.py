"""From a copy of a request's body to the job that placement sees. The body itself is never changed."""

import asyncio
import math
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from worker.protocol.errors import RequestError
from worker.protocol.hashing import TOKEN_BYTES, chain_root
from worker.protocol.http import INLINE_BODY_BYTES, MAX_BODY_BYTES, parse_object, too_large
from worker.protocol.renderer import Renderer

from ..placement.job import Job
from ..placement.queue import Priority
from .session_names import SessionNames, session_key

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MATCHED_PATHS = (CHAT, COMPLETIONS, "/v1/responses", "/v1/messages")
_TEXT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_OPENING_CHARS = 256
PRIORITY = "x-warmroute-priority"


class Parsed(Struct):
    model: str | None
    job: Job
    set_cookie: str | None = None


class Intake:
    def __init__(self, renderer: Renderer | None, session_names: SessionNames) -> None:
        self.unrendered: Counter[str] = Counter()  # requests that could only be matched on their text, by path
        self._renderer = renderer
        self._session_names = session_names

    async def parse(self, path: str, headers: Mapping[str, str], body: bytes, block_sizes: set[int]) -> Parsed:
        if path not in MATCHED_PATHS:
            return Parsed(_model_if_any(headers, body), Job([], 0, streamed=False))
        if len(body) <= INLINE_BODY_BYTES and "Content-Encoding" not in headers:
            parsed = self._parse(path, headers, body, block_sizes)
        else:
            parsed = await asyncio.to_thread(self._parse, path, headers, body, block_sizes)
        if not parsed.job.rendered:
            self.unrendered[path] += 1
        return parsed

    def from_fields(self, path: str, headers: Mapping[str, str], fields: dict[str, Any], strict: bool) -> Parsed:
        """Unless `strict`, a body that cannot be rendered is matched on its text: the worker is its judge."""
        model, salt = fields.get("model"), fields.get("cache_salt")
        if not isinstance(model, str | None):
            raise RequestError("`model` must be a string", param="model")
        prompts = None
        try:
            prompts = self._render(path, fields)
        except RequestError as error:
            if strict and error.code != "unsupported_content":
                raise
        name, set_cookie = self._session_names.find(headers, fields), None
        if name is None and (cookie := self._session_names.new_cookie()):
            name, set_cookie = cookie
        session = None if name is None else session_key(name, model or None)
        job = Job(
            prompts or [_as_text(fields)],
            chain_root(salt if isinstance(salt, str) else None, None if prompts else "text"),
            rendered=bool(prompts),
            streamed=fields.get("stream") is True,
            conversation=_conversation(fields) if session is None else session,
            session=session,
            max_tokens=min(
                (n for key in _LIMIT_FIELDS if type(n := fields.get(key)) is int and n > 0), default=math.inf
            ),
        )
        return Parsed(model or None, job, set_cookie)

    def _parse(self, path: str, headers: Mapping[str, str], body: bytes, block_sizes: set[int]) -> Parsed:
        fields = parse_object(_decoded(headers, body))
        try:
            parsed = self.from_fields(path, headers, fields, strict=False)
        except RecursionError:
            raise RequestError("the body's JSON is nested too deeply", code="invalid_json") from None
        for size in block_sizes:  # here, so that a long prompt is hashed off the event loop too
            parsed.job.chains(size)
        return parsed

    def _render(self, path: str, fields: dict[str, Any]) -> list[bytes] | None:
        if self._renderer and path == CHAT:
            return [self._renderer.chat(fields).tokens]
        if self._renderer and path == COMPLETIONS:
            return [prompt.tokens for prompt in self._renderer.completion(fields)]
        return None


def priority_of(headers: Mapping[str, str]) -> Priority:
    name = headers.get(PRIORITY, "").strip().upper() or Priority.STANDARD.name
    if name not in Priority.__members__:
        raise RequestError(f"the header {PRIORITY} must be interactive, standard or batch")
    return Priority[name]


def _decoded(headers: Mapping[str, str], body: bytes) -> bytes:
    encoding = headers.get("Content-Encoding", "identity").strip().lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise RequestError(f"Content-Encoding {encoding!r} is not supported; use gzip, deflate or none", status=415)
    try:
        decoded = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise RequestError(f"the body is not valid {encoding}") from None
    if len(decoded) > MAX_BODY_BYTES:
        raise too_large()
    return decoded


def _model_if_any(headers: Mapping[str, str], body: bytes) -> str | None:
    if not body or "json" not in headers.get("Content-Type", ""):
        return None
    model = parse_object(_decoded(headers, body)).get("model")
    return model if isinstance(model, str) else None


def _as_text(fields: dict[str, Any]) -> bytes:
    """The prompt's parts in the order that templates put them, four bytes standing for a token."""
    text = msgspec.json.encode([fields[name] for name in _TEXT_FIELDS if name in fields])
    return text.ljust(-(-len(text) // TOKEN_BYTES) * TOKEN_BYTES)


def _conversation(fields: dict[str, Any]) -> int:
    """Names a conversation by its first user message, which every later turn repeats."""
    turns = fields.get("messages") or fields.get("input") or fields.get("prompt")
    if isinstance(turns, list):
        users = (turn.get("content") for turn in turns if isinstance(turn, dict) and turn.get("role") == "user")
        turns = next(users, None) or turns[:_OPENING_CHARS]
    elif isinstance(turns, str):
        turns = turns[:_OPENING_CHARS]
    return xxh3_64_intdigest(msgspec.json.encode(turns))
