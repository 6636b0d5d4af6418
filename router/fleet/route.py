"""One model as clients see it: its names, its pools, and the share of its traffic that each has now."""

import math
import time
from collections.abc import Hashable

from msgspec import Struct

from ..config.schema import ModelSpec
from ..scheduling.canary import CanaryMetrics, PoolReadiness
from ..scheduling.disaggregation import Prefillers
from ..scheduling.request import TokenizedRequest
from ..scheduling.traffic_split import PoolShare, Role, Sample, TrafficSplit
from ..scheduling.worker_view import WorkerView
from .context_lengths import fitting
from .member import Member
from .pool import Pool
from .transitions import PoolTransition
from .weights import Weights

KEPT_FAULTS = 4
KEPT_MODELS = 256
MAX_NAME_CHARS = 1024


class ModelPlan(Struct):
    """A model at one moment of a rollout, or between rollouts."""

    spec: ModelSpec
    transitions: list[PoolTransition]
    pin_ends: dict[str, float] = {}  # the Unix time at which each pin with a time limit expires, by its name
    percent: float = 100
    step: tuple[int, int] | None = None  # the revision, and the step of its rollout
    forcing_in_s: float = math.inf


class Route:
    """One model's members, and the traffic split between its pools."""

    def __init__(self, plan: ModelPlan) -> None:
        self.plan = plan
        self.name = plan.spec.name
        self.split = TrafficSplit()
        self.prefill_split = TrafficSplit()
        self.has_prefill_pools = False
        self.members: dict[Member, PoolShare] = {}
        self.workers: list[WorkerView] = []
        self.new = CanaryMetrics()  # of the new pools, in this rollout step
        self.old = CanaryMetrics()  # of the other pools, lately
        self.weights = Weights(self.name)
        self.aborts = 0  # how often a hold has ended all its requests
        self.open_requests = 0  # this router's, waiting or running
        self.lengths_differ = False  # whether some members take longer requests than others
        self._by_view: dict[WorkerView, Member] = {}
        self._old_ready_s: float | None = None  # when a rollout last saw a ready worker in the old pools, or began
        self._pool_shares: dict[Pool, PoolShare] = {}
        self._candidates: dict[str | None, list[WorkerView]] = {}
        self._pairings: dict[bool, set[Hashable]] = {
            False: set(),
            True: set(),
        }  # of ready members, by whether they prefill
        self._prefillers: dict[str | None, Prefillers] = {}

    @property
    def names(self) -> tuple[str, ...]:
        """The model's name and its aliases. The route for any model has none."""
        return (self.name, *self.plan.spec.aliases) if self.name else ()

    @property
    def shares(self) -> dict[Pool, float]:
        return {pool: pool_share.share for pool, pool_share in self._pool_shares.items()}

    def configure(self, plan: ModelPlan, pools: list[Pool]) -> None:
        """`pools` has the running pool of each of the plan's transitions."""
        if plan.step != self.plan.step:
            self.new = CanaryMetrics()
        if plan.step is None or self.plan.step is None or plan.step[0] != self.plan.step[0]:
            self._old_ready_s = None
        self.plan = plan
        for split in (self.split, self.prefill_split):
            split.policy = plan.spec.policy
            split.pause_s = plan.spec.rollout.pause_s
            split.forcing_from_s = time.monotonic() + plan.forcing_in_s
        self.has_prefill_pools = any(pool.spec.role == "prefill" for pool in pools)
        self._pool_shares = {}
        for pool, transition in zip(pools, plan.transitions, strict=True):
            share = transition.share(plan.percent / 100)
            full_share = max(transition.before, transition.after)
            self._pool_shares[pool] = PoolShare(share, full_share, transition.role)

    def regroup(self) -> None:
        """Called when the pools' members or their states change. A member of two pools counts for the first."""
        self.members = {}
        self.forget_candidates()
        for pool, pool_share in self._pool_shares.items():
            own = [member for member in pool.members if member not in self.members]
            self.members |= dict.fromkeys(own, pool_share)
            staying = [member for member in own if not member.draining]
            pool_share.workers = pool.spec.size or max(1, len(staying))
        self._by_view = {member.view: member for member in self.members}
        self.lengths_differ = len({member.listed.context_tokens for member in self.members}) > 1
        for split, is_prefill in ((self.split, False), (self.prefill_split, True)):
            members = {each: share for each, share in self.members.items() if _is_prefill(each) == is_prefill}
            split.share_of = {member.view: pool_share for member, pool_share in members.items()}
            self._pairings[is_prefill] = {member.view.peering.pairing for member in members if member.usable}
            has_sound_member = any(
                member.is_sound and member.serves(self.name or None) and pool_share.full_share
                for member, pool_share in members.items()
            )
            for member in members:
                if member.pool in self._pool_shares:
                    member.set_last_resort(not has_sound_member)
        self.workers = list(self.split.share_of)

    def forget_candidates(self) -> None:
        """Takes a member that is no longer usable out at once, at a cost that does not grow with the route."""
        self._candidates = {}
        self._prefillers = {}

    def fitting(self, workers: list[WorkerView], request: TokenizedRequest) -> list[WorkerView]:
        """Those of `workers` whose context is long enough. Raises RequestError if only an unready one's is."""
        offered = [self._by_view[worker] for worker in workers if worker in self._by_view]
        return fitting(offered, self.members, request) if offered else workers

    def candidates(self, model: str | None) -> list[WorkerView]:
        """The same list until something changes, so the caller must not change it.

        While no other is ready, the prefill workers serve whole requests, if they can.
        """
        workers = self._candidates.get(model)
        if workers is None:
            workers = self._find_candidates(model, is_prefill=False)
            if not workers:
                workers = [each for each in self._find_candidates(model, True) if not each.peering.needs_partner]
            if workers and len(self._candidates) < KEPT_MODELS and len(model or "") < MAX_NAME_CHARS:
                self._candidates[model] = workers
        return workers

    def prefillers(self, model: str | None) -> Prefillers:
        found = self._prefillers.get(model)
        if found is None:
            has_decoders = bool(self._find_candidates(model, is_prefill=False))
            workers = self._find_candidates(model, is_prefill=True) if has_decoders else []
            found = Prefillers(workers, self.plan.spec.split, self.prefill_split)
            if workers and len(self._prefillers) < KEPT_MODELS and len(model or "") < MAX_NAME_CHARS:
                self._prefillers[model] = found
        return found

    def _find_candidates(self, model: str | None, is_prefill: bool) -> list[WorkerView]:
        """A pool of weight 0 takes nothing. A new pool that has no share yet is used only if there is no other."""
        ready = {
            member.view: pool_share
            for member, pool_share in self.members.items()
            if member.usable and member.serves(model) and pool_share.full_share and _is_prefill(member) == is_prefill
        }
        in_service = [worker for worker, pool_share in ready.items() if pool_share.share or pool_share.role == "old"]
        return in_service or list(ready)

    def pairing_problem(self, member: Member) -> str | None:
        """Why a ready worker of a prefill or a decode pool takes no part in split requests."""
        role, peering = member.pool.spec.role, member.view.peering
        if role == "both" or not member.usable:
            return None
        if peering.transfer is None:
            needs = (
                "--host-cache-tokens" if member.profile.publishes_feed else "--kv-transfer, or the model's kv_transfer"
            )
            return f"it takes no part in split requests without {needs}"
        others = self._pairings[not _is_prefill(member)]
        if others and peering.pairing not in others:
            return "no ready worker of the other role has its weights and its engine, so none shares a request with it"
        return None

    def role_of(self, worker: WorkerView) -> Role:
        pool_share = self.split.share_of.get(worker)
        return pool_share.role if pool_share else "kept"

    def readiness(self) -> PoolReadiness:
        """How many workers of a rollout's new pools are ready, and how far those can carry it."""
        ready = dict.fromkeys(self._pool_shares.values(), 0)
        for member, pool_share in self.members.items():
            if member.usable and member.serves(self.name):
                ready[pool_share] += 1
        new_ready = new_wanted = old_ready = 0
        bearable_progress = []
        for transition, pool_share in zip(self.plan.transitions, ready, strict=True):
            if transition.role == "new":
                new_ready += ready[pool_share]
                new_wanted += pool_share.workers
                bearable_share = transition.after * ready[pool_share] / pool_share.workers
                bearable_progress.append((bearable_share - transition.before) / (transition.after - transition.before))
            elif transition.role == "old":
                old_ready += ready[pool_share]
        now_s = time.monotonic()
        if old_ready or self._old_ready_s is None:
            self._old_ready_s = now_s
        return PoolReadiness(new_ready, new_wanted, 100 * min(bearable_progress), old_ready, now_s - self._old_ready_s)

    def canary_metrics(self, sample: Sample) -> CanaryMetrics:
        """Where a request's outcome is counted."""
        self.old.fade()
        return self.new if sample.role == "new" else self.old

    def fatal_errors(self) -> list[str]:
        new_pools = [pool for pool, pool_share in self._pool_shares.items() if pool_share.role == "new"]
        return [pool.fatal_error for pool in new_pools if pool.fatal_error]

    def note_fault(self, member: Member, problem: str) -> None:
        pool_share = self.members.get(member)
        if pool_share and pool_share.role == "new" and len(self.new.faults) < KEPT_FAULTS:
            self.new.faults.append(problem)


def _is_prefill(member: Member) -> bool:
    return member.pool.spec.role == "prefill"
