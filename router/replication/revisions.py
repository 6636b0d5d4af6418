"""The fleet's revisions and the rollout between two of them, as routers share it. Pure: each change is a new state."""

from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from worker.protocol.errors import RequestError

from ..config.schema import ModelSpec, RolloutSpec
from ..fleet.transitions import transitions

STATE_VERSION = 1
KEPT_HISTORY = 50
MAX_DRAINED = 4096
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
    reason: str | None = None

    @property
    def failed(self) -> bool:
        return self.outcome == "rolled_back" and self.reason != BY_OPERATOR


class Progress(Struct, frozen=True):
    """Which rollout step one model is in, and since what Unix time."""

    step: int  # how many steps have begun; 0 while the new workers get ready
    since: float


class Rollout(Struct, frozen=True):
    """The move of traffic to the revision `target`. Each model takes its steps on its own."""

    target: Revision
    progress: dict[str, Progress]  # of each model whose traffic moves
    done: tuple[str, ...] = ()  # the models that have finished their last step
    gated: bool = True  # false for a return to the previous revision, which takes one step

    def rules(self, model: ModelSpec) -> RolloutSpec:
        return model.rollout if self.gated else replace(model.rollout, steps=(100,), step_s=0)

    def percent(self, model: ModelSpec) -> float:
        """How much of the model's traffic has moved, from 0 to 100."""
        if model.name in self.done or model.name not in self.progress:
            return 100
        return (0, *self.rules(model).steps)[self.progress[model.name].step]


class State(Struct, frozen=True):
    """What `RolloutStore` replicates. Its field names are a released format, in Redis and in the state file."""

    serial: int = 0  # counts the changes, so that two writers cannot both make the next
    stable: Revision | None = None
    previous: Revision | None = None
    rollout: Rollout | None = None
    history: tuple[Entry, ...] = ()
    file_digests: tuple[str, ...] = ()  # of the files that routers have started from, the latest last
    drained: tuple[str, ...] = ()
    version: int = STATE_VERSION
    file_path: str | None = None  # a digest of the path of the file that a router last started from
    alias_key: str | None = None  # makes the names by which tenants know workers, alike on every router


def digest(models: Models) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(models))


def start(state: State, models: Models, origin: Origin, now: float) -> State:
    """A revision that moves no traffic between pools is complete at once."""
    if state.rollout:
        message = f"revision {state.rollout.target.number} is still rolling out: wait for it, or roll it back"
        raise RequestError(message, status=409, code="rollout_running")
    if origin == "file":
        state = replace(state, file_digests=(*state.file_digests, digest(models))[-KEPT_HISTORY:])
    stable = state.stable
    if stable and digest(stable.models) == digest(models):
        return state
    number = state.history[-1].revision + 1 if state.history else 1
    target = Revision(number, models, _pin_times(stable, models, now))
    moving = [model.name for model in models if stable and _moves_traffic(stable, model)]
    rollout = Rollout(target, dict.fromkeys(moving, Progress(0, now)), gated=origin != "rollback")
    history = (*state.history, Entry(target.number, origin, now))[-KEPT_HISTORY:]
    return _complete_if_done(replace(state, rollout=rollout, history=history), now)


def advance(state: State, model: ModelSpec, now: float, *, to_end: bool = False) -> State:
    """Starts the model's next step. After its last, or with `to_end`, the model is done."""
    rollout = state.rollout
    assert rollout is not None
    step = rollout.progress[model.name].step
    if to_end or step == len(rollout.rules(model).steps):
        return _complete_if_done(replace(state, rollout=replace(rollout, done=(*rollout.done, model.name))), now)
    return replace(state, rollout=replace(rollout, progress=rollout.progress | {model.name: Progress(step + 1, now)}))


def roll_back(state: State, reason: str, now: float) -> State:
    """Ends a running rollout at once. Otherwise it returns to the revision before, when its workers are warm."""
    if state.rollout:
        return _end(state, "rolled_back", reason, now)
    if state.previous is None:
        raise RequestError("there is no earlier revision to return to", status=409, code="nothing_to_roll_back")
    return start(state, state.previous.models, "rollback", now)


def set_drained(state: State, worker_ids: list[str], drained: bool) -> State:
    others = [each for each in state.drained if each not in worker_ids]
    if drained and len(others) + len(worker_ids) > MAX_DRAINED:
        raise RequestError(f"at most {MAX_DRAINED} workers can be drained: undrain those that are gone", status=409)
    all_drained = others + worker_ids if drained else others
    return replace(state, drained=tuple(sorted(all_drained)))


def _moves_traffic(stable: Revision, model: ModelSpec) -> bool:
    return any(transition.role != "kept" for transition in transitions(stable.model(model.name), model))


def _pin_times(before: Revision | None, models: Models, now: float) -> tuple[tuple[str, float], ...]:
    """When each pin's TTL began. A pin that the new revision leaves unchanged keeps its time."""
    old_pins = [pin for model in before.models for pin in model.pins] if before else []
    old_times = dict(before.pinned_at if before else ())
    timed = [pin for model in models for pin in model.pins if pin.ttl_s]
    return tuple((pin.name, old_times.get(pin.name, now) if pin in old_pins else now) for pin in timed)


def _complete_if_done(state: State, now: float) -> State:
    assert state.rollout is not None
    if len(state.rollout.done) < len(state.rollout.progress):
        return state
    return _end(replace(state, stable=state.rollout.target, previous=state.stable), "complete", None, now)


def _end(state: State, outcome: Outcome, reason: str | None, now: float) -> State:
    entry = replace(state.history[-1], outcome=outcome, ended_at=now, reason=reason)
    return replace(state, rollout=None, history=(*state.history[:-1], entry))
