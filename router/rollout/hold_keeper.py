"""This router's part in a hold for new weights, whichever router was asked for it."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from worker.protocol.errors import RequestError

from ..fleet.fleet import Fleet
from ..fleet.route import Route
from ..fleet.weights import Weights
from ..replication.revisions import State
from ..scheduling.replicas import Replicas
from .controller import Controller

HELD_INTERVAL_S = 0.02
INTERVAL_S = 0.1


class HoldKeeper:
    """Ends requests for a hold that aborts, and tells the other routers once it has none running.

    `abandon` drops this router's connections to a worker's URL.
    """

    def __init__(
        self, fleet: Fleet, controller: Controller, replicas: Replicas, abandon: Callable[[str], None]
    ) -> None:
        self._fleet = fleet
        self._controller = controller
        self._replicas = replicas
        self._abandon = abandon
        self._aborted: set[str] = set()  # the ids of holds
        self._seen_ready: set[str] = set()  # the URLs of the engines that were ready after the latest release

    async def run(self) -> None:
        while True:
            is_held = self.settle()
            await self._forget_restarted()
            await asyncio.sleep(HELD_INTERVAL_S if is_held else INTERVAL_S)

    def settle(self) -> bool:
        """Whether any model is held."""
        holds = {route: route.weights.hold for route in self._fleet.routes.values() if route.weights.hold}
        for route, hold in holds.items():
            if hold.aborts and hold.id not in self._aborted:
                route.aborts += 1
            if hold.aborts:  # also a request that was still connecting a moment ago
                for member in route.members:
                    if member.view.in_flight:
                        self._abandon(member.url)
        self._aborted = {hold.id for hold in holds.values()}
        self._replicas.note_settled_holds([hold.id for route, hold in holds.items() if _is_idle(route)])
        return bool(holds)

    async def _forget_restarted(self) -> None:
        """An engine that went down or left may come back with the weights that it was started with."""
        seen_ready = set()
        for route in list(self._fleet.routes.values()):
            weights = route.weights
            if weights.hold or not weights.holders:
                continue
            states = {member.url: member.state for member in route.members}
            lost = {url for url in weights.holders if url in self._seen_ready and states.get(url, "down") == "down"}
            seen_ready |= {url for url in weights.holders if url in self._seen_ready or states.get(url) == "ready"}
            if lost:
                with contextlib.suppress(RequestError):  # Redis is down, so this is tried again
                    await self._controller.change(partial(_without_holders, weights, lost), must_last=False)
        self._seen_ready = seen_ready


def _is_idle(route: Route) -> bool:
    return not any(member.view.in_flight or member.weights.own_prompts for member in route.members)


def _without_holders(seen: Weights, lost: set[str], state: State) -> State:
    left = replace(seen, holders={url: epoch for url, epoch in seen.holders.items() if url not in lost})
    return replace(state, weights=tuple(left if each == seen else each for each in state.weights))
