"""Turns the stored revisions into what the fleet runs: each model's pools, traffic split and pin expiries. Pure."""

from collections.abc import Sequence

from ..fleet.route import ModelPlan
from ..fleet.transitions import transitions
from ..replication.revisions import Entry, Revision, Rollout


def model_plans(
    stable: Revision, rollout: Rollout | None, history: Sequence[Entry], router_started_at: float, now: float
) -> list[ModelPlan]:
    """Times are Unix times."""
    latest = rollout.target if rollout else stable
    moving = rollout.moving if rollout else {}
    pin_ends = _pin_ends(latest, history, router_started_at)
    plans = []
    for model in latest.models:
        progress = moving.get(model.name)
        plan = ModelPlan(model, transitions(stable.model(model.name) if progress else None, model), pin_ends)
        if rollout and progress:
            plan.percent = rollout.percent(model)
            plan.step = progress.revision or latest.number, progress.step
            # From the middle of a step, even running conversations move if the split needs them.
            plan.forcing_in_s = progress.since + rollout.rules(model).step_s / 2 - now
        plans.append(plan)
    return plans


def _pin_ends(revision: Revision, history: Sequence[Entry], router_started_at: float) -> dict[str, float]:
    """When each pin with a TTL expires. If the revision does not say when a TTL began, it began with the revision."""
    started_at = {entry.revision: entry.started_at for entry in history}
    default_start = started_at.get(revision.number, router_started_at)
    pinned_at = dict(revision.pinned_at)
    pins = [pin for model in revision.models for pin in model.pins]
    return {pin.name: pinned_at.get(pin.name, default_start) + pin.ttl_s for pin in pins if pin.ttl_s}
