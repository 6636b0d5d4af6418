"""Reconciles this router's fleet with the shared revision, and advances a rollout if this router is the leader.

The live router with the lowest id is the leader. Two leaders do no harm, since each change is a compare-and-set.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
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
from ..replication import revisions as states
from ..replication.canary_reports import CanaryReport, CanaryReports
from ..replication.revision_store import RolloutStore
from ..replication.revisions import Entry, Models, Revision, Rollout, State
from ..scheduling.replicas import Replicas
from .canary_analysis import judge_models, own_report
from .gates import Verdict
from .model_plans import model_plans
from .plan import changes

log = logging.getLogger("warmroute.rollout")

INTERVAL_S = 0.25
CANARY_LAPSE_S = 3.0  # a router whose canary report is older than this cannot be the leader


class Controller:
    """The control loop behind the fleet file, `apply`, `rollback` and `drain`.

    Without a fleet file it has one fixed model, and only drains workers.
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
        self._from_file = file_path is not None
        self._file_models = models
        self._file_edited = False  # whether the file has changed since this router started
        self._operator_acted = False  # whether this router has taken an `apply` or a `rollback` since it started
        self._file_settled = not self._from_file  # false while the file may still have to start a revision
        self._reconciled: State | None = None  # the state that the fleet was last configured from
        self._verdicts: dict[str, Verdict] = {}
        self._leader: str | None = None
        self._lock = asyncio.Lock()

    async def start(self) -> None:
        await self.check(self._file_models)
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
                if not self.problem and self._from_file:
                    log.warning("revisions cannot change while Redis fails: %s", describe(error))
                self.problem = describe(error)
                await self._reconcile()  # a state may have been read before the fault
                await self._roll_back_if_failing()
            await self._reconcile()

    def file_changed(self, models: Models) -> None:
        if models != self._file_models:
            self._file_models = models
            self._file_edited = True
            self._file_settled = False

    async def check(self, models: Models) -> None:
        """Raises SetupError for models that this router could not serve."""
        for model in models:
            self._policies.load(model.policy or DEFAULT_POLICY)
        await self._runner.pools.prepare(pool for model in models for pool in pools_of(model))

    def plan(self, models: Models) -> dict[str, Any]:
        stable = self._stable()
        rollout = self._store.state.rollout
        running = rollout.target.number if rollout else None
        return {"revision": stable.number, "changes": changes(stable.models, models), "running": running}

    async def apply(self, models: Models) -> dict[str, Any]:
        try:
            await self.check(models)
        except SetupError as error:
            raise RequestError(str(error)) from None
        async with self._changing(revisions=True):
            last_entry = self._store.state.history[-1:]
            lines = self.plan(models)["changes"]
            start = partial(states.start, models=models, origin="apply", now=time.time())
            await self._store.change(start, must_last=True)
        return self.report() | {"started": self._store.state.history[-1:] != last_entry, "changes": lines}

    async def roll_back(self) -> dict[str, Any]:
        async with self._changing(revisions=True):
            roll_back = partial(states.roll_back, reason=states.BY_OPERATOR, now=time.time())
            await self._store.change(roll_back, must_last=True)
        return self.report()

    async def drain(self, worker: str, drained: bool) -> list[str]:
        """`worker` is an id or a URL. An engine's own id stands for all its ranks."""
        members = [member for member in self._fleet.members.values() if member.is_called(worker)]
        ids = [member.view.id for member in members]
        if not ids and (drained or worker not in self._store.state.drained):
            raise RequestError(f"no worker has the id or URL {worker!r}: see /workers", status=404, param="worker")
        ids = ids or [worker]  # a drained worker that has left the fleet can still be undrained
        changed = ids if drained else [*ids, *(each for member in members for each in member.naming.ids)]
        async with self._changing(revisions=False):
            await self._store.change(partial(states.set_drained, worker_ids=changed, drained=drained), must_last=True)
        return ids

    def report(self) -> dict[str, Any]:
        """The controller's part of `GET /rollout`."""
        state = self._store.state if self._from_file else State(drained=self._store.state.drained)
        rollout = state.rollout
        models = self._model_reports(rollout) if rollout else []
        slowest = min(models, key=lambda each: each["percent"], default={})
        return {
            "revision": self._stable().number if self._from_file else None,
            "state": state.history[-1].outcome if state.history else "complete",
            "target": rollout.target.number if rollout else None,
            **{name: slowest.get(name) for name in ("step", "percent", "message", "gates")},
            "models": models,
            "leader": self._leader if rollout else None,
            "router": self._replicas.id,
            "history": state.history,
            "drained": state.drained,
            "file_differs": self._from_file
            and states.digest(self._file_models) != states.digest(self._stable().models),
            "redis_problem": self.problem,
        }

    def _model_reports(self, rollout: Rollout) -> list[dict[str, Any]]:
        reports = []
        for model in rollout.target.models:
            progress = rollout.progress.get(model.name)
            if progress is None:
                continue
            verdict = self._verdicts.get(model.name) or Verdict("wait", "starting")
            report = {
                "model": model.name,
                "step": progress.step,
                "steps": rollout.rules(model).steps,
                "percent": rollout.percent(model),
                "message": "complete" if model.name in rollout.done else verdict.message,
                "samples": verdict.samples,
                "gates": verdict.gates,
            }
            reports.append(report)
        return reports

    def _stable(self) -> Revision:
        """Raises RequestError without a fleet file."""
        if not self._from_file:
            raise RequestError("this router has no fleet file: start it with --config FILE", status=409)
        return self._store.state.stable or Revision(0, self._file_models)

    @contextlib.asynccontextmanager
    async def _changing(self, revisions: bool) -> AsyncIterator[None]:
        """Wraps an operator's change: reads the latest state before it, and reconciles the fleet after it."""
        async with self._lock:
            try:
                await self._store.refresh()
                if revisions:
                    self._stable()
                    await self._submit_file()
                yield
                if revisions:
                    self._operator_acted = True
            except REDIS_FAULTS as error:
                message = f"routers share this through Redis, which fails now: {describe(error)}"
                raise RequestError(message, status=503, code="redis_unavailable") from None
            await self._reconcile()

    async def _submit_file(self) -> None:
        """Starts a revision from the fleet file, if that is new. During a rollout, it waits for the end.

        A router that joins others with an older file adopts the running revision. An older file counts as new only if
        it was edited while this router ran, or once this router is sure that it is alone.
        """

        def submit(state: State) -> State:
            digest = states.digest(self._file_models)
            is_alone = False if self._operator_acted else self._replicas.is_alone
            is_older = digest in state.file_digests[:-1] and digest != state.file_digests[-1]
            if is_older and not self._file_edited and is_alone is None:
                return state
            known = state.file_digests[-1:] if self._file_edited or is_alone else state.file_digests
            self._file_settled = digest in known or not state.rollout
            if digest in known or state.rollout:
                return state
            return replace(states.start(state, self._file_models, "file", time.time()), file_path=self._file_path)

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
        if self._from_file:
            if self._reconciled and state.history and state.history[-1:] != self._reconciled.history[-1:]:
                _log_entry(state.history[-1])
            stable = self._stable()
            rollout = state.rollout
        else:
            stable = Revision(0, self._file_models)
            rollout = None
        plans = model_plans(stable, rollout, state.history, self._started_at, time.time())
        for plan in plans:
            try:
                self._policies.load(plan.spec.policy or DEFAULT_POLICY)
            except SetupError as error:  # another router has accepted it
                log.error("the model %s is placed by %s here: %s", plan.spec.name, DEFAULT_POLICY, error)
        await self._runner.configure(plans, set(state.drained))
        self._reconciled = state
        if not state.rollout:
            self._verdicts = {}

    async def _advance_if_leader(self) -> None:
        """Every router publishes its canary metrics and judges the gates. Only the leader acts on the verdicts."""
        state = self._store.state
        if not (state.rollout and self._from_file):
            return
        own = own_report(state.rollout, self._fleet, time.time())
        reports = await self._canary_reports.exchange(self._replicas.id, own)
        live = [router_id for router_id, report in reports.items() if time.time() - report.at < CANARY_LAPSE_S]
        self._leader = min(live, default=None)  # None if this router stalled, so that even its own report is old
        for model, verdict in self._judge(state.rollout, list(reports.values())):
            if self._leader == self._replicas.id and verdict.action != "wait":
                await self._store.change(partial(_act_on, judged=state, model=model, verdict=verdict))
                return

    async def _roll_back_if_failing(self) -> None:
        """While Redis fails, no rollout advances. But each router rolls one back that fails on its own metrics."""
        state = self._store.state
        if not (state.rollout and self._from_file):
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


def _log_entry(entry: Entry) -> None:
    level = logging.WARNING if entry.reason else logging.INFO
    outcome = entry.outcome.replace("_", " ")
    log.log(level, "revision %d is %s: %s", entry.revision, outcome, entry.reason or entry.origin)


def _act_on(state: State, judged: State, model: ModelSpec, verdict: Verdict) -> State:
    """Does nothing if the state has changed since `judged`, since the verdict may no longer hold."""
    if state is not judged:
        return state
    if verdict.action == "roll_back":
        return states.roll_back(state, f"{model.name}: {verdict.message}", time.time())
    return states.advance(state, model, time.time(), to_end=verdict.action == "finish")
