"""The JSON of `/stats` and `/workers`."""

import math
import time
from typing import Any

from msgspec.structs import asdict

from ..dispatch.dispatcher import Dispatcher
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..fleet.readiness import Readiness
from ..prompts.preprocessor import Preprocessor
from ..scheduling.drift import CAUSES
from ..scheduling.prefill import DEFAULT_TOKEN_S
from ..scheduling.shadow import Observation, Shadow
from ..telemetry.request_log import Placement
from .conversations import count_conversations


class Reports:
    """Builds the replies of `/stats` and `/workers`, which `/status` includes too. `url` is the inference port's."""

    def __init__(
        self,
        fleet: Fleet,
        dispatcher: Dispatcher,
        preprocessor: Preprocessor,
        readiness: Readiness,
        shadow: Shadow | None,
        url: str,
    ) -> None:
        self.url = url
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._preprocessor = preprocessor
        self._readiness = readiness
        self._shadow = shadow

    def stats(self) -> dict[str, Any]:
        dispatcher = self._dispatcher
        log = dispatcher.log
        misses = log.misses
        replicas = dispatcher.placer.replicas
        return {
            "prompt_tokens": misses.total.prompt_tokens,
            "cached_tokens": misses.total.cached_tokens,
            "missed_tokens": misses.total.missed_tokens,
            "predicted_tokens": misses.predicted_tokens,
            "best_tokens": misses.best_tokens,
            "hit_rate": misses.hit_rate,
            "counted_tokens": misses.total.prompt_tokens - misses.total.missed_tokens.unknown,
            "thrashing": misses.thrashing(time.monotonic()),
            "unstable_prefixes": log.divergences.unstable(),
            "requests": log.outcomes,
            "splits": log.splits,
            "redis": self._readiness.redis,
            "redis_eviction_policy": self._readiness.redis_eviction_policy,
            "stream_usage": self._preprocessor.asks_usage(self._fleet.catalog(), None),
            "unrendered_requests": log.unrendered,
            "queue_length": len(dispatcher.queue),
            "conversations": count_conversations(self._fleet.members.values(), replicas, time.monotonic()),
            "sessions": len(dispatcher.placer.sessions),
            "sessions_over_policy": log.sessions_over_policy,
            "unqueued_priorities": log.unqueued_priorities,
            "large_batches": log.large_batches,
            "policy_faults": dispatcher.placer.policies.faults,
            "routers": len(replicas),
            "observed": _observed_fields(self._shadow.total) if self._shadow else None,
        }

    @property
    def needs_key(self) -> bool:
        return self._dispatcher.tenants.guarded

    def room_tokens(self, placement: Placement | None) -> float:
        """The longest request that any of these workers can hold, as far as they say."""
        ids = {each.id for each in placement.workers} if placement else set()
        members = [member for member in self._fleet.members.values() if member.view.id in ids]
        return max(map(_room_tokens, members), default=math.inf)

    def workers(self) -> list[dict[str, Any]]:
        dispatcher = self._dispatcher
        return [
            _worker_fields(
                member, dispatcher.alias_of(member.view.id) if dispatcher.tenants.guarded else None, self._fleet
            )
            for member in self._fleet.members.values()
        ]


def _room_tokens(member: Member) -> float:
    capacity_tokens = member.view.kv_cache.capacity_tokens or math.inf
    return min(member.listed.context_tokens, capacity_tokens + 1)  # the last token needs no KV


def _observed_fields(total: Observation) -> dict[str, Any]:
    prompt_tokens = total.prompt_tokens
    return asdict(total) | {
        "added_tokens": total.added_tokens,
        "hit_rate": total.cached_tokens / prompt_tokens if prompt_tokens else None,
        "cache_aware_hit_rate": total.cache_aware_tokens / prompt_tokens if prompt_tokens else None,
    }


def _worker_fields(member: Member, alias: str | None, fleet: Fleet) -> dict[str, Any]:
    view = member.view
    cache = view.kv_cache
    announced = member.announcement
    unpaired = next(filter(None, (route.pairing_problem(member) for route in fleet.routes_of(member))), None)
    return {
        "id": view.id,
        "alias": alias,
        "url": member.url,
        "model": member.pool.model or next(iter(member.models or ()), None),
        "models": list(member.models or ()),
        "pool": member.pool.spec.name,
        "role": member.pool.spec.role,
        "kv_transfer": view.peering.transfer,
        "pairing_problem": unpaired,
        "copies": view.peering.copies,
        "weights_version": member.weights.version,
        "weights_failed": member.weights.failure is not None,
        "engine": member.engine,
        "feed_url": member.feed_url,
        "rank": member.rank,
        "ranks": member.ranks,
        "state": member.shown_state,
        "breaker": "open" if view.ejected else "closed",
        "index": cache.quality,
        "tokenizer": member.tokens.source,
        "feed": member.feed_source,
        "feed_position": [cache.index.epoch, cache.index.seq] if cache.index else None,
        "feed_lag_s": member.feed_lag_s,
        "in_flight": view.in_flight,
        "other_in_flight": view.requests - view.in_flight,
        "max_concurrent": view.max_concurrent,
        "cached_blocks": cache.cached_blocks,
        "host_blocks": cache.index.host_blocks if cache.index else 0,
        "block_size": announced.block_size if announced and announced.block_size else None,
        "capacity_tokens": announced.capacity_tokens if announced else None,
        "hit_limits": announced.hit_limits if announced else None,
        "load": view.reported if announced else None,
        "prefill_tokens_per_s": round(1 / view.token_s),
        "prefill_rate_at_bound": view.rate_at_bound,
        "drift": {"checked": cache.drift.checked, "counts": dict(cache.drift.counts), "cause": cache.drift.cause},
        "problems": _problems(member) + ([unpaired] if unpaired else []),
    }


def _problems(member: Member) -> list[str]:
    view = member.view
    problems = member.problems
    if view.ejected:
        problems.append(f"its breaker is open: {view.ejected}")
    if view.copy_failures.are_lasting:
        problems.append("its copies from peers fail, and its log says why; all workers need the same --admin-token")
    if view.busy:
        problems.append(f"it says that it is busy: {view.busy}")
    if cause := view.kv_cache.drift.cause:
        problems.append(f"its index is not trusted, since {CAUSES[cause]}")
    if view.rate_at_bound and view.token_s > DEFAULT_TOKEN_S:
        rate = round(1 / view.token_s)
        problems.append(f"its learned prefill rate is at its bound, {rate} tokens/s, so its costs may be wrong")
    return problems
