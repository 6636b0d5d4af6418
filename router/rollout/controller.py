"""Keeps the fleet at the shared revision, and leads a rollout when it is this router's turn.

The live router with the lowest id leads. Two that both believe so do no harm: only one can make each change.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from worker.net.redis_link import REDIS_FAULTS
from worker.protocol.errors import RequestError, SetupError

from ..config.policy_loading import PolicyLoader
from ..config.policy_names import DEFAULT_POLICY
from ..config.schema import ModelSpec
from ..fleet.control import describe
from ..fleet.route import ModelPlan
from ..fleet.runner import FleetRunner
from ..fleet.transitions import pools_of, transitions
from ..replication import revisions as states
from ..replication.canary_reports import CanaryReport, CanaryReports, CanaryStep
from ..replication.revision_store import RolloutStore
from ..replication.revisions import Models, Revision, State
from ..scheduling.canary import CanaryMetrics, total
from ..scheduling.replicas import Replicas
from .gates import Verdict, judge
from .plan import changes

log = logging.getLogger("warmroute.rollout")

INTERVAL_S = 0.25
CANARY_LAPSE_S = 3.0


class Controller:
    """Without a fleet file it has one fixed model, and only drains workers."""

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
        from_file = file_path is not None
        self._file_path = file_path
        self._started_at = time.time()
        self.problem: str | None = None
        self._runner = runner
        self._fleet = runner.fleet
        self._policies = policies
        self._store = store
        self._canary_reports = canary_reports
        self._replicas = replicas
        self._from_file = from_file
        self._file = models
        self._file_edited = False  # while this router ran, and no rollout has started from that yet
        self._file_settled = not from_file
        self._shown: State | None = None
        self._verdicts: dict[str, Verdict] = {}
        self._leader: str | None = None
        self._lock = asyncio.Lock()

    async def start(self) -> None:
        await self.check(self._file)
        with contextlib.suppress(*REDIS_FAULTS):
            await self._store.refresh()
        await self._show()

    async def run(self) -> None:
        while True:
            await self.tick()
            await asyncio.sleep(INTERVAL_S)

    async def tick(self) -> None:
        async with self._lock:
            try:
                await self._store.refresh()
                await self._submit_file()
                await self._show()
                await self._lead()
                self.problem = None
            except REDIS_FAULTS as error:
                if not self.problem and self._from_file:
                    log.warning("revisions cannot change while Redis fails: %s", describe(error))
                self.problem = describe(error)
                await self._show()  # a state may have been read before the fault
                await self._guard_alone()
            await self._show()

    def file_changed(self, models: Models) -> None:
        if models != self._file:
            self._file, self._file_edited, self._file_settled = models, True, False

    async def check(self, models: Models) -> None:
        """Raises SetupError for models that this router could not serve."""
        for model in models:
            self._policies.load(model.policy or DEFAULT_POLICY)
        await self._runner.pools.prepare(pool for model in models for pool in pools_of(model))

    def plan(self, models: Models) -> dict[str, Any]:
        stable, rollout = self._stable(), self._store.state.rollout
        running = rollout.target.number if rollout else None
        return {"revision": stable.number, "changes": changes(stable.models, models), "running": running}

    async def apply(self, models: Models) -> dict[str, Any]:
        try:
            await self.check(models)
        except SetupError as error:
            raise RequestError(str(error)) from None
        async with self._changing(revisions=True) as change:
            before, lines = self._store.state.history[-1:], self.plan(models)["changes"]
            await change(partial(states.start, models=models, origin="apply", now=time.time()))
        return self.report() | {"started": self._store.state.history[-1:] != before, "changes": lines}

    async def roll_back(self) -> dict[str, Any]:
        async with self._changing(revisions=True) as change:
            await change(partial(states.roll_back, reason=states.BY_OPERATOR, now=time.time()))
        return self.report()

    async def drain(self, worker: str, drained: bool) -> list[str]:
        """`worker` is an id or a URL. An engine's own id stands for all its ranks."""
        ids = [member.view.id for member in self._fleet.members.values() if member.is_called(worker)]
        if not ids and (drained or worker not in self._store.state.drained):
            raise RequestError(f"no worker has the id or URL {worker!r}: see /workers", status=404, param="worker")
        async with self._changing(revisions=False) as change:
            await change(partial(states.set_drained, worker_ids=ids or [worker], drained=drained))
        return ids or [worker]

    def report(self) -> dict[str, Any]:
        state = self._store.state if self._from_file else State(drained=self._store.state.drained)
        rollout, models = state.rollout, []
        for model in rollout.target.models if rollout else ():
            if rollout and (progress := rollout.progress.get(model.name)):
                verdict = self._verdicts.get(model.name) or Verdict("wait", "starting")
                steps = {"step": progress.step, "steps": rollout.rules(model).steps, "percent": rollout.percent(model)}
                message = "complete" if model.name in rollout.done else verdict.message
                models.append({"model": model.name, **steps, **asdict(verdict), "message": message})
                del models[-1]["action"]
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
            "file_differs": self._from_file and states.digest(self._file) != states.digest(self._stable().models),
            "redis_problem": self.problem,
        }

    def _stable(self) -> Revision:
        if not self._from_file:
            raise RequestError("this router has no fleet file: start it with --config FILE", status=409)
        return self._store.state.stable or Revision(0, self._file)

    @contextlib.asynccontextmanager
    async def _changing(self, revisions: bool) -> AsyncIterator[Callable[[Callable[[State], State]], Any]]:
        async with self._lock:
            try:
                await self._store.refresh()
                if revisions:
                    self._stable()
                    await self._submit_file()
                yield partial(self._store.change, must_last=True)
            except REDIS_FAULTS as error:
                message = f"routers share this through Redis, which fails now: {describe(error)}"
                raise RequestError(message, status=503, code="redis_unavailable") from None
            await self._show()

    async def _submit_file(self) -> None:
        """The later change wins. A router that starts with a file that others have left behind changes nothing."""

        def submit(state: State) -> State:
            digest = states.digest(self._file)
            known = state.file_digests[-1:] if self._file_edited or len(self._replicas) == 1 else state.file_digests
            self._file_settled = digest in known or not state.rollout
            if digest in known or state.rollout:
                return state
            return replace(states.start(state, self._file, "file", time.time()), file_path=self._file_path)

        if not self._file_settled:
            try:
                await self._store.change(submit)
            except REDIS_FAULTS:
                self._file_settled = False
                raise

    async def _show(self) -> None:
        """Makes the fleet what the state says."""
        state = self._store.state
        if state is self._shown:
            return
        if self._from_file and self._shown and state.history and state.history[-1:] != self._shown.history[-1:]:
            entry = state.history[-1]
            words = f"revision {entry.revision} is {entry.outcome.replace('_', ' ')}"
            log.log(logging.WARNING if entry.reason else logging.INFO, "%s", f"{words}: {entry.reason or entry.origin}")
        plans = self._plans(state)
        for plan in plans:
            try:
                self._policies.load(plan.spec.policy or DEFAULT_POLICY)
            except SetupError as error:  # another router has accepted it
                log.error("the model %s is placed by %s here: %s", plan.spec.name, DEFAULT_POLICY, error)
        await self._runner.configure(plans, set(state.drained))
        self._shown, self._verdicts = state, self._verdicts if state.rollout else {}

    def _plans(self, state: State) -> list[ModelPlan]:
        stable, rollout = (self._stable(), state.rollout) if self._from_file else (Revision(0, self._file), None)
        plans = {
            model.name: ModelPlan(model, transitions(None, model), self._pin_ends(stable)) for model in stable.models
        }
        if rollout is None:
            return list(plans.values())
        pin_ends = self._pin_ends(rollout.target)
        for model in rollout.target.models:
            plan = plans[model.name] = ModelPlan(model, transitions(stable.model(model.name), model), pin_ends)
            if progress := rollout.progress.get(model.name):
                plan.percent, plan.step = rollout.percent(model), (rollout.target.number, progress.step)
                plan.forcing_in_s = progress.since + rollout.rules(model).step_s / 2 - time.time()
        return list(plans.values())

    def _pin_ends(self, revision: Revision) -> dict[str, float]:
        began_at = {entry.revision: entry.started_at for entry in self._store.state.history}
        otherwise = began_at.get(revision.number, self._started_at)
        pins = [pin for model in revision.models for pin in model.pins]
        pinned_at = dict(revision.pinned_at)
        return {pin.name: pinned_at.get(pin.name, otherwise) + pin.ttl_s for pin in pins if pin.ttl_s}

    async def _lead(self) -> None:
        state = self._store.state
        if not (state.rollout and self._from_file):
            return
        canaries = await self._canary_reports.exchange(self._replicas.id, self._canary())
        live = [name for name, each in canaries.items() if time.time() - each.at < CANARY_LAPSE_S]
        self._leader = min(live, default=None)  # none, if this router stood still while it asked
        for model, verdict in self._judge(list(canaries.values())):
            if self._leader == self._replicas.id and verdict.action != "wait":
                await self._store.change(partial(_obey, judged=state, model=model, verdict=verdict))
                return

    async def _guard_alone(self) -> None:
        """Without Redis a rollout stands still, but a failing one is still stopped."""
        state = self._store.state
        for model, verdict in self._judge([self._canary()]) if state.rollout and self._from_file else ():
            if verdict.action == "roll_back":
                await self._store.change_alone(_obey(state, state, model, verdict))
                return

    def _canary(self) -> CanaryReport:
        rollout = self._store.state.rollout
        assert rollout is not None
        routes = [route for name in rollout.progress if (route := self._fleet.routes.get(name))]
        seen = [route for route in routes if route.plan.step and route.plan.step[0] == rollout.target.number]
        models = {route.name: CanaryStep(route.plan.step[1], route.new, route.old) for route in seen if route.plan.step}
        return CanaryReport(rollout.target.number, time.time(), models)

    def _judge(self, canaries: list[CanaryReport]) -> list[tuple[ModelSpec, Verdict]]:
        rollout, found = self._store.state.rollout, []
        for model in rollout.target.models if rollout else ():
            route = self._fleet.routes.get(model.name)
            if not (rollout and route and (progress := rollout.progress.get(model.name))) or model.name in rollout.done:
                continue
            seen = [each.models[model.name] for each in canaries if model.name in each.models]
            new = total(each.new for each in seen if each.step == progress.step)
            rules, old = rollout.rules(model), total(each.old for each in seen)
            new.faults += route.fatal_errors()
            if not rollout.gated:
                new = CanaryMetrics(samples=rules.gates.min_samples)
            verdict = self._verdicts[model.name] = judge(rules, progress, route.readiness(), new, old, time.time())
            found.append((model, verdict))
        return found


def _obey(state: State, judged: State, model: ModelSpec, verdict: Verdict) -> State:
    if state is not judged:
        return state
    if verdict.action == "roll_back":
        return states.roll_back(state, f"{model.name}: {verdict.message}", time.time())
    return states.advance(state, model, time.time(), to_end=verdict.action == "finish")
