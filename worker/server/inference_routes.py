"""The routes that clients call: chat, completions, Responses, Messages, models and tokens."""

import asyncio
import contextlib
import logging
import time
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from ..engine.request import Request
from ..net.http import json_reply, read_object, request_id
from ..protocol.copies import COPIED_TOKENS, PREFILL_HIT
from ..protocol.errors import RequestError
from ..protocol.feed import parse_count
from ..rendering.chat import CHAT
from . import messages_api, responses_api
from .api_key import KeyRule
from .generation import PROMPT_TAIL_TOKENS, Decoding, Generation
from .options import Options, parse_options, tool_names
from .output_rules import output_rules
from .peer_copies import PeerCopies
from .reasoning import Thinking
from .replies import CompletionReply, Reply
from .response_store import ResponseStore
from .served import MAX_BATCH_PROMPTS, ServedModel, end_token_ids
from .unsupported import refuse_unsupported

log = logging.getLogger("warmroute.worker")

MakeReply = Callable[[Generation, Options, str, str], Reply]  # also given the request's id and the model's name

DEFAULT_COMPLETION_TOKENS = 16
WARNING = "x-warmroute-warning"
_DROPS_TOOLS = "this model's chat template leaves tools out of the prompt, so the model does not know of them"
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class InferenceRoutes:
    """Validates and tokenizes a request, runs it as a `Generation`, and writes the `Reply`."""

    def __init__(self, model: ServedModel, copies: PeerCopies) -> None:
        self._model = model
        self._copies = copies
        self._started_s = int(time.time())
        self._responses = ResponseStore()
        self._has_warned = False

    def routes(self, key: KeyRule) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", key.guard(self._complete)),
            web.post("/v1/completions", key.guard(self._complete)),
            web.post("/v1/messages", key.guard(self._message)),
            web.post("/v1/messages/count_tokens", key.guard(self._count_tokens)),
            web.post("/v1/responses", key.guard(self._respond)),
            web.get("/v1/responses/{id}", key.guard(self._get_response)),
            web.delete("/v1/responses/{id}", key.guard(self._delete_response)),
            web.get("/v1/models", key.guard(self._models)),
            web.get("/v1/models/{id:.+}", key.guard(self._one_model)),
            web.post("/tokenize", key.guard(self._tokenize)),
        ]

    async def _models(self, _: web.Request) -> web.Response:
        return json_reply({"object": "list", "data": [self._card(name) for name in self._model.names]})

    async def _one_model(self, http: web.Request) -> web.Response:
        return json_reply(self._card(self._model.check_name(http.match_info["id"])))

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started_s,
            "owned_by": "warmroute",
            "max_model_len": self._model.max_context_tokens,
        }

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await read_object(http)
        self._model.check_name(parse_options(body).model)
        prompts = await self._model.prompts(body)
        if len(prompts) > 1:
            raise RequestError("/tokenize takes one prompt at a time", param="prompt")
        context_tokens = self._model.max_context_tokens
        return json_reply({"tokens": prompts[0].tolist(), "count": len(prompts[0]), "max_model_len": context_tokens})

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        chat = http.path == CHAT
        return await self._generate(http, await read_object(http), partial(CompletionReply, chat=chat), chat)

    async def _message(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, messages_api.chat_of(await read_object(http)), messages_api.MessageReply)

    async def _count_tokens(self, http: web.Request) -> web.Response:
        body = messages_api.chat_of(await read_object(http))
        self._model.check_name(parse_options(body).model)
        [prompt] = await self._model.prompts(body, chat=True)
        return json_reply({"input_tokens": len(prompt)})

    async def _respond(self, http: web.Request) -> web.StreamResponse:
        body = await read_object(http)
        items = self._responses.conversation_of(body)
        reply = partial(responses_api.ResponseReply, body=body, keep=partial(self._responses.keep, items))
        return await self._generate(http, responses_api.chat_of(body, items), reply)

    async def _get_response(self, http: web.Request) -> web.Response:
        if http.query.get("stream", "").lower() == "true":
            raise RequestError("this worker cannot stream a stored response; leave out `stream`", param="stream")
        return web.Response(body=self._responses.get(http.match_info["id"]), content_type="application/json")

    async def _delete_response(self, http: web.Request) -> web.Response:
        self._responses.delete(http.match_info["id"])
        return json_reply({"id": http.match_info["id"], "object": "response", "deleted": True})

    async def _generate(
        self, http: web.Request, body: dict[str, Any], make_reply: MakeReply, chat: bool = True
    ) -> web.StreamResponse:
        """`body` is a chat's or a completion's."""
        options = parse_options(body, self._model.style.defaults)
        name = self._model.check_name(options.model)
        refuse_unsupported(body)
        if options.pin_prefix and not self._model.request_pins:
            raise RequestError("`pin_prefix` is switched off on this worker", status=403, param="pin_prefix")
        prompts = await self._model.prompts(body, chat)
        requests = await asyncio.to_thread(self._requests, prompts, options, chat)
        thinking = self._thinking(body, prompts[0]) if chat else Thinking.OFF
        await self._constrain(requests, body, chat, thinking)
        identity = request_id(http.headers)
        decoding = Decoding(
            stop=options.stop_strings,
            skip_special_tokens=options.skip_special_tokens is not False,
            tool_names=tool_names(body) if chat else (),
            parallel_tool_calls=options.parallel_tool_calls is not False,
            thinking=thinking,
        )
        headers = self._warning(body) if chat else {}
        order = self._copies.order_in(http.headers) if len(prompts) == 1 else None
        copied_tokens = await self._copies.fetch(requests[0].chain, order)
        if order:
            headers[COPIED_TOKENS] = str(copied_tokens)
        with Generation(self._model, identity, requests, decoding) as generation:
            generation.most_hit_tokens = parse_count(http.headers.get(PREFILL_HIT, "").encode()) if order else None
            reply = make_reply(generation, options, identity, name)
            if options.stream:
                return await _stream(http, generation, reply, headers)
            pieces = [piece async for piece in generation.pieces()]
            return json_reply(reply.whole(pieces), headers=reply.headers() | headers)

    def _thinking(self, chat: dict[str, Any], prompt: "array[int]") -> Thinking:
        if not self._model.style.reasons:
            return Thinking.OFF
        end = self._model.renderer.tokenizer.decode(prompt[-PROMPT_TAIL_TOKENS:].tolist(), skip_special_tokens=False)
        thinking = Thinking.after(end)
        return Thinking.OFF if thinking is Thinking.OPTIONAL and chat.get("continue_final_message") else thinking

    async def _constrain(self, requests: list[Request], body: dict[str, Any], chat: bool, thinking: Thinking) -> None:
        rules, style = output_rules(body, chat), self._model.style
        if rules is None:
            return
        if style.grammars is None or (style.tool_format is None and rules.param == "tools"):
            cause = "it has --tool-call-parser none" if style.grammars else "llguidance cannot read its tokenizer"
            message = f"this worker cannot enforce `{rules.param}`, since {cause}"
            raise RequestError(message, param=rules.param, code="unsupported_parameter")
        constraints = await style.grammars.constraints(rules, thinking, len(requests))
        for request, constraint in zip(requests, constraints, strict=True):
            request.constraint = constraint
            request.stop_token_ids |= end_token_ids(self._model.renderer, self._model.engine.runner)  # even if ignored

    def _warning(self, chat: dict[str, Any]) -> dict[str, str]:
        if not chat.get("tools") or self._model.shows_tools:
            return {}
        if not self._has_warned:
            self._has_warned = True
            log.warning("a request has tools, and %s", _DROPS_TOOLS)
        return {WARNING: _DROPS_TOOLS}

    def _requests(self, prompts: list["array[int]"], options: Options, chat: bool) -> list[Request]:
        """The `n` choices of each prompt in turn. Those after the first find its blocks in the cache."""
        engine = self._model.engine
        choices = options.n or 1
        if len(prompts) * choices > MAX_BATCH_PROMPTS:
            raise RequestError(f"`n` times the number of prompts may be at most {MAX_BATCH_PROMPTS}", param="n")
        if max(map(len, prompts)) >= engine.runner.max_context_tokens:
            choices = 1  # the scheduler refuses it, so it is not worth copying
        stop_token_ids = frozenset(
            each for each in options.stop_token_ids or () if 0 <= each < engine.runner.vocab_size
        )
        if not options.ignore_eos:
            stop_token_ids |= end_token_ids(self._model.renderer, engine.runner)
        max_tokens = (
            options.max_completion_tokens or options.max_tokens or (None if chat else DEFAULT_COMPLETION_TOKENS)
        )
        if (options.min_tokens or 0) > (max_tokens or engine.runner.max_context_tokens):
            raise RequestError("`min_tokens` must not be above `max_tokens`, or the context", param="min_tokens")
        default_max_tokens = self._model.style.defaults.max_tokens
        return [
            Request(
                engine.chain(tokens, options.cache_salt),
                sampling=options.sampling(choice),
                max_tokens=max_tokens,
                default_max_tokens=default_max_tokens and max(default_max_tokens, options.min_tokens or 0),
                min_tokens=options.min_tokens or 0,
                stop_token_ids=stop_token_ids,
                pin=None if choice else options.pin(len(tokens)),
                repeat=choice > 0,
            )
            for tokens in prompts
            for choice in range(choices)
        ]


async def _stream(
    http: web.Request, generation: Generation, reply: Reply, headers: dict[str, str]
) -> web.StreamResponse:
    """The headers wait for the first token: they carry the hit, and until then an error can still be a status."""
    pieces = generation.pieces()
    first = await anext(pieces)
    response = web.StreamResponse(headers=STREAM_HEADERS | reply.headers() | headers)
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        await response.write(reply.preamble() + reply.event(first))
        try:
            async for piece in pieces:
                if event := reply.event(piece):
                    await response.write(event)
        except RequestError as error:
            await response.write_eof(reply.failure(error))
        else:
            await response.write_eof(reply.ending())
    return response
