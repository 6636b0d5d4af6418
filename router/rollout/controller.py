"""Reconciles this router's fleet with the shared revision, and advances a rollout if this router is the leader.

The live router with the lowest id is the leader. Two leaders do no harm, since each change is a compare-and-set.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from worker.net.redis_link import REDIS_FAULTS
from worker.protocol.errors import RequestError, SetupError

from ..config.policy_loading import PolicyLoader
from ..config.policy_names import DEFAULT_POLICY
from ..config.schema import ModelSpec
from ..fleet.control import describe
from ..fleet.runner import FleetRunner
from ..fleet.transitions import pools_of
from ..replication.canary_reports import CanaryReport, CanaryReports
from ..replication.revision_store import RolloutStore, Step
from ..replication.revisions import Entry, Models, Revision, Rollout, State, digest, last_applied
from ..scheduling.replicas import Replicas
from . import changes
from .canary_analysis import judge_models, own_report
from .gates import Verdict
from .model_plans import model_plans
from .worker_lists import listed_models

log = logging.getLogger("warmroute.rollout")

PAUSED = "paused: it takes no further step until it is resumed or promoted"
INTERVAL_S = 0.25
CANARY_LAPSE_S = 3.0  # a router whose canary report is older than this cannot be the leader


class Controller:
    """The control loop behind the fleet file and `Operations`.

    Without a fleet file it has one model and no revisions: only its workers and drains change.
    """

    def __init__(
        self,
        runner: FleetRunner,
        store: RolloutStore,
        replicas: Replicas,
        models: Models,
        file_path: str | None,
        policies: PolicyLoader,
        canary_reports: CanaryReports,
    ) -> None:
        """`file_path` is a digest of the fleet file's path, if `models` come from one."""
        self._file_path = file_path
        self._started_at = time.time()
        self.problem: str | None = None
        self._runner = runner
        self._fleet = runner.fleet
        self._policies = policies
        self._store = store
        self._canary_reports = canary_reports
        self._replicas = replicas
        self.has_file = file_path is not None
        self.own_models = models
        self._file_edited = False  # whether the file has changed since this router started
        self._operator_acted = False  # whether this router has taken an `apply` or a `rollback` since it started
        self._file_settled = not self.has_file  # false while the file may still have to start a revision
        self._reconciled: State | None = None  # the state that the fleet was last configured from
        self._verdicts: dict[str, Verdict] = {}
        self._leader: str | None = None
        self._lock = asyncio.Lock()

    async def start(self) -> None:
        await self.check(self.own_models)
        with contextlib.suppress(*REDIS_FAULTS):
            await self._store.refresh()
        await self._reconcile()

    async def run(self) -> None:
        while True:
            await self.tick()
            await asyncio.sleep(INTERVAL_S)

    async def tick(self) -> None:
        async with self._lock:
            try:
                await self._store.refresh()
                await self._submit_file()
                await self._reconcile()
                await self._advance_if_leader()
                self.problem = None
            except REDIS_FAULTS as error:
                if not self.problem and self.has_file:
                    log.warning("revisions cannot change while Redis fails: %s", describe(error))
                self.problem = describe(error)
                await self._reconcile()  # a state may have been read before the fault
                await self._roll_back_if_failing()
            await self._reconcile()

    def file_changed(self, models: Models) -> None:
        if models != self.own_models:
            self.own_models = models
            self._file_edited = True
            self._file_settled = False

    async def check(self, models: Models) -> None:
        """Raises SetupError for models that this router could not serve."""
        for model in models:
            self._policies.load(model.policy or DEFAULT_POLICY)
        await self._runner.pools.prepare(pool for model in models for pool in pools_of(model))

    async def change(
        self, step: Step, *, revises: bool = False, dry_run: bool = False, must_last: bool = True
    ) -> tuple[State, State]:
        """Makes an operator's change to the latest state, and reconciles the fleet. Returns it before and after."""
        states: list[State] = []

        def noted(state: State) -> State:
            states[:] = state, step(state)
            return state if dry_run else states[1]

        async with self._lock:
            try:
                await self._store.refresh()
                if revises:
                    await self._submit_file()
                    await self._reconcile()
                await self._store.change(noted, must_last=must_last)
            except REDIS_FAULTS as error:
                message = f"routers share this through Redis, which fails now: {describe(error)}"
                raise RequestError(message, status=503, code="redis_unavailable") from None
            self._operator_acted |= revises and not dry_run
            await self._reconcile()
        return states[0], states[1]

    async def catch_up(self) -> None:
        """So that a read shows what another router has just changed."""
        with contextlib.suppress(*REDIS_FAULTS):
            if not self.problem:
                await self._store.refresh()

    @property
    def state(self) -> State:
        return self._store.state

    def latest(self) -> Revision:
        return self.state.rollout.target if self.has_file and self.state.rollout else self._stable(self.state)

    def require_file(self) -> None:
        if not self.has_file:
            raise RequestError("this router has no fleet file: start it with --config FILE", status=409)

    def report(self) -> dict[str, Any]:
        """The controller's part of `GET /rollout`. It shows a step only once this router's requests follow it."""
        state = self._reconciled or self._store.state
        stable = self._stable(state)
        state = state if self.has_file else State(drained=state.drained)
        rollout = state.rollout
        models = self._model_reports(rollout) if rollout else []
        slowest = min(models, key=lambda each: each["percent"], default={})
        return {
            "revision": stable.number if self.has_file else None,
            "state": "running" if rollout else latest_outcome(state.history),
            "target": rollout.target.number if rollout else None,
            **{name: slowest.get(name) for name in ("step", "percent", "message", "gates")},
            "models": models,
            "leader": self._leader if rollout else None,
            "router": self._replicas.id,
            "history": state.history,
            "drained": state.drained,
            "file_differs": self.has_file and digest(self.own_models) != digest(stable.models),
            "redis_problem": self.problem,
        }

    def _model_reports(self, rollout: Rollout) -> list[dict[str, Any]]:
        reports = []
        moving = rollout.moving
        for model in rollout.target.models:
            progress = moving.get(model.name)
            if progress is None:
                continue
            verdict = self._verdicts.get(model.name) or Verdict("wait", "starting")
            report = {
                "model": model.name,
                "revision": progress.revision,
                "paused": progress.paused,
                "step": progress.step,
                "steps": rollout.rules(model).steps,
                "percent": rollout.percent(model),
                "message": PAUSED if progress.paused else verdict.message,
                "samples": verdict.samples,
                "gates": verdict.gates,
            }
            reports.append(report)
        return reports

    def _stable(self, state: State) -> Revision:
        if not self.has_file:
            return Revision(0, listed_models(state, self.own_models))
        return state.stable or Revision(0, self.own_models)

    async def _submit_file(self) -> None:
        """Starts a revision from the fleet file, if that is new. It waits for the rollouts that it would change.

        A router that joins others with an older file adopts the running revision. An older file counts as new only if
        it was edited while this router ran, or once this router is sure that it is alone.
        """

        def submit(state: State) -> State:
            own = digest(self.own_models)
            is_alone = False if self._operator_acted else self._replicas.is_alone
            is_older = own in state.file_digests[:-1] and own != state.file_digests[-1]
            if is_older and not self._file_edited and is_alone is None:
                return state
            known = state.file_digests[-1:] if self._file_edited or is_alone else state.file_digests
            must_wait = bool(changes.blocked_models(state, self.own_models))
            self._file_settled = own in known or not must_wait
            if own in known or must_wait:
                return state
            return replace(changes.start(state, self.own_models, "file", time.time()), file_path=self._file_path)

        if not self._file_settled:
            try:
                await self._store.change(submit)
            except REDIS_FAULTS:
                self._file_settled = False
                raise

    async def _reconcile(self) -> None:
        """Configures the fleet's models, pools, traffic split and drains from the stored state."""
        state = self._store.state
        if state is self._reconciled:
            return
        if self.has_file and self._reconciled:
            for entry in state.history:
                if entry not in self._reconciled.history:
                    _log_entry(entry)
        rollout = state.rollout if self.has_file else None
        plans = model_plans(self._stable(state), rollout, state.history, self._started_at, time.time())
        for plan in plans:
            try:
                self._policies.load(plan.spec.policy or DEFAULT_POLICY)
            except SetupError as error:  # another router has accepted it
                log.error("the model %s is placed by %s here: %s", plan.spec.name, DEFAULT_POLICY, error)
        self._fleet.set_weights(state.weights)
        await self._runner.configure(plans, set(state.drained))
        self._reconciled = state
        moving = rollout.moving if rollout else {}
        self._verdicts = {name: verdict for name, verdict in self._verdicts.items() if name in moving}

    async def _advance_if_leader(self) -> None:
        """Every router publishes its canary metrics and judges the gates. Only the leader acts on the verdicts."""
        state = self._store.state
        if not (state.rollout and self.has_file):
            return
        own = own_report(state.rollout, self._fleet, time.time())
        reports = await self._canary_reports.exchange(self._replicas.id, own)
        live = [router_id for router_id, report in reports.items() if time.time() - report.at < CANARY_LAPSE_S]
        self._leader = min(live, default=None)  # None if this router stalled, so that even its own report is old
        for model, verdict in self._judge(state.rollout, list(reports.values())):
            may_act = verdict.action == "roll_back" or not state.rollout.progress[model.name].paused
            if self._leader == self._replicas.id and verdict.action != "wait" and may_act:
                await self._store.change(partial(_act_on, judged=state, model=model, verdict=verdict))
                return

    async def _roll_back_if_failing(self) -> None:
        """While Redis fails, no rollout advances. But each router rolls one back that fails on its own metrics."""
        state = self._store.state
        if not (state.rollout and self.has_file):
            return
        for model, verdict in self._judge(state.rollout, [own_report(state.rollout, self._fleet, time.time())]):
            if verdict.action == "roll_back":
                await self._store.change_alone(_act_on(state, state, model, verdict))
                return

    def _judge(self, rollout: Rollout, reports: list[CanaryReport]) -> list[tuple[ModelSpec, Verdict]]:
        """Also keeps the verdicts, for `report`."""
        verdicts = judge_models(rollout, self._fleet, reports, time.time())
        for model, verdict in verdicts:
            self._verdicts[model.name] = verdict
        return verdicts


def latest_outcome(history: Sequence[Entry]) -> str:
    entry = last_applied(history)
    return entry.outcome if entry else "complete"


def _log_entry(entry: Entry) -> None:
    level = logging.WARNING if entry.reason else logging.INFO
    outcome = entry.outcome.replace("_", " ")
    log.log(level, "revision %d is %s: %s", entry.revision, outcome, entry.reason or entry.origin)


def _act_on(state: State, judged: State, model: ModelSpec, verdict: Verdict) -> State:
    """Does nothing if the state has changed since `judged`, since the verdict may no longer hold."""
    if state is not judged:
        return state
    if verdict.action == "roll_back":
        return changes.stop(state, [model.name], f"{model.name}: {verdict.message}", time.time())
    return changes.advance(state, model, time.time(), to_end=verdict.action == "finish")
