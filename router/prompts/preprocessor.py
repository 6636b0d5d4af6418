"""From a request's body to the tokens and hashes that the dispatcher needs, and the few edits that the body gets."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from worker.net.http import parse_object
from worker.net.json_size import check_json_size
from worker.protocol.errors import RequestError
from worker.rendering.chat import CHAT, COMPLETIONS, MATCHED_PATHS, RESPONSES
from worker.rendering.renderer import Prompt
from worker.rendering.unrenderable import NOT_RENDERABLE

from ..config.limits import Limits
from ..config.session_sources import DEFAULT_SOURCES
from ..fleet.catalog import Catalog
from ..fleet.pool import TokenizationProfile
from ..scheduling.request import NO_USE, StoredUse, TokenizedRequest
from ..scheduling.tenants import ANYONE, Caller
from .bodies import FORM, Form, check_shape, content_label, decoded, is_json, too_deep
from .conversations import ChangedError, Conversations, Known
from .edits import splice
from .engine_tokens import EngineTokenizer
from .hash_memory import HashMemory
from .native_routes import NATIVE_PATHS, POOLING_PATHS, as_completion
from .queries import Query, given_tokens, queries
from .resumable import is_resumable
from .session_names import SessionNames
from .stored import refuse_chosen_id, stored_use
from .tenant_edits import check_model, tenant_edits
from .traits import model_in, plain_traits, prompt_traits
from .transfer_fields import refuse_transfer_fields
from .variants import Variants

INLINE_BODY_BYTES = 128 << 10  # a larger one is read on a thread, so that it stalls no stream
_READERS = ThreadPoolExecutor(2, "reader")  # more would only take turns at the GIL, before the event loop
_Read = TypeVar("_Read")
_ENGINE_MAY_ACCEPT = ("unsupported_content", NOT_RENDERABLE, "too_long")


class PromptRules(Struct, frozen=True, kw_only=True):
    """The settings that bear on how a body is read."""

    limits: Limits = Limits()
    session_sources: Sequence[str] = DEFAULT_SOURCES
    session_cookie: bool = False
    stream_usage: bool | None = None  # whether to ask streams for usage; None: where that is known to work
    resume_streams: bool = False


class Prepared(Struct):
    """A body that has been read: `request` is for the dispatcher, and the rest for whoever sends it."""

    request: TokenizedRequest
    set_cookie: str | None = None
    edited_body: bytes | None = None  # never compressed
    hides_usage: bool = False  # the router asked for the stream's usage, and the client did not
    resumable: bool = False


class _Reading(Struct):
    """A `Prepared` that may still lack the tokens which only an engine can make."""

    prepared: Prepared
    variants: Variants
    queries: dict[TokenizationProfile, list[Query]]
    refusal: RequestError | None  # why a renderer could not render it
    tokens: dict[TokenizationProfile, bytes] | None = None  # if the router has made them for every tokenization


class Preprocessor:
    """Reads bodies. `catalog` gives the fleet's models and tokenizations as they are now."""

    def __init__(self, catalog: Callable[[], Catalog], tokenizer: EngineTokenizer, rules: PromptRules) -> None:
        self.catalog = catalog
        self._tokenizer = tokenizer
        self._hashes = HashMemory()
        self._conversations = Conversations()
        self.configure(rules)

    def configure(self, rules: PromptRules) -> None:
        self.rules = rules
        self._names = SessionNames(rules.session_sources, rules.session_cookie)

    async def prepare(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes, caller: Caller
    ) -> Prepared:
        """A body that neither the router nor an engine can tokenize is matched on its text: the worker is its judge."""
        if method == "POST" and (path in MATCHED_PATHS or path in NATIVE_PATHS):
            return (await self._read(path, headers, body, caller)).prepared
        read = partial(self._pass_through, method, path, headers, body, caller, self.catalog())
        return read() if _is_light(headers, body) else await _on_thread(read)

    def prepare_handshake(self, headers: Mapping[str, str], model: str | None, caller: Caller) -> Prepared:
        """For a WebSocket, which names its model in its URL and has no body."""
        catalog = self.catalog()
        model = catalog.aliases.get(model or "", model)
        check_model(catalog, caller, model, None, is_needed=True)
        return Prepared(TokenizedRequest([], 0, plain_traits(headers, caller, model, NO_USE)))

    async def inspect(
        self, path: str, headers: Mapping[str, str], body: bytes, caller: Caller = ANYONE
    ) -> TokenizedRequest:
        """For a body that will not be sent. It refuses one that no worker would take."""
        reading = await self._read(path, headers, body, caller)
        if reading.refusal and reading.refusal.code not in _ENGINE_MAY_ACCEPT:
            raise reading.refusal
        return reading.prepared.request

    async def reread(self, path: str, body: bytes, first: Prepared) -> Prepared:
        """Reads the continuation of a request, whose body has had its edits."""
        request = (await self._read(path, {}, body, ANYONE)).prepared.request
        if not request.exact:
            message = "the worker broke off a reply that cannot be continued"
            raise RequestError(message, status=502, code="worker_failed")
        request.set_traits(first.request.traits)
        return replace(first, request=request)

    def asks_usage(self, catalog: Catalog, model: str | None) -> bool:
        """Whether streams are asked for their usage, which tenants' counts and a rollout's hit-rate gate need."""
        if self.rules.stream_usage is not None:
            return self.rules.stream_usage
        return all(tokenization.engine.takes_stream_usage for tokenization in catalog.groups(model))

    def _pass_through(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog
    ) -> Prepared:
        fields, edited_body = self._any_body(headers, body, caller, catalog) if body else ({}, None)
        model = model_in(fields)
        stored = _checked_use(method, path, fields, caller)
        if catalog.moves_kv(model):
            refuse_transfer_fields(headers, fields)
        check_model(catalog, caller, model, fields.get("lora_path"), method in ("POST", "PUT") and not stored.named)
        return Prepared(TokenizedRequest([], 0, plain_traits(headers, caller, model, stored)), edited_body=edited_body)

    def _any_body(
        self, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog
    ) -> tuple[dict[str, Any], bytes | None]:
        """Its fields as the worker will get them, and the body if it is edited.

        An engine may read JSON under any label, so a tenant's body must be JSON or a form, whatever it claims.
        """
        label = content_label(headers)
        try:
            if label.get_content_type() == FORM:
                form = Form(label, decoded(headers, body, self.rules.limits.max_body_bytes))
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
        read = partial(self._read_now, path, headers, body, caller, self.catalog())
        reading = None
        known = self._conversations.find(body, caller.scope("")) if _may_return(path, headers) else None
        if known:
            with contextlib.suppress(ChangedError, RequestError):
                reading = read(known) if _is_light(headers, known.short) else await _on_thread(read, known)
        if reading is None:
            reading = read(None) if _is_light(headers, body) else await _on_thread(read, None)
        if reading.queries:
            await self._ask_engines(reading, credentials_of(headers, caller), _is_light(headers, body))
        return reading

    async def _ask_engines(self, reading: _Reading, credentials: Mapping[str, str], is_light: bool) -> None:
        variants = reading.variants

        async def ask(tokenization: TokenizationProfile, asked: list[Query]) -> None:
            workers = variants.groups[tokenization].tokenizers
            variants.prompts[tokenization] = await self._tokenizer.prompts(asked, workers, credentials)

        await asyncio.gather(*itertools.starmap(ask, reading.queries.items()))
        build = partial(variants.build, self._hashes.chain)
        built = build() if is_light else await _on_thread(build)
        reading.prepared.request = next(iter(built.values()))

    def _fields(
        self, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog
    ) -> tuple[bytes, dict[str, Any], dict[str, object]]:
        """The plain body, its members, and the edits that it gets on every route."""
        body = decoded(headers, body, self.rules.limits.max_body_bytes)
        check_json_size(body, self.rules.limits.max_body_bytes)
        fields = parse_object(body, too_deep)
        check_shape(fields, body)
        edits = tenant_edits(fields, caller)
        model = fields.get("model")
        if isinstance(model, str) and model in catalog.aliases:
            edits["model"] = catalog.aliases[model]
        return body, fields, edits

    def _read_now(
        self, path: str, headers: Mapping[str, str], body: bytes, caller: Caller, catalog: Catalog, known: Known | None
    ) -> _Reading:
        """With `known`, only the start and the end of a returning conversation are parsed."""
        plain, fields, edits = self._fields(headers, known.short if known else body, caller, catalog)
        options = _options_with_usage(fields) if path in (CHAT, COMPLETIONS) else None
        if options and self.asks_usage(catalog, model_in(fields | edits)):
            edits["stream_options"] = options
        edited_fields = fields | edits if edits else fields
        reading = self._tokenize(path, headers, edited_fields, caller, catalog, known)
        prepared = reading.prepared
        if reading.tokens and _may_return(path, headers):
            self._conversations.remember(body, caller.scope(""), known, edited_fields, reading.tokens)
        if edits:
            prepared.edited_body = splice(body if known else plain, fields, edits)
            prepared.hides_usage = "stream_options" in edits
        if self.rules.resume_streams and path in (CHAT, COMPLETIONS):
            prepared.resumable = prepared.request.exact and is_resumable(fields)
        return reading

    def _tokenize(
        self,
        path: str,
        headers: Mapping[str, str],
        fields: dict[str, Any],
        caller: Caller,
        catalog: Catalog,
        known: Known | None,
    ) -> _Reading:
        model = model_in(fields)
        stored = _checked_use("POST", path, fields, caller) if path == RESPONSES else NO_USE
        check_model(catalog, caller, model, fields.get("lora_path"), not stored.named)
        if catalog.moves_kv(model):
            refuse_transfer_fields(headers, fields)
        session_name, set_cookie = (None, None) if path in POOLING_PATHS else self._names.find_or_make(headers, fields)
        has_tokens = True
        if path in NATIVE_PATHS:
            fields, has_tokens = as_completion(path, fields)
            path = COMPLETIONS
        traits = prompt_traits(headers, fields, caller, model, stored, session_name)
        variants = Variants(fields, catalog.adapter(model, fields.get("lora_path")), traits, catalog.groups(model))
        refusal = None
        asked = {}
        for tokenization in variants.groups if has_tokens else ():
            ask = tokenization.asked is not None
            try:
                prompts = known.prompts(tokenization, fields) if known else _prompts(tokenization, path, fields)
            except RequestError as error:
                if known:
                    raise
                prompts, refusal, ask = None, error, error.code == NOT_RENDERABLE
            variants.prompts[tokenization] = prompts
            if ask and not prompts and (found := queries(path, fields, tokenization, caller.scope(""))):
                asked[tokenization] = found
        built = variants.build(self._hashes.chain)
        request = next(iter(built.values()))
        reading = _Reading(Prepared(request, set_cookie), variants, asked, None if request.rendered else refusal)
        if all(each.exact for each in built.values()):
            reading.tokens = {tokenization: each.prompts[0] for tokenization, each in built.items()}
        return reading


