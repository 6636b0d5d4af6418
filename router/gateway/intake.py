"""From a copy of a request's body to the job that placement sees, in each dialect of the workers that may take it."""

import asyncio
import contextlib
import math
import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from worker.protocol.errors import RequestError
from worker.protocol.hashing import TOKEN_BYTES, chain_root
from worker.protocol.http import parse_object, too_large
from worker.rendering.locality import HEAD_MESSAGES
from worker.rendering.renderer import Prompt
from worker.rendering.unrenderable import NOT_RENDERABLE

from ..fleet.catalog import Catalog
from ..fleet.fleet import Fleet
from ..fleet.pool import Dialect
from ..placement.hash_memory import HashMemory
from ..placement.job import Job, Traits
from ..placement.queue import Priority
from .conversations import ChangedError, Conversations, Known
from .edits import splice
from .engine_tokens import EngineTokenizer
from .limits import Limits, check_shape, too_deep
from .resumable import is_resumable
from .session_names import SessionNames, response_key, session_key
from .tenants import ANYONE, Caller

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
MATCHED_PATHS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
PRIORITY = "x-warmroute-priority"
_STORED_RESPONSE = re.compile(r"/v1/responses/([^/]+)")
_RESPONSE_ACTIONS = ("input_tokens", "compact", "render")
_TEXT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PLAIN_ROOT = chain_root()
_OPENING_CHARS = 256
INLINE_BODY_BYTES = 128 << 10  # a larger one is read on a thread, so that it stalls no stream
MAX_MATCHED_TEXT_BYTES = 2 << 20
_READERS = ThreadPoolExecutor(2, "reader")  # more would only take turns at the GIL, before the event loop
_Read = TypeVar("_Read")
_ENGINE_MAY_ACCEPT = ("unsupported_content", NOT_RENDERABLE, "too_long")


class Parsed(Struct):
    model: str | None
    job: Job
    caller: Caller
    set_cookie: str | None = None
    edited_body: bytes | None = None  # never compressed
    hides_usage: bool = False  # the router asked for the stream's usage, and the client did not
    resumable: bool = False


class _Reading(Struct):
    parsed: Parsed
    fields: dict[str, Any]
    root: int
    refusal: RequestError | None  # why a renderer could not render it
    tokens: dict[Dialect, bytes] | None = None  # if every dialect has them


