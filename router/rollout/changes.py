"""Every change to the fleet's revisions. Pure: each gives a new state, or raises RequestError and changes nothing."""

import math
from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from worker.protocol.errors import RequestError

from ..config.schema import ModelSpec
from ..fleet.transitions import continues, transitions
from ..replication.revisions import (
    BY_OPERATOR,
    KEPT_HISTORY,
    Entry,
    Models,
    Origin,
    Progress,
    Revision,
    Rollout,
    State,
    digest,
)

KEPT_REVISIONS = 20
KEPT_BYTES = 4 << 20
MAX_DRAINED = 4096


def start(state: State, models: Models, origin: Origin, now: float) -> State:
    """A model whose traffic does not move between pools takes its change at once."""
    if blocked := blocked_models(state, models):
        assert state.rollout is not None
        number = state.rollout.moving[blocked[0]].revision
        message = f"revision {number} is still rolling out {blocked[0]}: wait for it, promote it, or roll it back"
        raise RequestError(message, status=409, code="rollout_running")
    if origin == "file":
        state = replace(state, file_digests=(*state.file_digests, digest(models))[-KEPT_HISTORY:])
    if state.latest and digest(state.latest.models) == digest(models):
        return state
    return _begin(state, models, _moving(state), origin, now)


def blocked_models(state: State, models: Models) -> list[str]:
    """Those in mid-rollout that `models` would change by more than their pools' workers."""
    if state.rollout is None or state.stable is None:
        return []
    revisions = state.stable, state.rollout.target, Revision(0, models)
    return [name for name in state.rollout.moving if not _only_scales(*(each.model(name) for each in revisions))]


def advance(state: State, model: ModelSpec, now: float, *, to_end: bool = False) -> State:
    """Starts the model's next step. After its last, or with `to_end`, its old pools go."""
    assert state.rollout is not None
    moving = state.rollout.moving
    progress = moving.pop(model.name)
    if not to_end and progress.step < len(state.rollout.rules(model).steps):
        moving[model.name] = replace(progress, step=progress.step + 1, since=now)
    return _settled(state, state.rollout.target, moving, now)


def set_paused(state: State, name: str, paused: bool, now: float) -> State:
    assert state.rollout is not None
    moving = state.rollout.moving
    moving[name] = replace(moving[name], paused=paused)
    return _settled(state, state.rollout.target, moving, now)


def stop(state: State, names: Iterable[str], reason: str, now: float) -> State:
    """Gives these moving models' traffic back to their old pools, at once."""
    assert state.rollout is not None and state.stable is not None
    old = {name: state.stable.model(name) for name in names}
    models = tuple(old.get(model.name) or model for model in state.rollout.target.models)
    return _return(state, models, old.keys(), reason, now)


def roll_back(state: State, now: float) -> State:
    """Undoes the rollouts that run, or else the latest revision. It never undoes a rollback, so it can be repeated."""
    gated = [name for name, progress in _moving(state).items() if progress.gated]
    if gated:
        assert state.rollout is not None
        number = state.rollout.target.number
        base = _base_of(state, number) or state.stable
        if base and all(progress.revision == number for progress in state.rollout.moving.values()):
            return _return(state, base.models, gated, BY_OPERATOR, now)
        return stop(state, gated, BY_OPERATOR, now)
    last = max(reversed(state.history), key=lambda entry: entry.ended_at or math.inf, default=None)
    if last and (last.origin == "rollback" or last.outcome == "rolled_back"):
        return state
    if state.previous is None:
        raise RequestError("there is no earlier revision to return to", status=409, code="nothing_to_roll_back")
    return start(state, state.previous.models, "rollback", now)


def roll_back_to(state: State, number: int, now: float) -> State:
    """A rollout that leads elsewhere is stopped."""
    models = kept_revision(state, number, "to").models
    if blocked := blocked_models(state, models):
        return _return(state, models, blocked, BY_OPERATOR, now)
    return start(state, models, "rollback", now)


def kept_revision(state: State, number: int, param: str) -> Revision:
    revision = state.revision(number)
    if revision is None:
        numbers = ", ".join(str(each.number) for each in _kept(state)) or "none"
        message = f"`{param}` names revision {number}, which is not kept; these are: {numbers}"
        raise RequestError(message, status=404, code="revision_not_found", param=param)
    return revision


def check_revision(state: State, number: int | None) -> None:
    latest = state.latest.number if state.latest else 0
    if number not in (None, latest):
        message = f"the fleet is at revision {latest}, and `if_revision` is {number}: read GET /fleet again"
        raise RequestError(message, status=409, code="revision_changed", param="if_revision")


def set_drained(state: State, worker_ids: list[str], drained: bool) -> State:
    others = [each for each in state.drained if each not in worker_ids]
    if drained and len(others) + len(worker_ids) > MAX_DRAINED:
        raise RequestError(f"at most {MAX_DRAINED} workers can be drained: undrain those that are gone", status=409)
    all_drained = others + worker_ids if drained else others
    return replace(state, drained=tuple(sorted(all_drained)))


def _moving(state: State) -> dict[str, Progress]:
    return state.rollout.moving if state.rollout else {}


def _base_of(state: State, number: int) -> Revision | None:
    entry = state.entry(number)
    return state.revision(entry.base) if entry else None


