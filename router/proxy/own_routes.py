"""The routes of the inference port that the router answers itself: the probes and the list of models."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from worker.protocol.errors import RequestError

from ..fleet.catalog import Catalog
from ..scheduling.tenants import Caller
from .front_end import FleetStatus

PROBES = ("/liveness", "/readiness", "/health")
MODELS = "/v1/models"


def is_own_route(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in PROBES or path == MODELS or path.startswith(MODELS + "/"))


async def own_answer(path: str, caller: Caller, status: FleetStatus, catalog: Callable[[], Catalog]) -> dict[str, Any]:
    """Raises RequestError. A tenant sees only the models that it may use."""
    if path == "/liveness":
        return {"status": "ok"}
    if path in PROBES:
        return await status.readiness()
    cards = await status.model_cards()
    if caller.models is not None:
        cards = [card for card in cards if catalog().allows(caller.models, card["id"])]
    name = unquote(path[len(MODELS) + 1 :])
    if not name:
        return {"object": "list", "data": cards}
    for card in cards:
        if card["id"] == name:
            return card
    raise RequestError(f"the model {name!r} is not served here", status=404, code="model_not_found")
