"""The JSON of `/stats` and `/workers`."""

import time
from typing import Any

from msgspec.structs import asdict

from ..fleet.member import Member
from ..gateway.reply_headers import worker_alias
from ..gateway.services import Services
from ..gateway.vitals import WorkerVitals
from ..placement.drift import CAUSES
from ..placement.prefill import DEFAULT_TOKEN_S
from ..placement.shadow import Observation


def stats_report(services: Services) -> dict[str, Any]:
    journal, vitals = services.journal, services.vitals()
    ledger, leases = journal.ledger, services.fleet.leases
    return {
        "prompt_tokens": ledger.total.prompt_tokens,
        "cached_tokens": ledger.total.cached_tokens,
        "missed_tokens": ledger.total.missed_tokens,
        "predicted_tokens": ledger.predicted_tokens,
        "best_tokens": ledger.best_tokens,
        "hit_rate": ledger.hit_rate,
        "thrashing": ledger.thrashing(time.monotonic()),
        "unstable_prefixes": vitals.unstable,
        "requests": journal.outcomes,
        "redis": "off" if leases is None else "down" if leases.problem else "ok",
        "stream_usage": services.intake.asks_usage(services.fleet.catalog(), None),
        "unrendered_requests": vitals.unrendered,
        "queue_length": vitals.queue_length,
        "sessions": len(services.placer.sessions),
        "sessions_over_policy": journal.sessions_over_policy,
        "routers": services.placer.replicas.routers,
        "observed": _observed_fields(vitals.observed) if vitals.observed else None,
    }


def worker_reports(services: Services) -> list[dict[str, Any]]:
    vitals, replicas = services.vitals().workers, services.placer.replicas
    return [
        _worker_fields(member, vitals.get(member.view.id) or WorkerVitals(), replicas.in_flight(member.view))
        | {"alias": worker_alias(member.view.id, services.alias_key()) if services.tenants.guarded else None}
        for member in services.fleet.members.values()
    ]


def _observed_fields(total: Observation) -> dict[str, Any]:
    prompt_tokens = total.prompt_tokens
    return asdict(total) | {
        "added_tokens": total.added_tokens,
        "hit_rate": total.cached_tokens / prompt_tokens if prompt_tokens else None,
        "cache_aware_hit_rate": total.cache_aware_tokens / prompt_tokens if prompt_tokens else None,
    }


def _worker_fields(member: Member, vitals: WorkerVitals, in_flight: int) -> dict[str, Any]:
    view, holdings, announced = member.view, member.view.holdings, member.announcement
    aside = vitals.set_aside and f"its breaker is open: {vitals.set_aside}"
    drift = vitals.drift_cause and f"its index is set aside, since {CAUSES[vitals.drift_cause]}"
    rate = round(1 / view.token_s)
    too_slow = view.rate_at_bound and view.token_s > DEFAULT_TOKEN_S
    bound = too_slow and f"its learned prefill rate is at its bound, {rate} tokens/s, so its costs may be wrong"
    problems = [*member.problems, vitals.asked_because, aside, drift, bound]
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
        "breaker": "open" if vitals.set_aside else "closed",
        "index": "partial" if vitals.drift_cause and holdings.quality == "exact" else holdings.quality,
        "tokenizer": "engine" if vitals.asked_because else member.tokens.source,
        "feed": member.feed_source,
        "feed_position": [holdings.index.epoch, holdings.index.seq] if holdings.index else None,
        "in_flight": in_flight,
        "other_in_flight": view.requests - in_flight,
        "cached_blocks": holdings.cached_blocks,
        "host_blocks": holdings.index.host_blocks if holdings.index else 0,
        "block_size": announced.block_size or None if announced else None,
        "capacity_tokens": announced.capacity_tokens if announced else None,
        "hit_limits": announced.hit_limits if announced else None,
        "load": view.reported if announced else None,
        "prefill_tokens_per_s": rate,
        "prefill_rate_at_bound": view.rate_at_bound,
        "drift": {"checked": vitals.checked, "counts": vitals.drifted, "cause": vitals.drift_cause},
        "problems": [problem for problem in dict.fromkeys(problems) if problem],
    }