class Intake:
    def __init__(self, fleet: Fleet, tokenizer: EngineTokenizer) -> None:
        self.unrendered: Counter[str] = Counter()  # requests that could only be matched on their text, by path
        self.stream_usage = self.resume_streams = False
        self.limits = Limits()
        self.names = SessionNames()
        self._fleet = fleet
        self._tokenizer = tokenizer
        self._hashes = HashMemory()
        self._conversations = Conversations()

    async def parse(self, method: str, path: str, headers: Mapping[str, str], body: bytes, caller: Caller) -> Parsed:
        if method != "POST" or path not in MATCHED_PATHS:
            read = partial(self._pass_through, path, headers, body, caller, self._fleet.catalog())
            return read() if _is_light(headers, body) else await _on_thread(read)
        parsed = (await self._read(path, headers, body, caller)).parsed
        if not parsed.job.rendered:
            self.unrendered[path] += 1
        return parsed

    async def inspect(self, path: str, headers: Mapping[str, str], body: bytes) -> Parsed:
        """Like `parse`, but it counts nothing, and refuses a body that no worker would take."""
        reading = await self._read(path, headers, body, ANYONE)
        if reading.refusal and reading.refusal.code not in _ENGINE_MAY_ACCEPT:
            raise reading.refusal
        return reading.parsed

    async def reread(self, path: str, body: bytes, first: Parsed) -> Parsed:
        """Reads the continuation of a request, whose body has had its edits."""
        parsed = (await self._read(path, {}, body, ANYONE)).parsed
        if not parsed.job.exact:
            raise RequestError(
                "the worker broke off a reply that cannot be continued", status=502, code="worker_failed"
            )
        for job in (parsed.job, *parsed.job.variants.values()):
            job.traits = first.job.traits
        return replace(first, job=parsed.job)

    def _pass_through(
        self, path: str, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog
    ) -> Parsed:
        """An engine may serve a prompt under any route and label, so a guarded body is read whatever it claims."""
        stored = _STORED_RESPONSE.match(path)
        session = response_key(caller.scope(stored[1])) if stored and stored[1] not in _RESPONSE_ACTIONS else None
        traits = Traits(streamed=False, session=session, strict=session is not None, tenant=caller.tenant)
        parsed, kind = Parsed(None, Job([], 0, traits), caller), headers.get("Content-Type", "")
        is_form = kind.startswith("multipart/") and body.lstrip().startswith(b"--")
        if body and ("json" in kind or ((caller.isolated or not caller.may_pin) and not is_form)):
            body, fields, edits = self._fields(headers, body, caller, catalog)
            parsed.model = model if isinstance(model := (fields | edits).get("model"), str) else None
            parsed.edited_body = splice(body, fields, edits) if edits else None
        return parsed

    async def _read(self, path: str, headers: Mapping[str, str], body: bytes, caller: Caller) -> _Reading:
        catalog = self._fleet.catalog()
        read, reading = partial(self._read_now, path, headers, body, caller, catalog), None
        if known := self._conversations.find(body, caller.scope("")) if _may_return(path, headers) else None:
            with contextlib.suppress(ChangedError, RequestError):
                reading = read(known) if _is_light(headers, known.short) else await _on_thread(read, known)
        reading = reading or (read(None) if _is_light(headers, body) else await _on_thread(read, None))
        parsed = reading.parsed
        if path == CHAT and reading.refusal and reading.refusal.code == NOT_RENDERABLE:
            credentials = headers if caller is ANYONE else {}
            tokens = await self._tokenizer.tokens(self._fleet.ready(parsed.model), credentials, reading.fields)
            parsed.job = Job([tokens], reading.root, parsed.job.traits) if tokens else parsed.job
        return reading

    def _fields(
        self, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog
    ) -> tuple[bytes, dict[str, Any], dict[str, object]]:
        """The plain body, its members, and the edits that it gets on every route."""
        body = decoded(headers, body, self.limits.max_body_bytes)
        fields = parse_object(body, too_deep)
        check_shape(fields, body)
        if not caller.may_pin and fields.get("pin_prefix") not in (None, False):
            raise RequestError("this API key may not pin", status=403, code="pin_forbidden", param="pin_prefix")
        edits: dict[str, object] = {}
        if isinstance(model := fields.get("model"), str) and model in catalog.aliases:
            edits["model"] = catalog.aliases[model]
        if caller.isolated:
            edits["cache_salt"] = caller.salt(fields.get("cache_salt"))
        return body, fields, edits

    def _read_now(
        self, path: str, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog, known: Known | None
    ) -> _Reading:
        plain, fields, edits = self._fields(headers, known.short if known else body, caller, catalog)
        if self.stream_usage and path in (CHAT, COMPLETIONS) and (options := _options_with_usage(fields)):
            edits["stream_options"] = options
        reading = self._describe(path, headers, fields | edits if edits else fields, caller, catalog, known)
        parsed = reading.parsed
        if reading.tokens and _may_return(path, headers):
            self._conversations.remember(body, caller.scope(""), known, reading.fields, reading.tokens)
        if edits:
            parsed.edited_body = splice(body if known else plain, fields, edits)
            parsed.hides_usage = "stream_options" in edits
        if self.resume_streams and path in (CHAT, COMPLETIONS):
            parsed.resumable = parsed.job.exact and is_resumable(fields)
        return reading

    def _describe(
        self,
        path: str,
        headers: Mapping[str, str],
        fields: dict[str, Any],
        caller: Caller,
        catalog: Catalog,
        known: Known | None,
    ) -> _Reading:
        """A body that cannot be rendered is matched on its text: the worker is its judge."""
        model, salt = fields.get("model") or None, fields.get("cache_salt")
        if not isinstance(model, str | None):
            raise RequestError("`model` must be a string", param="model")
        salt, adapter = salt if isinstance(salt, str) else None, catalog.adapter(model, fields.get("lora_path"))
        root, refusal = chain_root(salt, adapter) if salt or adapter else _PLAIN_ROOT, None
        traits, set_cookie = self._traits(path, headers, fields, caller, model)
        jobs: dict[Dialect, Job] = {}
        for dialect, block_sizes in catalog.dialects(model).items():
            try:
                prompts = known.prompts(dialect, fields) if known else _prompts(dialect, path, fields)
            except RequestError as error:
                if known:
                    raise
                prompts, refusal = None, error
            job = _tokens_job(prompts, root, traits) if prompts else _text_job(fields, salt, adapter, traits)
            for earlier in jobs.values():
                job = earlier if earlier.prompts == job.prompts else job
            jobs[dialect] = job
            for size in block_sizes:  # here, so that a long prompt is hashed off the event loop too
                job.chains(size, self._hashes.chain)
        job = next(iter(jobs.values()))
        job.variants = {dialect: each for dialect, each in jobs.items() if each is not job}
        tokens = {dialect: each.prompts[0] for dialect, each in jobs.items() if each.exact}
        reading = _Reading(Parsed(model, job, caller, set_cookie), fields, root, None if job.rendered else refusal)
        reading.tokens = tokens if len(tokens) == len(jobs) else None
        return reading

    def _traits(
        self, path: str, headers: Mapping[str, str], fields: dict[str, Any], caller: Caller, model: str | None
    ) -> tuple[Traits, str | None]:
        name, set_cookie = self.names.find(headers, fields), None
        if name is None and (cookie := self.names.new_cookie()):
            name, set_cookie = cookie
        session = None if name is None else session_key(caller.scope(name), model)
        previous = fields.get("previous_response_id") if path == RESPONSES else None
        continues = isinstance(previous, str)
        traits = Traits(
            streamed=fields.get("stream") is True,
            conversation=_conversation(fields, caller) if session is None else session,
            session=response_key(caller.scope(str(previous))) if continues else session,
            strict=continues,
            tenant=caller.tenant,
            max_tokens=min([math.inf, *[n for n in map(fields.get, _LIMIT_FIELDS) if type(n) is int and n > 0]]),
        )
        return traits, set_cookie


