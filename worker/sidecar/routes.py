"""The sidecar's HTTP routes. Those about one cache take `?rank=`."""

import asyncio
import heapq
from array import array
from itertools import takewhile
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry

from ..net.access import RotatingAdminRule
from ..net.fields import optional
from ..net.http import json_reply, metrics_reply, new_app, page_limit, query_number, read_object
from ..protocol.errors import RequestError
from ..protocol.feed import Health, checkpoint_hash
from ..protocol.hashing import TOKEN_BYTES, chain_root, format_hash, hash_chain, hittable_blocks, pack_tokens
from ..publisher.events_route import serve_events
from ..rendering.renderer import Prompt
from .rank import Rank
from .sidecar import Sidecar
from .statistics import SidecarMetrics, cache_stats


class SidecarHealth(Health, kw_only=True):
    """The reply of `GET /health`: what routers read, and what an operator needs beside it."""

    status: str = "ok"
    redis: str
    engine: str
    problems: list[str]
    batches: int


class Routes:
    """The handlers of the sidecar's port: health, metrics, the feed, and views of the mirrored cache."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._settings = sidecar.settings
        self._registry = CollectorRegistry()
        self._registry.register(SidecarMetrics(sidecar))

    def app(self) -> web.Application:
        admin = RotatingAdminRule(self._settings.host, self._settings.admin_token)
        app = new_app()
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/cache/events", admin.guard(self._events)),
                web.get("/cache/blocks", admin.guard(self._blocks)),
                web.post("/cache/lookup", admin.guard(self._lookup)),
                web.get("/cache/stats", admin.guard(self._stats)),
            ]
        )
        return app

    async def _health(self, _: web.Request) -> web.Response:
        sidecar = self._sidecar
        feeds = [rank.feed.position() for rank in sidecar.ranks]
        health = SidecarHealth(
            feed=feeds[0],
            feeds=feeds,
            engine_url=sidecar.ranks[0].announced.url,
            redis=sidecar.redis,
            engine="ok" if sidecar.engine.up else "waiting",
            problems=sidecar.problems() + sidecar.redis_problems(),
            batches=sum(rank.count("batches") for rank in sidecar.ranks),
        )
        return json_reply(health)

    async def _metrics(self, request: web.Request) -> web.Response:
        return metrics_reply(request, self._registry)

    async def _events(self, http: web.Request) -> web.StreamResponse:
        return await serve_events(self._rank(http).feed, http, self._settings.admin_token.change_check())

    async def _stats(self, _: web.Request) -> web.Response:
        await self._sidecar.refresh()
        return json_reply(cache_stats(self._sidecar))

    async def _blocks(self, http: web.Request) -> web.Response:
        """In hash order, so that a block cached throughout is listed exactly once."""
        rank = self._rank(http)
        limit = page_limit(http)
        try:
            after = int(http.query.get("cursor") or "-1", 16)
        except ValueError:
            raise RequestError("cursor must be the `next` of an earlier page", param="cursor") from None
        later = filter(after.__lt__, array("Q", rank.blocks))
        page = await asyncio.to_thread(heapq.nsmallest, limit + 1, later)
        blocks = []
        for block_hash in page[:limit]:
            tier = rank.blocks.tier(block_hash)
            if tier:  # it may have been evicted while the page was sorted
                blocks.append({"hash": format_hash(block_hash), "tier": tier, "pinned": False})
        cursor = format_hash(page[limit - 1]) if len(page) > limit else None
        return json_reply({"block_size": rank.announced.block_size, "blocks": blocks, "next": cursor})

    async def _lookup(self, http: web.Request) -> web.Response:
        """Without `?rank=`, it answers for the rank that holds most."""
        ranks = [self._rank(http)] if "rank" in http.query else self._sidecar.ranks
        body = await read_object(http)
        adapter = self._adapter(optional(body, "lora_path", str) or optional(body, "model", str))
        root = chain_root(optional(body, "cache_salt", str), adapter)
        prompts = await asyncio.to_thread(self._prompts, body)
        block_size = max(rank.announced.block_size for rank in ranks)
        chains = [hash_chain(root, prompt.tokens, block_size * TOKEN_BYTES) if block_size else [] for prompt in prompts]

        def cached_tokens(rank: Rank) -> int:
            return block_size * sum(
                _usable_blocks(rank, hashes[: hittable_blocks(prompt.token_count, block_size or 1)])
                for prompt, hashes in zip(prompts, chains, strict=True)
            )

        best = max(ranks, key=cached_tokens)
        return json_reply(
            {
                "prompt_tokens": sum(prompt.token_count for prompt in prompts),
                "cached_tokens": cached_tokens(best),
                "block_hashes": [format_hash(block_hash) for hashes in chains for block_hash in hashes],
                "rank": best.number,
            }
        )

    def _prompts(self, body: dict[str, Any]) -> list[Prompt]:
        if self._sidecar.renderer is None:
            return [_given_tokens(body)]
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self._sidecar.renderer.prompts(path, body, self._settings.engine.chat)

    def _adapter(self, model: str | None) -> str | None:
        cards = {card.id: card for card in self._sidecar.engine.cards or ()}
        if not (model and cards):
            return None
        # An engine may also take `base:adapter`.
        card = cards.get(model) or cards.get(model.partition(":")[2])
        if card is None:
            message = f"the model {model!r} is not served here; this engine serves {', '.join(cards)}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        return card.id if card.parent else None

    def _rank(self, http: web.Request) -> Rank:
        ranks = self._sidecar.ranks
        return ranks[query_number(http, "rank", 0, 0, len(ranks) - 1)]


def _given_tokens(body: dict[str, Any]) -> Prompt:
    tokens = body.get("prompt")
    if not (isinstance(tokens, list) and tokens and all(type(token) is int for token in tokens)):
        remedy = "give `prompt` as token ids, or start the sidecar with a --model that has a tokenizer.json"
        raise RequestError(f"a lookup of text needs the tokenizer: {remedy}", status=501)
    try:
        return Prompt(pack_tokens(tokens))
    except OverflowError:
        raise RequestError("token ids must be from 0 to 2**32 - 1", param="prompt") from None


def _usable_blocks(rank: Rank, hashes: list[int]) -> int:
    blocks = len(list(takewhile(rank.blocks.tier, hashes)))
    if rank.announced.hit_limits.checkpoints:
        while blocks and checkpoint_hash(hashes[blocks - 1]) not in rank.checkpoints:
            blocks -= 1
    return blocks
