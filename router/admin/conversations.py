"""Each model's resident and paused conversations, and how much cache they need. All replicas give the same counts."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from ..fleet.member import Member
from ..scheduling.replicas import Replicas


class Conversations(Struct):
    """Those of one model."""

    resident: int = 0  # running a turn, or likely to return with the next
    paused: int = 0
    needed_tokens: int = 0  # by all of them
    capacity_tokens: int = 0  # of the workers that take requests, less their pins
    cache_demand_ratio: float | None = None  # the one over the other, where the size of the caches is known


def count_conversations(members: Iterable[Member], replicas: Replicas, now_s: float) -> dict[str, Conversations]:
    replicas.residents.expire(now_s)
    by_model: defaultdict[str, Conversations] = defaultdict(Conversations)
    for member in members:
        model = member.pool.model or member.base_model
        if model is None:
            continue
        worker = member.view
        counts = by_model[model]
        for of_router in replicas.paused.values():
            if paused := of_router.get(worker.id):
                counts.paused += paused.conversations
                counts.needed_tokens += paused.tokens
        demand = replicas.residents.demands.get(worker)
        if demand and demand.capacity_tokens > 0:
            counts.needed_tokens += round(demand.tokens(now_s))
            counts.resident += worker.requests + round(demand.return_chance * len(demand.counted))
            counts.capacity_tokens += demand.capacity_tokens if member.usable else 0
    for counts in by_model.values():
        if counts.capacity_tokens:
            counts.cache_demand_ratio = counts.needed_tokens / counts.capacity_tokens
    return dict(by_model)
