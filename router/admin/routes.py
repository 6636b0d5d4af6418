"""The admin port's routes."""

import asyncio
import time
from typing import Any

from aiohttp import web
from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, ProcessCollector

from worker.protocol.errors import RequestError
from worker.protocol.hashing import unpack_tokens
from worker.protocol.http import AdminRule, json_reply, metrics_reply, parse_object, read_body, read_object
from worker.protocol.pins import parse_pin

from ..fleet.member import Member
from ..fleet.pins import PinKeeper
from ..gateway.intake import CHAT, COMPLETIONS, MATCHED_PATHS, MESSAGES, RESPONSES
from ..gateway.routes import PROBES, probe
from ..gateway.services import Services
from ..placement.shadow import Observation
from .explanation import explain_placement, explain_record
from .metrics import RouterMetrics


class Admin:
    def __init__(self, services: Services, pins: PinKeeper, url: str) -> None:
        self._url = url
        self._services = services
        self._intake = services.intake
        self._pins = pins
        self._registry = CollectorRegistry()
        self._registry.register(RouterMetrics(services, pins))
        ProcessCollector(namespace="warmroute", registry=self._registry)

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            *(web.get(path, self._probe) for path in PROBES),
            web.get("/metrics", admin.local_only(self._metrics)),
            web.get("/workers", admin.guard(self._workers)),
            web.post("/explain", admin.guard(self._explain)),
            web.get("/stats", admin.guard(self._stats)),
            web.get("/requests/{id:.+}", admin.guard(self._request)),
            web.get("/pins", admin.guard(self._list_pins)),
            web.post("/pins", admin.guard(self._add_pin)),
            web.delete("/pins/{name:.+}", admin.guard(self._remove_pin)),
        ]

    async def _probe(self, request: web.Request) -> web.Response:
        return json_reply(probe(self._services, request.path))

    async def _metrics(self, _: web.Request) -> web.Response:
        return metrics_reply(self._registry)

    async def _workers(self, _: web.Request) -> web.Response:
        return json_reply({"workers": [_worker_fields(member) for member in self._services.fleet.members.values()]})

    async def _explain(self, request: web.Request) -> web.Response:
        services, body, only = self._services, await read_body(request), request.query.get("worker")
        path = request.query.get("path") or _likely_path(await asyncio.to_thread(parse_object, body))
        if path not in MATCHED_PATHS:
            raise RequestError(f"path must be one of {', '.join(MATCHED_PATHS)}", param="path")
        headers = request.headers.copy()
        headers.popall("Content-Encoding", None)  # this port has decoded it
        parsed = await self._intake.inspect(path, headers, body)
        workers = [worker for worker in services.fleet.candidates(parsed.model) if only in (None, worker.id)]
        if not workers:
            raise RequestError(f"no ready worker for this model has the id {only!r}", status=404, param="worker")
        route, workers = (
            services.fleet.route(parsed.model),
            services.placer.breakers.admitted(workers, time.monotonic()),
        )
        decision = services.placer.decide(
            parsed.job, workers, time.monotonic(), steering=route.steering if route else None
        )
        report = explain_placement(services.journal.describe(decision, every_worker=True))
        if only:
            job = decision.chosen.match.job
            report["token_ids"] = list(unpack_tokens(job.prompts[0])[: job.true_tokens]) if job.rendered else None
        return json_reply(report)

    async def _stats(self, _: web.Request) -> web.Response:
        services, journal = self._services, self._services.journal
        ledger, leases = journal.ledger, services.fleet.leases
        return json_reply(
            {
                "prompt_tokens": ledger.total.prompt_tokens,
                "cached_tokens": ledger.total.cached_tokens,
                "missed_tokens": ledger.total.missed_tokens,
                "predicted_tokens": ledger.predicted_tokens,
                "best_tokens": ledger.best_tokens,
                "hit_rate": ledger.hit_rate,
                "thrashing": ledger.thrashing(time.monotonic()),
                "unstable_prefixes": journal.divergences.unstable(),
                "requests": journal.outcomes,
                "url": self._url,
                "redis": "off" if leases is None else "down" if leases.problem else "ok",
                "stream_usage": self._intake.stream_usage,
                "unrendered_requests": self._intake.unrendered,
                "queue_length": len(services.waiting.queue),
                "sessions": len(services.placer.sessions),
                "routers": len(services.placer.replicas),
                "observed": _observed_fields(services.shadow.total) if services.shadow else None,
            }
        )

    async def _request(self, request: web.Request) -> web.Response:
        request_id, recent = request.match_info["id"], self._services.journal.recent
        record = recent.get(request_id) or recent.get(request_id.removeprefix("chatcmpl-").removeprefix("cmpl-"))
        if record is None:
            raise RequestError(f"no recent request on this router has the id {request_id!r}", status=404)
        return json_reply(explain_record(record))

    async def _list_pins(self, _: web.Request) -> web.Response:
        return json_reply({"pins": self._pins.statuses()})

    async def _add_pin(self, request: web.Request) -> web.Response:
        return json_reply(await self._pins.add(parse_pin(await read_object(request))))

    async def _remove_pin(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return json_reply({"name": name, "removed": await self._pins.remove(name)})


def _likely_path(fields: dict[str, Any]) -> str:
    if "messages" in fields:
        return MESSAGES if "system" in fields else CHAT
    return RESPONSES if "input" in fields else COMPLETIONS


def _observed_fields(total: Observation) -> dict[str, Any]:
    prompt_tokens = total.prompt_tokens
    return asdict(total) | {
        "added_tokens": total.added_tokens,
        "hit_rate": total.cached_tokens / prompt_tokens if prompt_tokens else None,
        "cache_aware_hit_rate": total.cache_aware_tokens / prompt_tokens if prompt_tokens else None,
    }


def _worker_fields(member: Member) -> dict[str, Any]:
    view, holdings, announced = member.view, member.view.holdings, member.announcement
    return {
        "id": view.id,
        "url": member.url,
        "model": member.pool.model or next(iter(member.models or ()), None),
        "models": list(member.models or ()),
        "pool": member.pool.spec.name,
        "engine": member.engine,
        "feed_url": member.feed_url,
        "rank": member.rank,
        "ranks": member.ranks,
        "state": member.shown_state,
        "breaker": "open" if view.set_aside else "closed",
        "index": holdings.quality,
        "feed": member.feed_source,
        "feed_position": [holdings.index.epoch, holdings.index.seq] if holdings.index else None,
        "in_flight": view.in_flight,
        "other_in_flight": view.others.total.in_flight,
        "cached_blocks": holdings.cached_blocks,
        "host_blocks": len(holdings.index.host) if holdings.index else 0,
        "block_size": announced.block_size or None if announced else None,
        "capacity_tokens": announced.capacity_tokens if announced else None,
        "load": view.reported if announced else None,
        "prefill_tokens_per_s": round(1 / view.token_s),
        "drift": {"checked": holdings.drift.checked, "counts": holdings.drift.counts, "cause": holdings.drift.cause},
        "problems": member.problems,
    }