def priority_of(headers: Mapping[str, str]) -> Priority:
    if not (name := headers.get(PRIORITY, "").strip().upper()):
        return Priority.STANDARD
    if name not in Priority.__members__:
        raise RequestError(f"the header {PRIORITY} must be interactive, standard or batch")
    return Priority[name]


def _options_with_usage(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The `stream_options` to send instead, if the request is a stream that asks for no usage."""
    options = fields.get("stream_options") or {}
    if fields.get("stream") is not True or not isinstance(options, dict) or options.get("include_usage"):
        return None
    return options | {"include_usage": True}


def _on_thread(read: Callable[..., _Read], *arguments: object) -> Awaitable[_Read]:
    return asyncio.get_running_loop().run_in_executor(_READERS, read, *arguments)


def _may_return(path: str, headers: Mapping[str, str]) -> bool:
    return path == CHAT and "Content-Encoding" not in headers


def _prompts(dialect: Dialect, path: str, fields: dict[str, Any]) -> list[Prompt] | None:
    return dialect.renderer.prompts(path, fields, dialect.engine.chat) if dialect.renderer else None


def _is_light(headers: Mapping[str, str], body: bytes) -> bool:
    return len(body) <= INLINE_BODY_BYTES and "Content-Encoding" not in headers


def decoded(headers: Mapping[str, str], body: bytes, limit_bytes: int) -> bytes:
    encoding = headers.get("Content-Encoding", "identity").strip().lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise RequestError(f"Content-Encoding {encoding!r} is not supported; use gzip, deflate or none", status=415)
    try:
        plain = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit_bytes + 1)
    except zlib.error:
        raise RequestError(f"the body is not valid {encoding}") from None
    if len(plain) > limit_bytes:
        raise too_large(limit_bytes)
    return plain


def _tokens_job(prompts: list[Prompt], root: int, traits: Traits) -> Job:
    true_tokens = prompts[0].token_count if prompts[0].rest else None
    return Job([prompt.tokens + prompt.rest for prompt in prompts], root, traits, true_tokens)


def _text_job(fields: dict[str, Any], salt: str | None, adapter: str | None, traits: Traits) -> Job:
    """The prompt's parts in the order that templates put them, four bytes standing for a token."""
    text = msgspec.json.encode([fields[name] for name in _TEXT_FIELDS if name in fields])[:MAX_MATCHED_TEXT_BYTES]
    pieces = text.ljust(-(-len(text) // TOKEN_BYTES) * TOKEN_BYTES)
    return Job([pieces], chain_root(salt, f"text:{adapter}"), traits, true_tokens=0)


def _conversation(fields: dict[str, Any], caller: Caller) -> int:
    """Names a conversation by its first user message, which every later turn repeats."""
    turns = fields.get("messages") or fields.get("input") or fields.get("prompt")
    if isinstance(turns, list):
        head = turns[:HEAD_MESSAGES]
        users = [turn.get("content") for turn in head if isinstance(turn, dict) and turn.get("role") == "user"]
        turns = users[0] if users else head if head and isinstance(head[0], dict) else turns[:_OPENING_CHARS]
    elif isinstance(turns, str):
        turns = turns[:_OPENING_CHARS]
    return xxh3_64_intdigest(msgspec.json.encode([turns, caller.scope("")]))
