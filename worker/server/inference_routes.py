"""The OpenAI routes: chat, completions and models; and `/tokenize`."""

import asyncio
import contextlib
import time
from array import array

from aiohttp import web

from ..engine.request import Request
from ..net.http import json_reply, read_object, request_id
from ..protocol.errors import RequestError
from .api_key import KeyRule
from .generation import Decoding, Generation
from .options import Options, parse_options, tool_names
from .replies import Reply
from .served import MAX_BATCH_PROMPTS, ServedModel
from .unsupported import refuse_strict_tools, refuse_unsupported

DEFAULT_COMPLETION_TOKENS = 16
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class InferenceRoutes:
    """Validates and tokenizes a request, runs it as a `Generation`, and writes the `Reply`."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._started_s = int(time.time())

    def routes(self, key: KeyRule) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", key.guard(self._generate)),
            web.post("/v1/completions", key.guard(self._generate)),
            web.get("/v1/models", key.guard(self._models)),
            web.post("/tokenize", key.guard(self._tokenize)),
        ]

    async def _models(self, _: web.Request) -> web.Response:
        card = {
            "object": "model",
            "created": self._started_s,
            "owned_by": "warmroute",
            "max_model_len": self._model.max_context_tokens,
        }
        return json_reply({"object": "list", "data": [{"id": name} | card for name in self._model.names]})

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await read_object(http)
        self._model.check_name(parse_options(body).model)
        prompts = await self._model.prompts(body)
        if len(prompts) > 1:
            raise RequestError("/tokenize takes one prompt at a time", param="prompt")
        context_tokens = self._model.max_context_tokens
        return json_reply({"tokens": prompts[0].tolist(), "count": len(prompts[0]), "max_model_len": context_tokens})

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        chat = http.path == "/v1/chat/completions"
        body = await read_object(http)
        options = parse_options(body)
        name = self._model.check_name(options.model)
        refuse_unsupported(body)
        if options.pin_prefix and not self._model.request_pins:
            raise RequestError("`pin_prefix` is switched off on this worker", status=403, param="pin_prefix")
        prompts = await self._model.prompts(body, chat)
        if chat:
            refuse_strict_tools(body)
        requests = await asyncio.to_thread(self._requests, prompts, options, chat)
        identity = request_id(http.headers)
        decoding = Decoding(
            stop=options.stop_strings,
            skip_special_tokens=options.skip_special_tokens is not False,
            tool_names=tool_names(body) if chat else (),
            parallel_tool_calls=options.parallel_tool_calls is not False,
        )
        with Generation(self._model, identity, requests, decoding) as generation:
            reply = Reply(generation, options, identity, name, chat)
            if options.stream:
                return await _stream(http, generation, reply)
            pieces = [piece async for piece in generation.pieces()]
            return json_reply(reply.whole(pieces), headers=reply.headers())

    def _requests(self, prompts: list["array[int]"], options: Options, chat: bool) -> list[Request]:
        """The `n` choices of each prompt in turn. Those after the first find its blocks in the cache."""
        engine = self._model.engine
        choices = options.n or 1
        if len(prompts) * choices > MAX_BATCH_PROMPTS:
            raise RequestError(f"`n` times the number of prompts may be at most {MAX_BATCH_PROMPTS}", param="n")
        if max(map(len, prompts)) >= engine.runner.max_context_tokens:
            choices = 1  # the scheduler refuses it, so it is not worth copying
        stop_token_ids = frozenset(options.stop_token_ids or ())
        if not options.ignore_eos:
            stop_token_ids |= engine.runner.eos_token_ids
            if self._model.renderer.eos_token_id is not None:
                stop_token_ids |= {self._model.renderer.eos_token_id}
        max_tokens = options.max_completion_tokens or options.max_tokens
        return [
            Request(
                engine.chain(tokens, options.cache_salt),
                sampling=options.sampling(choice),
                max_tokens=max_tokens or (None if chat else DEFAULT_COMPLETION_TOKENS),
                stop_token_ids=stop_token_ids,
                pin=None if choice else options.pin(len(tokens)),
                repeat=choice > 0,
            )
            for tokens in prompts
            for choice in range(choices)
        ]


async def _stream(http: web.Request, generation: Generation, reply: Reply) -> web.StreamResponse:
    """The headers wait for the first token: they carry the hit, and until then an error can still be a status."""
    pieces = generation.pieces()
    first = await anext(pieces)
    response = web.StreamResponse(headers=STREAM_HEADERS | reply.headers())
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        await response.write(reply.preamble() + reply.event(first))
        try:
            async for piece in pieces:
                if event := reply.event(piece):
                    await response.write(event)
        except RequestError as error:
            await response.write_eof(error.event())
        else:
            await response.write_eof(reply.ending())
    return response
