"""The fleet's revisions and the rollouts between them, as routers share them. `rollout/changes.py` changes them."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from ..config.schema import ModelSpec, RolloutSpec
from ..fleet.weights import Weights

STATE_VERSION = 1
KEPT_HISTORY = 50
BY_OPERATOR = "an operator rolled it back"

Models = tuple[ModelSpec, ...]
Origin = Literal["file", "apply", "rollback"]
Outcome = Literal["running", "complete", "rolled_back"]


class Revision(Struct, frozen=True):
    """One numbered version of the fleet's models and their pools."""

    number: int
    models: Models
    pinned_at: tuple[tuple[str, float], ...] = ()  # for each pin with a TTL: its name, and when the TTL began

    def model(self, name: str) -> ModelSpec | None:
        return next((model for model in self.models if model.name == name), None)


class Entry(Struct, frozen=True):
    """One revision's entry in the history. Times are Unix times."""

    revision: int
    origin: Origin
    started_at: float
    outcome: Outcome = "running"
    ended_at: float | None = None
    reason: str | None = None  # why one of its models was rolled back
    base: int | None = None  # the revision that it changed

    @property
    def failed(self) -> bool:
        return self.reason not in (None, BY_OPERATOR)


class Progress(Struct, frozen=True):
    """Which rollout step one model is in, and since what Unix time."""

    step: int  # how many steps have begun; 0 while the new workers get ready
    since: float
    revision: int | None = None  # that began the move; by default the rollout's target
    gated: bool = True  # false for a return to an earlier revision, which takes one step
    paused: bool = False


class Rollout(Struct, frozen=True):
    """The moves of traffic toward the latest revision, `target`. Each model takes its steps on its own."""

    target: Revision
    progress: dict[str, Progress]
    done: tuple[str, ...] = ()  # the models that have finished their last step
    gated: bool = True  # false if no model is

    @property
    def moving(self) -> dict[str, Progress]:
        """The models whose traffic is still moving."""
        return {
            name: replace(each, revision=each.revision or self.target.number, gated=self.gated and each.gated)
            for name, each in self.progress.items()
            if name not in self.done
        }

    def rules(self, model: ModelSpec) -> RolloutSpec:
        is_gated = self.gated and self.progress[model.name].gated
        return model.rollout if is_gated else replace(model.rollout, steps=(100,), step_s=0)

    def percent(self, model: ModelSpec) -> float:
        """How much of the model's traffic has moved, from 0 to 100."""
        if model.name in self.done or model.name not in self.progress:
            return 100
        return (0, *self.rules(model).steps)[self.progress[model.name].step]


class WorkerList(Struct, frozen=True):
    """The workers of routers without a fleet file, once an operator has added or removed one."""

    flags: str  # a digest of the --worker-urls that it replaces
    urls: tuple[str, ...]


class State(Struct, frozen=True):
    """What `RolloutStore` replicates. Its field names are a released format, in Redis and in the state file."""

    serial: int = 0  # counts the changes, so that two writers cannot both make the next
    stable: Revision | None = (
        None  # during a rollout, it has the moving models as they were, and the others as they are
    )
    previous: Revision | None = None
    rollout: Rollout | None = None
    history: tuple[Entry, ...] = ()
    file_digests: tuple[str, ...] = ()  # of the files that routers have started from, the latest last
    drained: tuple[str, ...] = ()
    version: int = STATE_VERSION
    file_path: str | None = None  # a digest of the path of the file that a router last started from
    alias_key: str | None = None  # makes the names by which tenants know workers, alike on every router
    kept: tuple[Revision, ...] = ()  # the recent revisions, as they were applied
    worker_lists: tuple[WorkerList, ...] = ()
    weights: tuple[Weights, ...] = ()

    @property
    def latest(self) -> Revision | None:
        """What the fleet serves, or is moving to."""
        return self.rollout.target if self.rollout else self.stable

    def revision(self, number: int | None) -> Revision | None:
        """None once it is no longer kept."""
        known = (*self.kept, self.latest, self.stable, self.previous)
        return next((each for each in known if each and each.number == number), None)

    def entry(self, number: int | None) -> Entry | None:
        return next((each for each in self.history if each.revision == number), None)


def digest(models: Models) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(models))


def last_applied(history: Sequence[Entry]) -> Entry | None:
    """The latest revision that has ended, leaving out one that only records what a stopped rollout left behind."""
    ended = [entry for entry in reversed(history) if entry.ended_at is not None]
    return max(ended, key=lambda entry: (entry.ended_at, entry.outcome == "rolled_back"), default=None)
