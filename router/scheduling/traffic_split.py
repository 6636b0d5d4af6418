"""Divides one model's traffic among its pools, by whole conversations.

New conversations go to the pool that is furthest behind its share. A running one stays with its cache, and only
ever moves from a pool that is losing traffic to one that is gaining it, so it moves once.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Struct, field

from .cost import Candidate
from .request import TokenizedRequest
from .worker_view import WorkerView

MAX_CREDIT = 10.0  # requests: how far a pool may be behind or ahead and still have that made up
FORCING_CREDIT = 3.0
SPILL_S = 4.0  # a pool whose queue is this much worse than twice another's passes the request on
KEPT_CONVERSATIONS = 20_000

Role = Literal["old", "new", "kept"]


class PoolShare(Struct, eq=False):
    """One pool's part of the traffic."""

    share: float
    full_share: float  # what it can carry with all of its workers
    role: Role = "kept"
    workers: int = 1  # how many that is
    # By whether a request has a prompt. With one count, a client that alternates the two would send a pool only one.
    credits: dict[bool, float] = field(default_factory=lambda: {False: 0.0, True: 0.0})
    ready: int = 0  # how many could take the latest request


class Sample(Struct):
    """How a request counts when pools are compared. Only like is compared with like."""

    role: Role
    kind: str | None  # None for a conversation that has just moved, and is cold for that reason


class TrafficSplit:
    """One model's pools, with the share of requests that each is due and how far behind it is."""

    def __init__(self, policy: str | None = None) -> None:
        self.policy = policy
        self.share_of: dict[WorkerView, PoolShare] = {}
        self._listed: tuple[object, object] = None, None  # what `_pools` was made from
        self._pools: dict[PoolShare | None, list[WorkerView]] = {}
        self.pause_s = math.inf
        self.forcing_from_s = math.inf  # from then on a running conversation moves if the shares require it
        self._last_turns_s: OrderedDict[int, float] = OrderedDict()

    def by_pool(self, workers: Sequence[WorkerView]) -> Collection[Sequence[WorkerView]]:
        if workers is not self._listed[0] or self.share_of is not self._listed[1]:
            self._listed = workers, self.share_of
            self._pools = {}
            for worker in workers:
                self._pools.setdefault(self.share_of.get(worker), []).append(worker)
            for pool, members in self._pools.items():
                if pool:
                    pool.ready = len(members)
        return self._pools.values()

    def history(self, candidates: list[Candidate], best: Candidate) -> Candidate | None:
        """`best`, if its pool holds more of the prompt than any other does."""
        pool, tokens = self.share_of.get(best.worker), best.match.own_tokens
        rivals = (
            each
            for each in candidates
            if each.match.own_tokens == tokens and self.share_of.get(each.worker) is not pool
        )
        return best if tokens and not any(rivals) else None

    def narrow(
        self, request: TokenizedRequest, candidates: list[Candidate], home: Candidate | None, now_s: float
    ) -> list[Candidate]:
        """The candidates of the pool that should take the request. `home` holds its session or its history."""
        groups = self._group(candidates)
        if len(groups) < 2:
            return candidates
        shares = _bearable_shares(groups)
        behind = max(groups, key=lambda pool: (shares[pool] > 0, pool.credits[bool(request.prompts)] + shares[pool]))
        pool = self.share_of.get(home.worker) if home else None
        if pool is None or self._must_leave(request, pool, behind, shares[pool], now_s):
            pool = behind
        queue_s = {each: min(candidate.queue_s for candidate in group) for each, group in groups.items()}
        return candidates if queue_s[pool] > 2 * min(queue_s.values()) + SPILL_S else groups[pool]

    def note(
        self,
        request: TokenizedRequest,
        candidates: list[Candidate],
        chosen: Candidate,
        home: Candidate | None,
        now_s: float,
    ) -> Sample:
        pool = self.share_of.get(chosen.worker)
        groups = self._group(candidates)
        if len(groups) > 1:
            for each, share in _bearable_shares(groups).items():
                credit = each.credits[bool(request.prompts)] + share - (each is pool)
                each.credits[bool(request.prompts)] = max(-MAX_CREDIT, min(MAX_CREDIT, credit))
        returns = (
            self._last_turns_s.pop(request.traits.conversation or request.key, None) is not None or home is not None
        )
        self._last_turns_s[request.traits.conversation or request.key] = now_s
        if len(self._last_turns_s) > KEPT_CONVERSATIONS:
            self._last_turns_s.popitem(last=False)
        moved = home is not None and self.share_of.get(home.worker) is not pool
        kind = ("returning" if returns else "first") + (" stream" if request.traits.streamed else "")
        return Sample(pool.role if pool else "kept", None if moved else kind)

    def _group(self, candidates: list[Candidate]) -> dict[PoolShare, list[Candidate]]:
        groups: dict[PoolShare, list[Candidate]] = {}
        if len(self._pools) < 2:
            return groups
        for candidate in candidates:
            if pool := self.share_of.get(candidate.worker):
                groups.setdefault(pool, []).append(candidate)
        return groups

    def _must_leave(
        self, request: TokenizedRequest, pool: PoolShare, behind: PoolShare, share: float, now_s: float
    ) -> bool:
        if pool.role != "old" or behind.role != "new":
            return not share and pool.role == "kept"
        if now_s - self._last_turns_s.get(request.traits.conversation or request.key, now_s) >= self.pause_s:
            return True
        return now_s >= self.forcing_from_s and (not share or behind.credits[bool(request.prompts)] > FORCING_CREDIT)


def _bearable_shares(groups: dict[PoolShare, list[Candidate]]) -> dict[PoolShare, float]:
    """No pool gets more than its ready workers can carry while another has any to spare. They add up to 1."""
    most = {pool: pool.full_share * min(1, pool.ready / pool.workers) for pool in groups}
    shares = {pool: min(pool.share, most[pool]) for pool in groups}
    lacking, spare = 1 - sum(shares.values()), sum(most.values()) - sum(shares.values())
    if lacking > 1e-9 and spare > 0:
        shares = {pool: s + (most[pool] - s) * min(1, lacking / spare) for pool, s in shares.items()}
    total = sum(shares.values()) or 1.0
    return {pool: share / total for pool, share in shares.items()}
