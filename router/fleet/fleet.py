"""Which workers exist, and which of them may take a request. It holds the state; `FleetRunner` keeps it current."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

from worker.protocol.errors import RequestError

from ..config.schema import ANY_MODEL
from ..scheduling.disaggregation import Prefillers
from ..scheduling.placer import Placer
from ..scheduling.shortlist import SMALL_FLEET
from ..scheduling.worker_view import WorkerView
from .catalog import Catalog, catalog_of
from .lifecycle import Event
from .member import Member
from .namesakes import settle_names
from .pool import Pool
from .route import Route
from .token_source import Verdict
from .weights import Weights

log = logging.getLogger("warmroute.fleet")

REGROUP_S = 0.1


class Fleet:
    """The members, grouped by the routes that clients know as models."""

    def __init__(self, placer: Placer) -> None:
        self.members: dict[str, Member] = {}
        self.routes: dict[str, Route] = {}
        self._placer = placer
        self._drained: set[str] = set()
        self.local_drains: set[str] = set()  # which only this process knows of
        self._weights: dict[str, Weights] = {}
        self._routes_of: dict[Member, list[Route]] = {}
        self._by_url: dict[str, list[Member]] = {}
        self._catalog: Catalog | None = None
        self._regrouping: asyncio.TimerHandle | None = None

    def route(self, model: str | None) -> Route | None:
        """None for a name that no route has, and for no name among several routes."""
        if ANY_MODEL in self.routes or (model is None and len(self.routes) == 1):
            return next(iter(self.routes.values()))
        return self.routes.get(self.catalog().route_name(model)) if model else None

    def ready(self, model: str | None = None) -> list[Member]:
        route = self.route(model)
        if route is None and model:
            return []
        members = route.members if route else self.members.values()
        return [member for member in members if member.usable and member.serves(model)]

    def candidates(self, model: str | None) -> list[WorkerView]:
        """The workers that may take a request for `model`. Raises the client's error if there is none."""
        route = self.route(model)
        if route:
            workers = route.candidates(model or route.name or None)
        elif model:
            workers = []
        else:
            of_any_route = [worker for each in self.routes.values() for worker in each.candidates(each.name or None)]
            workers = list(dict.fromkeys(of_any_route))
        if not workers:
            raise self._no_candidates(model, route)
        return workers

    def prefillers(self, model: str | None) -> Prefillers | None:
        route = self.route(model)
        return route.prefillers(model or route.name or None) if route and route.has_prefill_pools else None

    def _no_candidates(self, model: str | None, route: Route | None) -> RequestError:
        known = self.catalog().names
        # Without a fleet file, only a ready worker can show that a model is not served.
        knows_all_models = route is None or (route.name == ANY_MODEL and bool(self.ready()))
        if model is not None and model not in known and knows_all_models:
            message = f"the model {model[:200]!r} is not served here; this fleet serves {', '.join(sorted(known))}"
            return RequestError(message, status=404, code="model_not_found", param="model")
        message = "no worker is ready"
        if model:
            message += f" for the model {model[:200]!r}"
        if not self.members:
            message += ": none has been found"
        return RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})

    def known_name(self, model: str | None) -> str | None:
        return self.catalog().known_name(model)

    def is_unready(self, worker_id: str) -> bool:
        return any(member.view.id == worker_id and not member.usable for member in self.members.values())

    def model_cards(self) -> list[dict[str, Any]]:
        cards: dict[str, dict[str, Any]] = {}
        for route in self.routes.values():
            if route.plan.spec.wait_for_workers_s:
                names = (*route.names, *(adapter.name for adapter in route.plan.spec.adapters))
                cards |= {name: {"id": name, "object": "model"} for name in names}
            for member in self.ready(route.name or None):
                served = member.models or {}
                cards |= {name: card for name, card in served.items() if not route.name or name in member.adapters}
                for name in route.names:
                    cards[name] = served.get(route.name, {"object": "model"}) | {"id": name}
        return list(cards.values())

    def catalog(self) -> Catalog:
        """The same object until something changes."""
        if self._catalog is None:
            self._catalog = catalog_of(self.routes.values())
        return self._catalog

    def member_of(self, worker: WorkerView) -> Member | None:
        return next((member for member in self._by_url.get(worker.url, ()) if member.view is worker), None)

    def routes_of(self, member: Member) -> list[Route]:
        return self._routes_of.get(member, [])

    def has_substitute(self, member: Member) -> bool:
        """Whether another engine could take the requests of this one, which may have left the fleet."""
        model = member.pool.model or member.base_model
        route = self.route(model)
        return route is not None and any(worker.url != member.url for worker in route.candidates(model))

    def lacks(self, model: str | None) -> bool:
        """Whether a request for `model` would get 404."""
        if model is None or model in self.catalog().names:
            return False
        route = self.route(model)
        return not (route and route.candidates(model))

    def revise_verdict(self, member: Member, verdict: Verdict) -> None:
        """Gives the new verdict to each worker of the member's pool whose /tokenize has answered alike so far."""
        alike = [each for each in member.pool.members if each.verdict == member.verdict]
        for each in alike:
            each.note_verdict(verdict)
        self.regroup_soon()

    def report_unreachable(self, worker: WorkerView, problem: str) -> None:
        """A request could not connect, which holds for every rank at that URL."""
        for member in self._by_url.get(worker.url, ()):
            self.report_failure(member, Event.REQUEST_REFUSED, problem)

    def report_ejected(self, worker: WorkerView, problem: str) -> None:
        log.warning("worker %s is ejected: %s", worker.id, problem)
        if member := self.member_of(worker):
            self.note_fault(member, f"its breaker opened: {problem}")

    def note_fault(self, member: Member, problem: str) -> None:
        """Counts against a rollout, if the worker is in one of its new pools."""
        for route in self.routes_of(member):
            route.note_fault(member, f"worker {member.view.id}: {problem}")

    def report_failure(self, member: Member, event: Event, problem: str) -> None:
        """If the failure takes the member out of service, it leaves every route's candidates at once."""
        went_down = member.note_failure(event, problem)
        if not went_down:
            return
        if member.state == "down" and not member.draining:
            self.note_fault(member, problem)
        for route in self.routes_of(member):
            route.forget_candidates()
        self.regroup_soon()

    def drain_locally(self, worker_ids: list[str], drained: bool) -> None:
        before = self.local_drains
        self.local_drains = before.union(worker_ids) if drained else before.difference(worker_ids)
        if self.local_drains != before:
            self.regroup()

    def set_routes(self, routes: dict[str, Route], drained: set[str]) -> None:
        """`drained` has worker ids. Call `regroup` once members have been added and removed to match."""
        self.routes = routes
        self._drained = drained

    def set_weights(self, all_weights: Iterable[Weights]) -> None:
        """It takes effect with the next `regroup`."""
        self._weights = {weights.model: weights for weights in all_weights}

    def regroup_soon(self) -> None:
        """A large fleet's members all report at once, and each regrouping visits them all."""
        if len(self.members) <= SMALL_FLEET:
            self.regroup()
        elif self._regrouping is None:
            self._regrouping = asyncio.get_running_loop().call_later(REGROUP_S, self.regroup)

    def regroup(self) -> None:
        """Works out again all that follows from the members and their states."""
        if self._regrouping:
            self._regrouping.cancel()
        self._regrouping = None
        self._catalog = None
        settle_names(self.members.values())
        by_address: dict[str, list[Member]] = {}
        self._by_url = {}
        drained = self._drained | self.local_drains
        for member in self.members.values():
            member.apply_drains(drained)
            member.apply_weights(self._weights.get(member.pool.model))
            by_address.setdefault(member.address, []).append(member)
            self._by_url.setdefault(member.url, []).append(member)
        self._routes_of = {}
        for route in self.routes.values():
            for pool in route.shares:
                found = (member for address in pool.endpoints for member in by_address.get(address, ()))
                pool.members = [member for member in found if _belongs(member, pool)]
            route.weights = self._weights.get(route.name) or route.weights
            route.regroup()
            for member in route.members:
                self._routes_of.setdefault(member, []).append(route)
        leaving = [each.view for each in self.members.values() if each.state == "ready" and not each.usable]
        self._placer.set_workers([each.view for each in self.members.values()], leaving)


def _belongs(member: Member, pool: Pool) -> bool:
    """A pool that sees the address in a worse condition than its owner does still lists the pod that had it before."""
    return member.fits(pool) and pool.endpoints[member.address] is member.pool.endpoints.get(member.address)
