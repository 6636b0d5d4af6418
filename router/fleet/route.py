"""One model as clients see it: its names, its pools, and the share of its traffic that each has now."""

import math
import time

from msgspec import Struct

from ..config.schema import ModelSpec
from ..placement.steering import Branch, Role, Sample, Steering
from ..placement.view import WorkerView
from ..rollout.gates import Readiness, Tally
from ..rollout.legs import Leg
from .member import Member
from .pool import Pool

ANY_MODEL = ""  # the name of the one route of a router without a fleet file
KEPT_FAULTS = 4
KEPT_MODELS, MAX_NAME_CHARS = 256, 1024


class Stage(Struct):
    """A model at one moment of a rollout, or at rest."""

    spec: ModelSpec
    legs: list[Leg]
    pin_ends: dict[str, float] = {}  # the Unix time at which each pin with a time limit lapses, by its name
    percent: float = 100
    step: tuple[int, int] | None = None  # the revision, and the step of its rollout
    forcing_in_s: float = math.inf


class Route:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.name = stage.spec.name
        self.steering = Steering()
        self.members: dict[Member, Branch] = {}
        self.workers: list[WorkerView] = []
        self.new, self.old = Tally(), Tally()  # of this step on the new pools, and lately on the others
        self._branches: dict[Pool, Branch] = {}
        self._candidates: dict[str | None, list[WorkerView]] = {}

    @property
    def shares(self) -> dict[Pool, float]:
        return {pool: branch.share for pool, branch in self._branches.items()}

    def configure(self, stage: Stage, pools: list[Pool]) -> None:
        if stage.step != self.stage.step:
            self.new = Tally()
        self.stage, steering = stage, self.steering
        steering.policy, steering.pause_s = stage.spec.policy, stage.spec.rollout.pause_s
        steering.forcing_from_s = time.monotonic() + stage.forcing_in_s
        self._branches = {
            pool: Branch(leg.share(stage.percent / 100), max(leg.before, leg.after), leg.role)
            for pool, leg in zip(pools, stage.legs, strict=True)
        }

    def regroup(self) -> None:
        """Called when the pools' members or their states change. One that is in two pools counts for the first."""
        self.members, self._candidates = {}, {}
        for pool, branch in self._branches.items():
            own = [member for member in pool.members if member not in self.members]
            self.members |= dict.fromkeys(own, branch)
            branch.workers = pool.spec.size or max(1, sum(not member.draining for member in own))
        self.steering.branch_of = {member.view: branch for member, branch in self.members.items()}
        self.workers = list(self.steering.branch_of)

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
        branch = self.steering.branch_of.get(worker)
        return branch.role if branch else "kept"

    def readiness(self) -> Readiness:
        ready = dict.fromkeys(self._branches.values(), 0)
        for member, branch in self.members.items():
            ready[branch] += member.usable and member.serves(self.name)
        new = [(leg, branch) for leg, branch in zip(self.stage.legs, ready, strict=True) if leg.role == "new"]
        bearable = [(leg.after * ready[b] / b.workers - leg.before) / (leg.after - leg.before) for leg, b in new]
        old_ready = sum(count for branch, count in ready.items() if branch.role == "old")
        return Readiness(sum(ready[b] for _, b in new), sum(b.workers for _, b in new), 100 * min(bearable), old_ready)

    def tally(self, sample: Sample) -> Tally:
        self.old.fade()
        return self.new if sample.role == "new" else self.old

    def flaws(self) -> list[str]:
        return [pool.flaw for pool, branch in self._branches.items() if pool.flaw and branch.role == "new"]

    def note_fault(self, member: Member, problem: str) -> None:
        branch = self.members.get(member)
        if branch and branch.role == "new" and len(self.new.faults) < KEPT_FAULTS:
            self.new.faults.append(problem)
