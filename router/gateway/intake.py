"""From a copy of a request's body to the job that placement sees, in each dialect of the workers that may take it."""

import asyncio
import contextlib
import itertools
import math
import time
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
from worker.protocol.http import parse_object
from worker.rendering.chat import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from worker.rendering.locality import HEAD_MESSAGES
from worker.rendering.renderer import Prompt
from worker.rendering.unrenderable import NOT_RENDERABLE

from ..fleet.catalog import Catalog
from ..fleet.fleet import Fleet
from ..fleet.pool import Dialect
from ..placement.hash_memory import HashMemory
from ..placement.job import Job, Traits
from ..placement.queue import Priority
from ..prompts.engine_tokens import EngineTokenizer
from ..prompts.jobs import Jobs
from ..prompts.queries import Query, given_tokens, queries
from ..prompts.samples import TokenSample, TokenSampler
from .bodies import FORM, Form, content_label, decoded, is_json
from .conversations import ChangedError, Conversations, Known
from .edits import splice
from .limits import Limits, check_shape, too_deep
from .owners import key_of
from .resumable import is_resumable
from .session_names import SessionNames, session_key
from .stored import NO_USE, StoredUse, refuse_chosen_id, stored_use
from .tenant_edits import tenant_edits
from .tenants import ANYONE, Caller

MATCHED_PATHS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
PRIORITY = "x-warmroute-priority"
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_OPENING_CHARS = 256
INLINE_BODY_BYTES = 128 << 10  # a larger one is read on a thread, so that it stalls no stream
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
    stored: StoredUse = NO_USE
    sample: TokenSample | None = None  # if its tokens are to be compared with its worker's


class _Reading(Struct):
    parsed: Parsed
    fields: dict[str, Any]
    jobs: Jobs
    queries: dict[Dialect, list[Query]]  # for the dialects whose tokens an engine must make
    refusal: RequestError | None  # why a renderer could not render it
    whole: bool  # whether `fields` are all of the body's
    tokens: dict[Dialect, bytes] | None = None  # if the router has made them for every dialect


