"""The fleet as the probes and `/v1/models` show it."""

from typing import Any, Literal

from worker.protocol.errors import RequestError

from .feeds.leases import Leases
from .fleet import Fleet


class Readiness:
    """Implements the proxy's `FleetStatus`, in the process that has the fleet."""

    def __init__(self, fleet: Fleet, leases: Leases | None) -> None:
        self._fleet = fleet
        self._leases = leases
        self._stopping = False

    @property
    def redis(self) -> Literal["off", "down", "ok"]:
        if self._leases is None:
            return "off"
        return "down" if self._leases.problem else "ok"

    @property
    def redis_eviction_policy(self) -> str | None:
        """By which Redis drops keys when it is full, if it is known to."""
        return self._leases.eviction_policy if self._leases else None

    def stop(self) -> None:
        """From now on the router is unready, though it still takes requests."""
        self._stopping = True

    async def readiness(self) -> dict[str, Any]:
        fleet = self._fleet
        if self._stopping:
            raise RequestError("the router is stopping", status=503, code="stopping")
        if not any(route.plan.spec.wait_for_workers_s for route in fleet.routes.values()):
            fleet.candidates(None)  # raises if no worker is ready
        all_well = all(
            (member.usable or member.draining) and not member.view.ejected for member in fleet.members.values()
        )
        return {
            "status": "ok" if all_well and self.redis != "down" else "degraded",
            "workers": len(fleet.members),
            "ready_workers": len(fleet.ready()),
            "redis": self.redis,
        }

    async def model_cards(self) -> list[dict[str, Any]]:
        return self._fleet.model_cards()
