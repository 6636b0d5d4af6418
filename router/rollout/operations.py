"""What an operator can do to a running fleet. Each operation is one change of the shared state."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from worker.net.http import normalize_url
from worker.protocol.errors import RequestError, SetupError

from ..config.hidden_secrets import with_secrets_of, without_secrets
from ..config.schema import ModelSpec
from ..fleet.fleet import Fleet
from ..replication.revisions import BY_OPERATOR, Models, State
from . import changes
from .controller import Controller
from .plan import describe_changes, dropped_models
from .worker_lists import listed_models, with_list, with_worker, without_worker


class Operations:
    """Each method raises RequestError, with nothing changed, or returns the reply of its route."""

    def __init__(self, controller: Controller, fleet: Fleet) -> None:
        self._controller = controller
        self._fleet = fleet

    def spec(self, number: int | None) -> dict[str, Any]:
        """The latest revision, or the one of that number."""
        controller = self._controller
        if number is not None:
            controller.require_file()
            revision = changes.kept_revision(controller.state, number, "revision")
        else:
            revision = controller.latest()
        return {
            "revision": revision.number if controller.has_file else None,
            "models": without_secrets(revision.models),
        }

    def history(self) -> list[dict[str, Any]]:
        """`changes` is None for a revision that is no longer kept, or whose base is not."""
        self._controller.require_file()
        state = self._controller.state
        described = []
        for entry in state.history:
            revision, base = state.revision(entry.revision), state.revision(entry.base)
            lines = None
            if revision and (base or entry.revision == 1):
                before = base.models if base else ()
                lines = describe_changes(before, revision.models, with_steps=entry.origin != "rollback")
            fields = {name: getattr(entry, name) for name in entry.__struct_fields__}
            described.append(fields | {"kept": revision is not None, "changes": lines})
        return described

    def plan(self, models: Models) -> dict[str, Any]:
        self._controller.require_file()
        state, latest = self._controller.state, self._controller.latest()
        models = with_secrets_of(latest.models, models)
        blocked = changes.blocked_models(state, models)
        return {
            "revision": latest.number,
            "changes": describe_changes(latest.models, models),
            "dropped": dropped_models(latest.models, models),
            "running": state.rollout.moving[blocked[0]].revision if state.rollout and blocked else None,
        }

    async def apply(self, models: Models, if_revision: int | None) -> dict[str, Any]:
        self._controller.require_file()
        models = with_secrets_of(self._controller.latest().models, models)
        try:
            await self._controller.check(models)
        except SetupError as error:
            raise RequestError(str(error)) from None

        def step(state: State) -> State:
            changes.check_revision(state, if_revision)
            return changes.start(state, models, "apply", time.time())

        return await self._revise(step)

    async def roll_back(self, to: int | None, model: str | None, dry_run: bool) -> dict[str, Any]:
        if to is not None and model is not None:
            raise RequestError("give `to` or `model`: a revision is returned to as a whole", param="model")

        def step(state: State) -> State:
            if to is not None:
                return changes.roll_back_to(state, to, time.time())
            if model is None:
                return changes.roll_back(state, time.time())
            name = self._named_model(state, model).name
            progress = state.rollout.moving.get(name) if state.rollout else None
            return changes.stop(state, [name], BY_OPERATOR, time.time()) if progress and progress.gated else state

        return await self._revise(step, dry_run)

    async def promote(self, name: str | None, full: bool) -> dict[str, Any]:
        """It overrules the gates, but never gives the new pools more than their ready workers can carry."""

        def step(state: State) -> State:
            model = self._moving_model(state, name)
            assert state.rollout is not None
            steps = state.rollout.rules(model).steps
            percent = 100 if full else steps[min(state.rollout.progress[model.name].step, len(steps) - 1)]
            route = self._fleet.routes[model.name]
            readiness = route.readiness() if route.plan.step else None
            if readiness is None or readiness.bearable_percent < percent - 1e-6:
                counts = f"{readiness.ready} of {readiness.wanted}" if readiness else "none"
                message = f"{counts} of the new workers of {model.name} are ready, too few for {percent:g}%"
                raise RequestError(message, status=409, code="workers_not_ready")
            return changes.advance(state, model, time.time(), to_end=full)

        return await self._revise(step)

    async def set_paused(self, name: str | None, paused: bool) -> dict[str, Any]:
        return await self._revise(
            lambda state: changes.set_paused(state, self._moving_model(state, name).name, paused, time.time())
        )

    async def add_worker(self, url: str, model: str | None, pool: str | None) -> dict[str, Any]:
        try:
            url = normalize_url(url)
        except SetupError as error:
            raise RequestError(f"`url`: {error}", param="url") from None
        return {"url": url} | await self._edit_workers(lambda models: with_worker(models, url, model, pool))

    async def remove_worker(self, name: str) -> dict[str, Any]:
        """`name` is an id or a URL. Its running requests finish."""
        members = [member for member in self._fleet.members.values() if member.is_called(name)]
        urls = {member.address for member in members}
        if len(urls) > 1:
            raise RequestError(f"{len(urls)} workers are called {name!r}: name one by its URL", status=409, param="id")
        if not urls:  # another router may have added it a moment ago
            with contextlib.suppress(SetupError):
                urls.add(normalize_url(name))
        found_in = members[0].pool.spec if members else None
        return await self._edit_workers(lambda models: without_worker(models, name, urls, found_in))

    async def drain(self, worker: str, drained: bool, is_local: bool = False) -> list[str]:
        """`worker` is an id or a URL. An engine's own id stands for all its ranks."""
        members = [member for member in self._fleet.members.values() if member.is_called(worker)]
        ids = [member.view.id for member in members]
        if not ids and (drained or worker not in (*self._controller.state.drained, *self._fleet.local_drains)):
            raise RequestError(f"no worker has the id or URL {worker!r}: see /workers", status=404, param="worker")
        ids = ids or [worker]  # a drained worker that has left the fleet can still be undrained
        changed = ids if drained else [*ids, *(each for member in members for each in member.naming.ids)]
        if is_local and not drained and set(changed).intersection(self._controller.state.drained):
            raise RequestError(f"{worker!r} is drained on every router, which --local cannot undo", status=409)
        if not is_local:
            try:
                await self._controller.change(partial(changes.set_drained, worker_ids=changed, drained=drained))
            except RequestError as error:
                error.message += "; with --local, a drain holds on this router alone" if drained else ""
                raise
        self._fleet.drain_locally(changed, drained and is_local)
        return ids

    async def _revise(self, step: Callable[[State], State], dry_run: bool = False) -> dict[str, Any]:
        """`started` says whether there is a new revision, and `stopped` lists the rollouts that were ended."""
        self._controller.require_file()
        before, after = await self._controller.change(step, revises=True, dry_run=dry_run)
        old, new = (state.latest.models if state.latest else () for state in (before, after))
        was_running = [entry.revision for entry in before.history if entry.outcome == "running" and not entry.reason]
        return self._controller.report() | {
            "started": bool(after.history) and before.entry(after.history[-1].revision) is None,
            "stopped": [entry.revision for entry in after.history if entry.reason and entry.revision in was_running],
            "changes": describe_changes(
                old, new, with_steps=any(each.origin != "rollback" for each in after.history[-1:])
            ),
            "dropped": dropped_models(old, new),
        }

    async def _edit_workers(self, edit: Callable[[Models], Models]) -> dict[str, Any]:
        controller = self._controller

        def models_of(state: State) -> Models:
            if controller.has_file:
                return state.latest.models if state.latest else controller.own_models
            return listed_models(state, controller.own_models)

        def step(state: State) -> State:
            if controller.has_file:
                return changes.start(state, edit(models_of(state)), "apply", time.time())
            return with_list(state, controller.own_models, edit(models_of(state)))

        before, after = await controller.change(step, revises=controller.has_file)
        number = after.latest.number if controller.has_file and after.latest else None
        return {"revision": number, "changes": describe_changes(models_of(before), models_of(after))}

    def _named_model(self, state: State, name: str) -> ModelSpec:
        models = state.latest.models if state.latest else ()
        for model in models:
            if name in (model.name, *model.aliases):
                return model
        message = f"`model` cannot be {name[:200]!r}: name one of {', '.join(model.name for model in models)}"
        raise RequestError(message, status=404, code="model_not_found", param="model")

    def _moving_model(self, state: State, name: str | None) -> ModelSpec:
        moving = list(state.rollout.moving) if state.rollout else []
        if name is None and len(moving) > 1:
            raise RequestError(f"`model` is missing, and several are rolling out: {', '.join(moving)}", param="model")
        model = (
            self._named_model(state, name if name is not None else moving[0]) if name is not None or moving else None
        )
        if model is None or model.name not in moving:
            message = f"{model.name} is not rolling out" if model else "no model is rolling out"
            raise RequestError(message, status=409, code="no_rollout", param="model")
        return model
