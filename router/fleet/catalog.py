"""What reading a request needs to know of the fleet. A snapshot, so that any thread may use it."""

from collections.abc import Iterable

from worker.engines import UNKNOWN

from .pool import Dialect
from .route import Route

Dialects = dict[Dialect, set[int]]  # with the block sizes in use


class Catalog:
    def __init__(self, routes: Iterable[Route]) -> None:
        self.names: set[str] = set()
        self.aliases: dict[str, str] = {}
        self._by_model: dict[str | None, Dialects] = {}
        self._adapters: dict[str, str] = {}  # with the route of each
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
