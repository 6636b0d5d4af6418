"""One model as clients see it: its names, its pools, and the share of its traffic that each has now."""

import math
import time

from msgspec import Struct

from ..config.schema import ModelSpec
from ..scheduling.canary import CanaryMetrics, PoolReadiness
from ..scheduling.traffic_split import PoolShare, Role, Sample, TrafficSplit
from ..scheduling.worker_view import WorkerView
from .member import Member
from .pool import Pool
from .transitions import PoolTransition

KEPT_FAULTS = 4
KEPT_MODELS, MAX_NAME_CHARS = 256, 1024


class ModelPlan(Struct):
    """A model at one moment of a rollout, or at rest."""

    spec: ModelSpec
    transitions: list[PoolTransition]
    pin_ends: dict[str, float] = {}  # the Unix time at which each pin with a time limit lapses, by its name
    percent: float = 100
    step: tuple[int, int] | None = None  # the revision, and the step of its rollout
    forcing_in_s: float = math.inf


class Route:
    def __init__(self, plan: ModelPlan) -> None:
        self.plan = plan
        self.name = plan.spec.name
        self.split = TrafficSplit()
        self.members: dict[Member, PoolShare] = {}
        self.workers: list[WorkerView] = []
        self.new, self.old = CanaryMetrics(), CanaryMetrics()  # of this step on the new pools, and lately on the others
        self._branches: dict[Pool, PoolShare] = {}
        self._candidates: dict[str | None, list[WorkerView]] = {}

    @property
    def shares(self) -> dict[Pool, float]:
        return {pool: branch.share for pool, branch in self._branches.items()}

    def configure(self, plan: ModelPlan, pools: list[Pool]) -> None:
        if plan.step != self.plan.step:
            self.new = CanaryMetrics()
        self.plan, split = plan, self.split
        split.policy, split.pause_s = plan.spec.policy, plan.spec.rollout.pause_s
        split.forcing_from_s = time.monotonic() + plan.forcing_in_s
        self._branches = {
            pool: PoolShare(
                transition.share(plan.percent / 100), max(transition.before, transition.after), transition.role
            )
            for pool, transition in zip(pools, plan.transitions, strict=True)
        }

    def regroup(self) -> None:
        """Called when the pools' members or their states change. One that is in two pools counts for the first."""
        self.members, self._candidates = {}, {}
        for pool, branch in self._branches.items():
            own = [member for member in pool.members if member not in self.members]
            self.members |= dict.fromkeys(own, branch)
            branch.workers = pool.spec.size or max(1, sum(not member.draining for member in own))
        self.split.share_of = {member.view: branch for member, branch in self.members.items()}
        self.workers = list(self.split.share_of)

    def candidates(self, model: str | None) -> list[WorkerView]:
        """The same list until something changes, so the caller must not change it."""
        workers = self._candidates.get(model)
        if workers is None:
            workers = self._find_candidates(model)
            if workers and len(self._candidates) < KEPT_MODELS and len(model or "") < MAX_NAME_CHARS:
                self._candidates[model] = workers
        return workers

    def _find_candidates(self, model: str | None) -> list[WorkerView]:
        """A pool with no share takes nothing; a new one that has none yet stands in only if there is no other."""
        ready = [
            (m, branch) for m, branch in self.members.items() if m.usable and m.serves(model) and branch.full_share
        ]
        return [m.view for m, branch in ready if branch.share or branch.role == "old"] or [m.view for m, _ in ready]

    def role_of(self, worker: WorkerView) -> Role:
        branch = self.split.share_of.get(worker)
        return branch.role if branch else "kept"

    def readiness(self) -> PoolReadiness:
        ready = dict.fromkeys(self._branches.values(), 0)
        for member, branch in self.members.items():
            ready[branch] += member.usable and member.serves(self.name)
        new = [
            (transition, branch)
            for transition, branch in zip(self.plan.transitions, ready, strict=True)
            if transition.role == "new"
        ]
        bearable = [
            (transition.after * ready[b] / b.workers - transition.before) / (transition.after - transition.before)
            for transition, b in new
        ]
        old_ready = sum(count for branch, count in ready.items() if branch.role == "old")
        return PoolReadiness(
            sum(ready[b] for _, b in new), sum(b.workers for _, b in new), 100 * min(bearable), old_ready
        )

    def canary_metrics(self, sample: Sample) -> CanaryMetrics:
        self.old.fade()
        return self.new if sample.role == "new" else self.old

    def fatal_errors(self) -> list[str]:
        return [
            pool.fatal_error for pool, branch in self._branches.items() if pool.fatal_error and branch.role == "new"
        ]

    def note_fault(self, member: Member, problem: str) -> None:
        branch = self.members.get(member)
        if branch and branch.role == "new" and len(self.new.faults) < KEPT_FAULTS:
            self.new.faults.append(problem)
