"""The routes under `/cache`: a worker's routes of those names, for the whole fleet and for any engine."""

import asyncio
import heapq
import re
import time
from collections.abc import Iterable
from typing import Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct

from worker.net.access import AdminRule
from worker.net.http import json_reply, page_limit
from worker.protocol.errors import RequestError
from worker.protocol.hashing import format_hash

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..scheduling.index import ON_HOST
from ..telemetry.recent_hashes import RecentHashes
from ..telemetry.request_log import RequestLog

CALL_TIMEOUT_S = 3.0
Reply = TypeVar("Reply")
_CURSOR = re.compile(r"[0-9a-fA-F]{1,16}")


class Block(Struct):
    hash: str
    tier: Literal["device", "host"]
    pinned: bool


class BlockPage(Struct, kw_only=True):
    """In hash order. `next` is the cursor of the following page."""

    worker: str = ""
    index: str = "exact"  # with `approximate`, these are only the blocks that this router has sent there
    block_size: int
    blocks: list[Block]
    next: str | None


class RequestBlocks(Struct):
    """`cached_tokens` is None until the reply has given a count. The hashes are at that worker's block size."""

    worker: str | None
    block_size: int | None
    prompt_tokens: int
    cached_tokens: int | None
    block_hashes: list[str]


class WorkerCache(Struct):
    """None stands for what only a feed could say."""

    id: str
    index: str
    block_size: int
    cached_blocks: int
    host_blocks: int
    capacity_blocks: int | None
    pinned_blocks: int
    evicted_blocks: int | None


class FleetCache(Struct):
    """The tokens are this router's since it started. The blocks are the sums over `workers`."""

    hit_tokens: int
    miss_tokens: int
    thrash_tokens: int
    hit_rate: float | None
    thrashing: bool
    cached_blocks: int
    capacity_blocks: int
    pinned_blocks: int
    evicted_blocks: int
    workers: list[WorkerCache]


class _OwnCounts(Struct):
    evicted_blocks: int


class CacheRoutes:
    """A worker that has these routes itself is asked, since it knows its pins and its whole past."""

    def __init__(self, fleet: Fleet, control: Control, log: RequestLog, hashes: RecentHashes) -> None:
        self._fleet = fleet
        self._control = control
        self._log = log
        self._hashes = hashes

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            web.get("/cache/stats", admin.guard(self._stats)),
            web.get("/cache/blocks", admin.guard(self._blocks)),
            web.get("/cache/requests/{id:.+}", admin.guard(self._request)),
        ]

    async def _stats(self, _: web.Request) -> web.Response:
        workers = await asyncio.gather(*map(self._cache_of, list(self._fleet.members.values())))
        misses = self._log.misses
        total = misses.total
        report = FleetCache(
            hit_tokens=total.cached_tokens,
            miss_tokens=total.prompt_tokens - total.cached_tokens - total.missed_tokens.unknown,
            thrash_tokens=total.missed_tokens.evicted,
            hit_rate=misses.hit_rate,
            thrashing=misses.thrashing(time.monotonic()),
            cached_blocks=sum(worker.cached_blocks for worker in workers),
            capacity_blocks=sum(worker.capacity_blocks or 0 for worker in workers),
            pinned_blocks=sum(worker.pinned_blocks for worker in workers),
            evicted_blocks=sum(worker.evicted_blocks or 0 for worker in workers),
            workers=workers,
        )
        return json_reply(report)

    async def _cache_of(self, member: Member) -> WorkerCache:
        cache = member.view.kv_cache
        counted = await self._ask(member, "/cache/stats", _OwnCounts)
        return WorkerCache(
            id=member.view.id,
            index=cache.quality,
            block_size=cache.block_size,
            cached_blocks=cache.cached_blocks,
            host_blocks=cache.index.host_blocks if cache.index else 0,
            capacity_blocks=(cache.capacity_tokens + cache.host_capacity_tokens) // cache.block_size or None,
            pinned_blocks=member.view.reported.pinned_tokens // cache.block_size,
            evicted_blocks=(counted or cache).evicted_blocks if counted or cache.index else None,
        )

    async def _blocks(self, request: web.Request) -> web.Response:
        member = self._member_called(request.query.get("worker"))
        limit, cursor = page_limit(request), request.query.get("cursor", "")
        if cursor and not _CURSOR.fullmatch(cursor):
            raise RequestError("`cursor` must be the `next` of an earlier page", param="cursor")
        page = await self._ask(member, f"/cache/blocks?limit={limit}&cursor={cursor}", BlockPage)
        page = page or await _page_of_index(member, int(cursor, 16) if cursor else -1, limit)
        page.worker = member.view.id
        return json_reply(page)

    async def _request(self, request: web.Request) -> web.Response:
        record = self._log.find(request.match_info["id"])
        placement, breakdown = record.placement, record.breakdown
        if placement is None:
            return json_reply(RequestBlocks(None, None, 0, None, []))
        hashes = self._hashes.get(record.id)
        if hashes is None:
            raise RequestError(f"the hashes of the request {record.id!r} are no longer kept", status=404)
        prompt_tokens = (breakdown or placement.prediction).prompt_tokens
        cached_tokens = breakdown.cached_tokens if breakdown and not breakdown.missed_tokens.unknown else None
        formatted = list(map(format_hash, hashes))
        return json_reply(
            RequestBlocks(placement.chosen, placement.block_size, prompt_tokens, cached_tokens, formatted)
        )

    def _member_called(self, name: str | None) -> Member:
        members = list(self._fleet.members.values())
        found = [each for each in members if each.view.id == name]
        found = found or [each for each in members if name is None or each.is_called(name)]
        if len(found) == 1:
            return found[0]
        if name is not None and not found:
            raise RequestError(f"`worker` cannot be {name[:200]!r}: see /workers", status=404, param="worker")
        raise RequestError("`worker` must be the id of one worker: see /workers", param="worker")

    async def _ask(self, member: Member, path: str, kind: type[Reply]) -> Reply | None:
        if not member.profile.publishes_feed or member.state == "down":
            return None
        try:
            headers = self._control.admin_headers
            reply = await self._control.call("GET", member.url + path, timeout_s=CALL_TIMEOUT_S, headers=headers)
            return msgspec.json.decode(reply, type=kind)
        except (*CONTROL_FAULTS, RefusedError, ValueError):
            return None


async def _page_of_index(member: Member, after: int, limit: int) -> BlockPage:
    cache = member.view.kv_cache
    index = cache.index
    hashes = list(index.tiers.keys() if index else cache.speculative.presumed)
    page = await asyncio.to_thread(_first_after, hashes, after, limit + 1)
    blocks = [
        Block(format_hash(each), "host" if index and index.tiers[each] == ON_HOST else "device", pinned=False)
        for each in page[:limit]
    ]
    cursor = blocks[-1].hash if len(page) > limit else None
    return BlockPage(index=cache.quality, block_size=cache.block_size, blocks=blocks, next=cursor)


def _first_after(hashes: Iterable[int], after: int, count: int) -> list[int]:
    return heapq.nsmallest(count, (each for each in hashes if each > after))
