"""What reading a request needs to know of the fleet. A snapshot, so that any thread may use it."""

from collections.abc import Iterable

from .member import Member
from .pool import Dialect

Dialects = dict[Dialect, set[int]]  # with the block sizes in use


class Catalog:
    def __init__(self, members: Iterable[Member]) -> None:
        self._by_model: dict[str | None, Dialects] = {}
        self._adapters: set[str] = set()
        for member in sorted(members, key=lambda each: each.pool.renderer is None):
            self._adapters.update(member.adapters)
            for model in (None, *(member.models or ())):
                sizes = self._by_model.setdefault(model, {}).setdefault(member.dialect, set())
                sizes.add(member.view.holdings.block_size)

    def dialects(self, model: str | None) -> Dialects:
        """Never empty."""
        return self._by_model.get(model) or self._by_model.get(None) or {Dialect(None, ""): set()}

    def adapter(self, model: str | None, lora_path: object) -> str | None:
        """vLLM serves an adapter as a model. SGLang also takes `base:adapter`, or the field `lora_path`."""
        if isinstance(lora_path, str) and lora_path:
            return lora_path
        return next((name for name in (model, (model or "").partition(":")[2]) if name in self._adapters), None)