def credentials_of(headers: Mapping[str, str], caller: Caller) -> dict[str, str]:
    """Where the router checks no keys, an engine's /tokenize may want the client's."""
    return {"Authorization": headers["Authorization"]} if not caller.tenant and "Authorization" in headers else {}


def _options_with_usage(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The `stream_options` to send instead, if the request is a stream that asks for no usage."""
    options = fields.get("stream_options") or {}
    if fields.get("stream") is not True or not isinstance(options, dict) or options.get("include_usage"):
        return None
    # vLLM ignores `continuous_usage_stats` only while there is no usage. A client that sets it is left alone.
    return None if options.get("continuous_usage_stats") else options | {"include_usage": True}


def _checked_use(method: str, path: str, fields: dict[str, Any], caller: Caller) -> StoredUse:
    stored = stored_use(method, path, fields)
    if stored.creates and caller.tenant:
        refuse_chosen_id(fields)
    return stored


def _on_thread(read: Callable[..., _Read], *arguments: object) -> Awaitable[_Read]:
    return asyncio.get_running_loop().run_in_executor(_READERS, read, *arguments)


def _may_return(path: str, headers: Mapping[str, str]) -> bool:
    return path == CHAT and "Content-Encoding" not in headers


def _prompts(tokenization: TokenizationProfile, path: str, fields: dict[str, Any]) -> list[Prompt] | None:
    """None if the router cannot make them by itself."""
    if tokenization.renderer:
        return tokenization.renderer.prompts(path, fields, tokenization.engine.chat)
    return given_tokens(fields) if tokenization.asked is not None and path == COMPLETIONS else None


def _is_light(headers: Mapping[str, str], body: bytes) -> bool:
    return len(body) <= INLINE_BODY_BYTES and "Content-Encoding" not in headers
