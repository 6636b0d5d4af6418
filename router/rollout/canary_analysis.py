"""Collects a rollout's canary metrics from this router's routes, and judges each model on those of all routers."""

import time

from ..config.schema import ModelSpec
from ..fleet.fleet import Fleet
from ..fleet.route import Route
from ..replication.canary_reports import CanaryReport, CanaryStep
from ..replication.revisions import Rollout
from ..scheduling.breakers import is_overdue
from ..scheduling.canary import CanaryMetrics, total
from .gates import Verdict, judge


def own_report(rollout: Rollout, fleet: Fleet, now: float) -> CanaryReport:
    """Leaves out a model whose route is not yet configured for this rollout."""
    models = {}
    for name, progress in rollout.moving.items():
        route = fleet.routes.get(name)
        if not (route and route.plan.step):
            continue
        revision, step = route.plan.step
        if revision == progress.revision:
            route.new.overdue = _overdue_streams(route)
            models[route.name] = CanaryStep(step, route.new, route.old)
    return CanaryReport(rollout.target.number, now, models)


def _overdue_streams(route: Route) -> int:
    now_s = time.monotonic()
    new_workers = [worker for worker in route.workers if route.role_of(worker) == "new"]
    return sum(is_overdue(active, now_s) for worker in new_workers for active in worker.unanswered_streams())


def judge_models(
    rollout: Rollout, fleet: Fleet, reports: list[CanaryReport], now: float
) -> list[tuple[ModelSpec, Verdict]]:
    """A verdict for each model whose traffic is still moving. The new pools are judged on the present step alone."""
    verdicts = []
    moving = rollout.moving
    for model in rollout.target.models:
        route = fleet.routes.get(model.name)
        progress = moving.get(model.name)
        if route is None or progress is None:
            continue
        rules = rollout.rules(model)
        reported = [report.models[model.name] for report in reports if model.name in report.models]
        old = total(each.old for each in reported)
        if progress.gated:
            new = total(each.new for each in reported if each.step == progress.step)
            new.faults += route.fatal_errors()
        else:
            new = CanaryMetrics(samples=rules.gates.min_samples)  # passes every gate, so that only readiness counts
        verdicts.append((model, judge(rules, progress, route.readiness(), new, old, now)))
    return verdicts