def _return(state: State, models: Models, stopped: Iterable[str], reason: str, now: float) -> State:
    """Stops some moves, and goes to `models`. Unless that only undoes the latest revision, it is a new one."""
    assert state.rollout is not None and state.stable is not None
    moving = state.rollout.moving
    numbers = {moving.pop(name).revision for name in stopped}
    history = (
        replace(entry, reason=entry.reason or reason) if entry.revision in numbers else entry for entry in state.history
    )
    latest = state.rollout.target
    halted = tuple(
        (state.stable.model(model.name) or model) if model.name in state.rollout.moving.keys() - moving else model
        for model in latest.models
    )
    base = _base_of(state, latest.number) or state.revision(state.stable.number)
    state = replace(state, history=tuple(history), kept=_kept(state))
    if base and digest(base.models) == digest(models) and not _moves_between(halted, models):
        return _settled(state, base, moving, now)
    return _begin(
        _settled(state, replace(latest, models=halted), moving, now, ends=False), models, moving, "rollback", now
    )


def _begin(state: State, models: Models, moving: dict[str, Progress], origin: Origin, now: float) -> State:
    """Makes `models` the next revision. `moving` has the rollouts that go on."""
    latest = state.latest
    number = state.history[-1].revision + 1 if state.history else 1
    target = Revision(number, models, _pin_times(latest, models, now))
    entry = Entry(number, origin, now, base=latest.number if latest else None)
    state = replace(state, history=(*state.history, entry)[-KEPT_HISTORY:], kept=_kept(state, target))
    if latest is None or state.stable is None:
        return _settled(state, target, {}, now)
    outgoing = tuple(
        _scaled(state.stable.model(model.name), model, target.model(model.name)) if model.name in moving else model
        for model in latest.models
    )
    begun = Progress(0, now, number, gated=origin != "rollback")
    moving = dict.fromkeys(_moves_between(latest.models, models), begun) | moving
    return _settled(replace(state, stable=replace(state.stable, models=outgoing)), target, moving, now)


def _settled(state: State, target: Revision, moving: Mapping[str, Progress], now: float, ends: bool = True) -> State:
    """Ends each revision that has no move left, and lets `stable` follow the models that are at rest."""
    running = {progress.revision for progress in moving.values()}
    history = tuple(
        replace(entry, outcome="rolled_back" if entry.reason else "complete", ended_at=now)
        if entry.outcome == "running" and entry.revision not in running
        else entry
        for entry in state.history
    )
    state = replace(state, history=history, kept=_kept(state))
    stable = state.stable
    if stable and (moving or not ends):
        models = tuple((stable.model(each.name) or each) if each.name in moving else each for each in target.models)
        rollout = Rollout(target, dict(moving), gated=any(progress.gated for progress in moving.values()))
        return replace(state, stable=replace(stable, models=models), rollout=rollout)
    previous = state.previous
    if stable and stable.number != target.number:
        previous = _base_of(state, target.number) or state.revision(stable.number)
    return replace(state, stable=target, previous=previous, rollout=None)


def _kept(state: State, *new: Revision) -> tuple[Revision, ...]:
    """The latest revisions, within a bound. One that a rollback may need stays whatever its size."""
    in_use = [each for each in (state.previous, state.stable, state.latest) if each]
    by_number = {each.number: each for each in (*in_use, *state.kept, *new)}
    needed = {each.number for each in (*in_use, *new)}
    kept: list[Revision] = []
    total_bytes = 0
    for number in sorted(by_number, reverse=True):
        total_bytes += len(msgspec.json.encode(by_number[number]))
        if number in needed or (len(kept) < KEPT_REVISIONS and total_bytes <= KEPT_BYTES):
            kept.append(by_number[number])
    return tuple(reversed(kept))


def _moves_between(old: Models, new: Models) -> list[str]:
    before = {model.name: model for model in old}
    return [model.name for model in new if _moves_traffic(before.get(model.name), model)]


def _moves_traffic(old: ModelSpec | None, new: ModelSpec) -> bool:
    return any(transition.role != "kept" for transition in transitions(old, new))


def _only_scales(outgoing: ModelSpec | None, before: ModelSpec | None, after: ModelSpec | None) -> bool:
    """Whether `after` can take the place of `before`, toward which the traffic is moving from `outgoing`."""

    def without_workers(model: ModelSpec) -> ModelSpec:
        pools = (replace(pool, urls=pool.urls and (), size=None, max_concurrent=None) for pool in model.pools)
        return replace(model, pools=tuple(pools))

    def roles(old: ModelSpec | None, new: ModelSpec) -> list[str]:
        return [transition.role for transition in transitions(old, new)]

    if not (before and after) or without_workers(before) != without_workers(after) or _moves_traffic(before, after):
        return False
    return roles(outgoing, before) == roles(_scaled(outgoing, before, after), after)


def _scaled(outgoing: ModelSpec | None, before: ModelSpec, after: ModelSpec | None) -> ModelSpec:
    """A worker that joins or leaves a pool in mid-rollout does so for good, even if the rollout goes back."""
    assert outgoing is not None and after is not None
    changed = [(old, new) for old, new in zip(before.pools, after.pools, strict=True) if old.urls != new.urls]
    pools = (
        next((replace(pool, urls=new.urls) for old, new in changed if continues(pool, old)), pool)
        for pool in outgoing.pools
    )
    return replace(outgoing, pools=tuple(pools))


def _pin_times(before: Revision | None, models: Models, now: float) -> tuple[tuple[str, float], ...]:
    """When each pin's TTL began. A pin that the new revision leaves unchanged keeps its time."""
    old_pins = [pin for model in before.models for pin in model.pins] if before else []
    old_times = dict(before.pinned_at if before else ())
    timed = [pin for model in models for pin in model.pins if pin.ttl_s]
    return tuple((pin.name, old_times.get(pin.name, now) if pin in old_pins else now) for pin in timed)