class Intake:
    def __init__(self, fleet: Fleet, tokenizer: EngineTokenizer, sampler: TokenSampler) -> None:
        self.sampler = sampler
        self.unrendered: Counter[str] = Counter()  # requests that could only be matched on their text, by path
        self.stream_usage: bool | None = None  # whether to ask streams for usage; None: where that is known to work
        self.resume_streams = False
        self.limits = Limits()
        self.names = SessionNames()
        self._fleet = fleet
        self._tokenizer = tokenizer
        self._hashes = HashMemory()
        self._conversations = Conversations()

    def close(self) -> None:
        self._tokenizer.close()
        self.sampler.close()

    async def parse(self, method: str, path: str, headers: Mapping[str, str], body: bytes, caller: Caller) -> Parsed:
        if method != "POST" or path not in MATCHED_PATHS:
            read = partial(self._pass_through, method, path, headers, body, caller, self._fleet.catalog())
            return read() if _is_light(headers, body) else await _on_thread(read)
        reading = await self._read(path, headers, body, caller)
        parsed = reading.parsed
        if not parsed.job.rendered:
            self.unrendered[path] += 1
        elif reading.whole and _is_light(headers, body) and self.sampler.wants(time.monotonic()):
            parsed.sample = TokenSample(path, reading.fields, _credentials(headers, caller))
        return parsed

    async def inspect(self, path: str, headers: Mapping[str, str], body: bytes, caller: Caller = ANYONE) -> Parsed:
        """Like `parse`, but it counts nothing, and refuses a body that no worker would take."""
        reading = await self._read(path, headers, body, caller)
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
        self, method: str, path: str, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog
    ) -> Parsed:
        fields, edited_body = self._any_body(headers, body, caller, catalog) if body else ({}, None)
        model, stored = _model_in(fields), _checked_use(method, path, fields, caller)
        if method == "POST" and not stored.named:
            catalog.require_model(model)
        session = key_of(stored.named[0], caller) if stored.named else None
        traits = Traits(streamed=False, session=session, strict=session is not None, tenant=caller.tenant)
        return Parsed(model, Job([], 0, traits), caller, edited_body=edited_body, stored=stored)

    def _any_body(
        self, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog
    ) -> tuple[dict[str, Any], bytes | None]:
        """Its fields as the worker will get them, and the body if it is edited.

        An engine may read JSON under any label, so a tenant's body must be JSON or a form, whatever it claims.
        """
        label = content_label(headers)
        try:
            if label.get_content_type() == FORM:
                form = Form(label, decoded(headers, body, self.limits.max_body_bytes))
                fields: dict[str, Any] = form.fields()
                name = catalog.aliases.get(fields.get("model", ""))
                return (fields | {"model": name}, form.with_field("model", name)) if name else (fields, None)
            plain, fields, edits = self._fields(headers, body, caller, catalog)
        except RequestError:
            if caller.tenant or is_json(label):
                raise
            return {}, None
        return fields | edits, splice(plain, fields, edits) if edits else None

    async def _read(self, path: str, headers: Mapping[str, str], body: bytes, caller: Caller) -> _Reading:
        catalog = self._fleet.catalog()
        read, reading = partial(self._read_now, path, headers, body, caller, catalog), None
        if known := self._conversations.find(body, caller.scope("")) if _may_return(path, headers) else None:
            with contextlib.suppress(ChangedError, RequestError):
                reading = read(known) if _is_light(headers, known.short) else await _on_thread(read, known)
        reading = reading or (read(None) if _is_light(headers, body) else await _on_thread(read, None))
        if reading.queries:
            await self._ask_engines(reading, _credentials(headers, caller), _is_light(headers, body))
        return reading

    async def _ask_engines(self, reading: _Reading, credentials: Mapping[str, str], is_light: bool) -> None:
        members = [member for member in self._fleet.ready(reading.parsed.model) if member.may_be_asked]

        async def ask(dialect: Dialect, asked: list[Query]) -> None:
            alike = [member for member in members if member.dialect == dialect]
            reading.jobs.prompts[dialect] = await self._tokenizer.prompts(asked, alike, credentials)

        await asyncio.gather(*itertools.starmap(ask, reading.queries.items()))
        build = partial(reading.jobs.build, self._hashes.chain)
        reading.parsed.job = next(iter((build() if is_light else await _on_thread(build)).values()))

    def _fields(
        self, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog
    ) -> tuple[bytes, dict[str, Any], dict[str, object]]:
        """The plain body, its members, and the edits that it gets on every route."""
        body = decoded(headers, body, self.limits.max_body_bytes)
        fields = parse_object(body, too_deep)
        check_shape(fields, body)
        edits = tenant_edits(fields, caller)
        if isinstance(model := fields.get("model"), str) and model in catalog.aliases:
            edits["model"] = catalog.aliases[model]
        return body, fields, edits

    def _read_now(
        self, path: str, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog, known: Known | None
    ) -> _Reading:
        plain, fields, edits = self._fields(headers, known.short if known else body, caller, catalog)
        options = _options_with_usage(fields) if path in (CHAT, COMPLETIONS) else None
        if options and self.asks_usage(catalog, _model_in(fields | edits)):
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

    def asks_usage(self, catalog: Catalog, model: str | None) -> bool:
        """Whether streams are asked for their usage, which a rollout's hit-rate gate needs."""
        if self.stream_usage is not None:
            return self.stream_usage
        engines = [dialect.engine for dialect in catalog.dialects(model)]
        return all(each.takes_stream_usage for each in engines) and not all(each.counts_in_header for each in engines)

    def _describe(
        self,
        path: str,
        headers: Mapping[str, str],
        fields: dict[str, Any],
        caller: Caller,
        catalog: Catalog,
        known: Known | None,
    ) -> _Reading:
        """A body that neither the router nor an engine can tokenize is matched on its text: the worker is its judge."""
        model = _model_in(fields)
        stored = _checked_use("POST", path, fields, caller) if path == RESPONSES else NO_USE
        if not stored.named:
            catalog.require_model(model)
        traits, set_cookie = self._traits(headers, fields, caller, model, stored)
        dialects, refusal, asked = catalog.dialects(model), None, {}
        jobs = Jobs(fields, catalog.adapter(model, fields.get("lora_path")), traits, dialects)
        for dialect in dialects:
            ask = dialect.asked is not None
            try:
                jobs.prompts[dialect] = known.prompts(dialect, fields) if known else _prompts(dialect, path, fields)
            except RequestError as error:
                if known:
                    raise
                refusal, ask = error, error.code == NOT_RENDERABLE
            if ask and not jobs.prompts.get(dialect) and (found := queries(path, fields, dialect, caller.scope(""))):
                asked[dialect] = found
        built = jobs.build(self._hashes.chain)
        job = next(iter(built.values()))
        parsed = Parsed(model, job, caller, set_cookie, stored=stored)
        reading = _Reading(parsed, fields, jobs, asked, None if job.rendered else refusal, whole=known is None)
        if all(each.exact for each in built.values()):
            reading.tokens = {dialect: each.prompts[0] for dialect, each in built.items()}
        return reading

    def _traits(
        self, headers: Mapping[str, str], fields: dict[str, Any], caller: Caller, model: str | None, stored: StoredUse
    ) -> tuple[Traits, str | None]:
        name, set_cookie = self.names.find(headers, fields), None
        if name is None and (cookie := self.names.new_cookie()):
            name, set_cookie = cookie
        session = None if name is None else session_key(caller.scope(name), model)
        traits = Traits(
            streamed=fields.get("stream") is True,
            conversation=_conversation(fields, caller) if session is None else session,
            session=key_of(stored.named[0], caller) if stored.named else session,
            strict=bool(stored.named),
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
    # vLLM ignores `continuous_usage_stats` only while there is no usage. A client that sets it is left alone.
    return None if options.get("continuous_usage_stats") else options | {"include_usage": True}


def _model_in(fields: Mapping[str, Any]) -> str | None:
    model = fields.get("model") or None
    if not isinstance(model, str | None):
        raise RequestError("`model` must be a string", param="model")
    return model


def _checked_use(method: str, path: str, fields: dict[str, Any], caller: Caller) -> StoredUse:
    stored = stored_use(method, path, fields)
    if stored.creates and caller.tenant:
        refuse_chosen_id(fields)
    return stored


def _on_thread(read: Callable[..., _Read], *arguments: object) -> Awaitable[_Read]:
    return asyncio.get_running_loop().run_in_executor(_READERS, read, *arguments)


def _may_return(path: str, headers: Mapping[str, str]) -> bool:
    return path == CHAT and "Content-Encoding" not in headers


def _prompts(dialect: Dialect, path: str, fields: dict[str, Any]) -> list[Prompt] | None:
    """None if the router cannot make them by itself."""
    if dialect.renderer:
        return dialect.renderer.prompts(path, fields, dialect.engine.chat)
    return given_tokens(fields) if dialect.asked is not None and path == COMPLETIONS else None


def _credentials(headers: Mapping[str, str], caller: Caller) -> dict[str, str]:
    """Where the router checks no keys, an engine's /tokenize may want the client's."""
    return {"Authorization": headers["Authorization"]} if caller is ANYONE and "Authorization" in headers else {}


def _is_light(headers: Mapping[str, str], body: bytes) -> bool:
    return len(body) <= INLINE_BODY_BYTES and "Content-Encoding" not in headers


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
