"""Keeps the fleet at the shared revision, and leads a rollout when it is this router's turn.

The live router with the lowest id leads. Two that both believe so do no harm: only one can make each change.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from worker.protocol.errors import RequestError, SetupError
from worker.protocol.redis_link import REDIS_FAULTS

from ..config.schema import ModelSpec
from ..fleet.control import describe
from ..fleet.fleet import Fleet
from ..fleet.route import Stage
from ..placement.replicas import Replicas
from . import state as states
from .gates import Tally, Verdict, judge, total
from .legs import legs, pools_of
from .plan import changes
from .state import Models, Revision, State
from .store import Evidence, RolloutStore, Witness

log = logging.getLogger("warmroute.rollout")

INTERVAL_S = 0.25
WITNESS_LAPSE_S = 3.0


class Controller:
    """Without a fleet file it has one fixed model, and only drains workers."""

    def __init__(
        self, fleet: Fleet, store: RolloutStore, replicas: Replicas, models: Models, file_path: str | None
    ) -> None:
        """`file_path` is a digest of the fleet file's path, if `models` come from one."""
        from_file = file_path is not None
        self._file_path = file_path
        self._alias_key = secrets.token_hex(16)  # until the fleet has one
        self._needs_alias_key = False
        self._started_at = time.time()
        self.problem: str | None = None
        self._fleet = fleet
        self._store = store
        self._replicas = replicas
        self._from_file = from_file
        self._file = models
        self._file_edited = False  # while this router ran, and no rollout has started from that yet
        self._file_settled = not from_file
        self._shown: State | None = None
        self._verdicts: dict[str, Verdict] = {}
        self._leader: str | None = None
        self._spokes: dict[str, Witness] = {}  # what this router's other processes have seen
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
                if self._needs_alias_key and self._store.state.alias_key is None:
                    await self._store.change(self._with_alias_key)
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

    def alias_key(self) -> str:
        """The key of the names by which tenants know workers."""
        return self._store.state.alias_key or self._alias_key

    def share_alias_key(self) -> None:
        """From the next tick on, the fleet's routers agree on one."""
        self._needs_alias_key = True

    def file_changed(self, models: Models) -> None:
        if models != self._file:
            self._file, self._file_edited, self._file_settled = models, True, False

    def note_spoke(self, spoke_id: str, witness: Witness) -> None:
        self._spokes = {name: each for name, each in self._spokes.items() if each.revision >= witness.revision}
        self._spokes[spoke_id] = witness

    async def check(self, models: Models) -> None:
        """Raises SetupError for models that this router could not serve."""
        await self._fleet.pools.prepare(pool for model in models for pool in pools_of(model))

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
            known = state.file_digests[-1:] if self._file_edited or self._replicas.routers == 1 else state.file_digests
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

    def _with_alias_key(self, state: State) -> State:
        return replace(state, alias_key=state.alias_key or self._alias_key)

    async def _show(self) -> None:
        """Makes the fleet what the state says."""
        state = self._store.state
        if state is self._shown:
            return
        if self._from_file and self._shown and state.history and state.history[-1:] != self._shown.history[-1:]:
            entry = state.history[-1]
            words = f"revision {entry.revision} is {entry.outcome.replace('_', ' ')}"
            log.log(logging.WARNING if entry.reason else logging.INFO, "%s", f"{words}: {entry.reason or entry.origin}")
        await self._fleet.configure(self._stages(state), set(state.drained))
        self._shown, self._verdicts = state, self._verdicts if state.rollout else {}

    def _stages(self, state: State) -> list[Stage]:
        stable, rollout = (self._stable(), state.rollout) if self._from_file else (Revision(0, self._file), None)
        stages = {model.name: Stage(model, legs(None, model), self._pin_ends(stable)) for model in stable.models}
        if rollout is None:
            return list(stages.values())
        pin_ends = self._pin_ends(rollout.target)
        for model in rollout.target.models:
            stage = stages[model.name] = Stage(model, legs(stable.model(model.name), model), pin_ends)
            if progress := rollout.progress.get(model.name):
                stage.percent, stage.step = rollout.percent(model), (rollout.target.number, progress.step)
                stage.forcing_in_s = progress.since + rollout.rules(model).step_s / 2 - time.time()
        return list(stages.values())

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
        witnesses = await self._store.witnesses(self._replicas.id, self._witness())
        live = [name for name, each in witnesses.items() if time.time() - each.at < WITNESS_LAPSE_S]
        self._leader = min(live, default=None)  # none, if this router stood still while it asked
        for model, verdict in self._judge(list(witnesses.values())):
            if self._leader == self._replicas.id and verdict.action != "wait":
                await self._store.change(partial(_obey, judged=state, model=model, verdict=verdict))
                return

    async def _guard_alone(self) -> None:
        """Without Redis a rollout stands still, but a failing one is still stopped."""
        state = self._store.state
        for model, verdict in self._judge([self._witness()]) if state.rollout and self._from_file else ():
            if verdict.action == "roll_back":
                await self._store.change_alone(_obey(state, state, model, verdict))
                return

    def _witness(self) -> Witness:
        rollout = self._store.state.rollout
        assert rollout is not None
        routes = [route for name in rollout.progress if (route := self._fleet.routes.get(name))]
        seen = [route for route in routes if route.stage.step and route.stage.step[0] == rollout.target.number]
        models = {route.name: Evidence(route.stage.step[1], route.new, route.old) for route in seen if route.stage.step}
        for witness in self._spokes.values():
            for name in witness.models.keys() & models.keys() if witness.revision == rollout.target.number else ():
                ours, theirs = models[name], witness.models[name]
                new = total((ours.new, theirs.new)) if theirs.step == ours.step else ours.new
                models[name] = Evidence(ours.step, new, total((ours.old, theirs.old)))
        return Witness(rollout.target.number, time.time(), models)

    def _judge(self, witnesses: list[Witness]) -> list[tuple[ModelSpec, Verdict]]:
        rollout, found = self._store.state.rollout, []
        for model in rollout.target.models if rollout else ():
            route = self._fleet.routes.get(model.name)
            if not (rollout and route and (progress := rollout.progress.get(model.name))) or model.name in rollout.done:
                continue
            seen = [each.models[model.name] for each in witnesses if model.name in each.models]
            new = total(each.new for each in seen if each.step == progress.step)
            rules, old = rollout.rules(model), total(each.old for each in seen)
            new.faults += route.flaws()
            if not rollout.gated:
                new = Tally(samples=rules.gates.min_samples)
            verdict = self._verdicts[model.name] = judge(rules, progress, route.readiness(), new, old, time.time())
            found.append((model, verdict))
        return found


def _obey(state: State, judged: State, model: ModelSpec, verdict: Verdict) -> State:
    if state is not judged:
        return state
    if verdict.action == "roll_back":
        return states.roll_back(state, f"{model.name}: {verdict.message}", time.time())
    return states.advance(state, model, time.time(), to_end=verdict.action == "finish")
