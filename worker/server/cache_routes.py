"""The routes that show and reset the cache."""

import asyncio

from aiohttp import web

from ..engine.engine import PromptBlocks
from ..net.access import AdminRule
from ..net.http import json_reply, page_limit, read_object
from ..protocol.errors import RequestError
from .options import parse_options
from .served import ServedModel


class CacheRoutes:
    """The handlers of `/cache/blocks`, `/cache/lookup`, `/cache/requests`, `/cache/stats` and the reset."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._engine = model.engine

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            web.get("/cache/blocks", admin.guard(self._blocks)),
            web.post("/cache/lookup", admin.guard(self._lookup)),
            web.get("/cache/requests/{id:.+}", admin.guard(self._request)),
            web.get("/cache/stats", admin.guard(self._stats)),
            web.post("/reset_prefix_cache", admin.guard(self._reset)),
        ]

    async def _blocks(self, http: web.Request) -> web.Response:
        return json_reply(
            await asyncio.to_thread(self._engine.cached_blocks, http.query.get("cursor"), page_limit(http))
        )

    async def _lookup(self, http: web.Request) -> web.Response:
        body = await read_object(http)
        options = parse_options(body)
        self._model.check_name(options.model)
        prompts = await self._model.prompts(body)
        found = await asyncio.to_thread(lambda: [self._engine.lookup(p, salt=options.cache_salt) for p in prompts])
        return json_reply(
            PromptBlocks(
                sum(each.prompt_tokens for each in found),
                sum(each.cached_tokens or 0 for each in found),
                [block_hash for each in found for block_hash in each.block_hashes],
            )
        )

    async def _request(self, http: web.Request) -> web.Response:
        request_id = http.match_info["id"]
        bare_id = request_id.removeprefix("chatcmpl-").removeprefix("cmpl-")  # a reply's `id` works too
        found = self._engine.request_blocks(request_id) or self._engine.request_blocks(bare_id)
        if found is None:
            raise RequestError(f"no running or recent request has the id {request_id!r}", status=404)
        return json_reply(found)

    async def _stats(self, _: web.Request) -> web.Response:
        return json_reply(self._engine.stats())

    async def _reset(self, _: web.Request) -> web.Response:
        return json_reply(self._engine.reset_cache())
