"""Gives a worker the pins and the hottest shared prefixes before it gets users."""

import logging
import time
from collections.abc import Callable

import msgspec

from worker.protocol.errors import RequestError
from worker.protocol.pins import NamedPin

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError, describe
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..fleet.route import Route
from ..prompts.preprocessor import Preprocessor
from .hot_prefixes import HotPrefixes
from .keep_warm import warming_request

log = logging.getLogger("warmroute.fleet")

BUDGET_S = 120.0
CACHE_SHARE = 0.5  # the most of a cache that warming fills
ATTEMPTS = 2


class Warmer:
    def __init__(
        self,
        fleet: Fleet,
        control: Control,
        preprocessor: Preprocessor,
        pins: Callable[[], list[NamedPin]],
        hot: HotPrefixes,
    ) -> None:
        self._hot = hot
        self._fleet = fleet
        self._control = control
        self._preprocessor = preprocessor
        self._pins = pins

    async def warm(self, member: Member) -> None:
        """A failure is reported and counted against a rollout. It does not keep the worker from serving."""
        member.warming_problem, until_s = None, time.monotonic() + BUDGET_S
        room_tokens = CACHE_SHARE * member.view.kv_cache.capacity_tokens or float("inf")
        for route in [route for route in self._fleet.routes.values() if member in route.members]:
            for path, body in self._requests(route, member):
                if not route.candidates(None) or room_tokens <= 0 or time.monotonic() > until_s:
                    break  # with no other worker, users cannot wait
                member.state = "warming"
                try:
                    room_tokens -= await self._send(member, path, body, until_s)
                except (*CONTROL_FAULTS, RefusedError) as error:
                    member.warming_problem = f"its warm-up failed: {describe(error)}"
                    log.warning("worker %s: %s", member.view.id, member.warming_problem)
                    self._fleet.note_fault(member, member.warming_problem)
                    return

    def _requests(self, route: Route, member: Member) -> list[tuple[str, bytes]]:
        name = route.name or next(iter(member.models or ()), None)
        pins = [
            pin for pin in self._pins() if self._fleet.route(pin.model) in (route, None) and member.serves(pin.model)
        ]
        pinned = [warming_request(pin.prefix_body(), pin.model or name) for pin in pins]
        hot = self._hot.hottest(route.name, time.monotonic())
        return [(path, msgspec.json.encode(body)) for path, body in pinned] + [(each.path, each.body) for each in hot]

    async def _send(self, member: Member, path: str, body: bytes, until_s: float) -> int:
        """The tokens that it added to the worker's cache."""
        view = member.view
        try:
            match = view.match(await self._preprocessor.inspect(path, {}, body), time.monotonic())
        except RequestError:
            return 0
        never_hit_tokens = view.kv_cache.block_size * (1 + view.kv_cache.usable.dropped_blocks)
        if match.request.tokens - match.confirmed_tokens <= never_hit_tokens:
            return 0
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                timeout_s = max(1.0, until_s - time.monotonic())
                url, request = member.url + path, msgspec.Raw(body)
                await self._control.call("POST", url, timeout_s=timeout_s, body=request, headers=view.headers)
                break
            except (*CONTROL_FAULTS, RefusedError) as error:
                if isinstance(error, RefusedError) and error.status < 500:  # a model or route that it does not have
                    return 0
                if not attempts_left:
                    raise
        view.kv_cache.computed(match.request, view.kv_cache.claim(match.request), time.monotonic())
        return match.request.tokens - match.tokens
