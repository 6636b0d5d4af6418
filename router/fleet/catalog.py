"""What reading a request needs to know of the fleet. A snapshot, so that any thread may use it."""

from collections.abc import Iterable

from worker.engines import UNKNOWN
from worker.protocol.errors import RequestError

from .pool import Dialect
from .route import Route

Dialects = dict[Dialect, set[int]]  # with the block sizes in use


class Catalog:
    def __init__(self, routes: Iterable[Route]) -> None:
        self.names: set[str] = set()
        self.aliases: dict[str, str] = {}
        self._by_model: dict[str | None, Dialects] = {}
        self._adapters: dict[str, str] = {}  # with the route of each
        self.choices: list[str] = []  # the models to name in a request, unless it makes no difference
        routes = list(routes)
        if len(routes) > 1:
            self.choices = sorted(route.name for route in routes)
        elif routes and not routes[0].name:
            self.choices = _distinct_models(routes[0])
        for route in routes:
            self.aliases |= dict.fromkeys(route.stage.spec.aliases, route.name)
            self.names.update((route.name, *route.stage.spec.aliases) if route.name else ())
            for member in sorted(route.members, key=lambda each: (each.tokens.source == "none", not each.usable)):
                self._adapters |= dict.fromkeys(member.adapters, route.name)
                served = [route.name, *member.adapters] if route.name else list(member.models or ())
                self.names.update(served)
                for model in (None, *served):
                    sizes = self._by_model.setdefault(model, {}).setdefault(member.dialect, set())
                    sizes.add(member.view.holdings.block_size)

    def require_model(self, model: str | None) -> None:
        """Engines take a request without a model, and whichever was free would answer with its own."""
        if model is None and self.choices:
            message = f"`model` is missing, and this fleet serves several: {', '.join(self.choices)}"
            raise RequestError(message, code="model_required", param="model")

    def route_name(self, model: str) -> str:
        return self._adapters.get(self.adapter(model, None) or "", model)

    def dialects(self, model: str | None) -> Dialects:
        """Never empty."""
        return self._by_model.get(model) or self._by_model.get(None) or {Dialect(None, UNKNOWN): set()}

    def adapter(self, model: str | None, lora_path: object) -> str | None:
        """vLLM serves an adapter as a model. SGLang also takes `base:adapter`, or the field `lora_path`."""
        if isinstance(lora_path, str) and lora_path:
            return lora_path
        return next((name for name in (model, (model or "").partition(":")[2]) if name in self._adapters), None)


def _distinct_models(route: Route) -> list[str]:
    """Empty if the workers share a name. One that is down counts too, or its model's requests would go to another."""
    served = [member.models.keys() - member.adapters.keys() for member in route.members if member.models]
    return [] if not served or set.intersection(*served) else sorted(set.union(*served))
