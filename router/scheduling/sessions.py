"""Which worker each named session lives on.

Replicas exchange bindings and merge them by one rule, so they agree whatever the order of arrival.
"""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct

from ..config.limits import SessionRules

REPUBLISH_SHARE = 0.25  # of the idle time: how stale the peers' copy of a session's last use may get


class Binding(Struct, array_like=True):
    """A session's hashed name, and its worker."""

    key: int
    worker_id: str
    moves: int
    used_s: float

    def outranks(self, other: "Binding") -> bool:
        """A move beats what it moved from. Between rivals the lower id wins, which needs no agreed clock."""
        return (-self.moves, self.worker_id) < (-other.moves, other.worker_id)


class Sessions:
    """The bindings that are live, and which of them the other routers have yet to be sent."""

    def __init__(self, rules: SessionRules) -> None:
        self.rules = rules
        self._bindings: OrderedDict[int, Binding] = OrderedDict()
        self._published_s: dict[int, float] = {}
        self._unpublished: dict[int, Binding] = {}

    def __len__(self) -> int:
        return len(self._bindings)

    def configure(self, rules: SessionRules) -> None:
        self.rules = rules

    def home(self, key: int | None, now_s: float) -> str | None:
        binding = self._live(key, now_s) if key is not None else None
        return (binding.worker_id or None) if binding else None

    def unbind(self, key: int, now_s: float) -> bool:
        """A move to no worker, which the other routers take as they do any move. Says whether it had one."""
        was_bound = self.home(key, now_s) is not None
        if was_bound:
            self.bind(key, "", now_s)
        return was_bound

    def bind(self, key: int, worker_id: str, now_s: float) -> None:
        old = self._live(key, now_s)
        moved = old is None or old.worker_id != worker_id
        binding = Binding(key, worker_id, old.moves + moved if old else 0, now_s)
        if moved or now_s - self._published_s[key] > REPUBLISH_SHARE * self.rules.idle_s:
            self._unpublished[key] = binding
            self._published_s[key] = now_s
        self._keep(binding, now_s)

    def merge(self, theirs: Binding, now_s: float) -> None:
        if now_s - theirs.used_s >= self.rules.idle_s:
            return
        ours = self._live(theirs.key, now_s)
        winner = ours if ours and ours.outranks(theirs) else theirs
        self._published_s[theirs.key] = max(theirs.used_s, self._published_s.get(theirs.key, theirs.used_s))
        self._keep(
            Binding(theirs.key, winner.worker_id, winner.moves, max(theirs.used_s, (ours or theirs).used_s)), now_s
        )

    def take_unpublished(self) -> list[Binding]:
        unpublished, self._unpublished = self._unpublished, {}
        return list(unpublished.values())

    def publish_again(self, bindings: Iterable[Binding]) -> None:
        self._unpublished |= {each.key: known for each in bindings if (known := self._bindings.get(each.key))}

    def live(self, now_s: float) -> list[Binding]:
        return [binding for binding in self._bindings.values() if now_s - binding.used_s < self.rules.idle_s]

    def _live(self, key: int, now_s: float) -> Binding | None:
        binding = self._bindings.get(key)
        return binding if binding and now_s - binding.used_s < self.rules.idle_s else None

    def _keep(self, binding: Binding, now_s: float) -> None:
        self._bindings[binding.key] = binding
        self._bindings.move_to_end(binding.key)
        while len(self._bindings) > self.rules.limit or not self._live(next(iter(self._bindings)), now_s):
            key, _ = self._bindings.popitem(last=False)
            del self._published_s[key]
            self._unpublished.pop(key, None)
