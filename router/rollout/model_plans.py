"""Turns the stored revisions into what the fleet runs: each model's pools, traffic split and pin expiries. Pure."""

from collections.abc import Sequence

from ..fleet.route import ModelPlan
from ..fleet.transitions import transitions
from ..replication.revisions import Entry, Revision, Rollout


def model_plans(
    stable: Revision, rollout: Rollout | None, history: Sequence[Entry], router_started_at: float, now: float
) -> list[ModelPlan]:
    """During a rollout, the models of both revisions are served. Times are Unix times."""
    pin_ends = _pin_ends(stable, history, router_started_at)
    plans = {model.name: ModelPlan(model, transitions(None, model), pin_ends) for model in stable.models}
    if rollout is None:
        return list(plans.values())
    pin_ends = _pin_ends(rollout.target, history, router_started_at)
    for model in rollout.target.models:
        plan = ModelPlan(model, transitions(stable.model(model.name), model), pin_ends)
        if progress := rollout.progress.get(model.name):
            plan.percent = rollout.percent(model)
            plan.step = rollout.target.number, progress.step
            # From the middle of a step, even running conversations move if the split needs them.
            plan.forcing_in_s = progress.since + rollout.rules(model).step_s / 2 - now
        plans[model.name] = plan
    return list(plans.values())


def _pin_ends(revision: Revision, history: Sequence[Entry], router_started_at: float) -> dict[str, float]:
    """When each pin with a TTL expires. If the revision does not say when a TTL began, it began with the revision."""
    started_at = {entry.revision: entry.started_at for entry in history}
    default_start = started_at.get(revision.number, router_started_at)
    pinned_at = dict(revision.pinned_at)
    pins = [pin for model in revision.models for pin in model.pins]
    return {pin.name: pinned_at.get(pin.name, default_start) + pin.ttl_s for pin in pins if pin.ttl_s}
