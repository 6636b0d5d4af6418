"""The pins that requests have made on engines which cannot pin: those that this router keeps warm, and its peers'."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from msgspec import Struct

from worker.protocol.feed import Count, Seconds

from .request import TokenizedRequest
from .worker_view import WorkerView

MAX_PINS = 256
BUDGET_SHARE = 0.5  # of a worker's cache
UNKNOWN_BUDGET_TOKENS = 32_768


class RequestPinReport(Struct, array_like=True):
    """All that other routers learn of one. The prefix itself stays in the memory of the router that served it."""

    name: str
    worker_id: str
    tokens: Count
    expires_in_s: Seconds


class RequestPin(Struct):
    name: str
    worker: WorkerView
    tokens: int
    last_hash: int
    ttl_s: float
    used_s: float
    prefix: object  # what it takes to send it again


class SharedRequestPins:
    """A pin lapses after its time without use, and gives way to later ones, the least recently used first."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.own: OrderedDict[tuple[WorkerView, str], RequestPin] = OrderedDict()
        self.of_peers: dict[str, list[RequestPinReport]] = {}  # by router
        self.is_shared = False
        self._on_change = on_change
        self._unpinned: list[str] = []

    def add(self, pin: RequestPin) -> None:
        """One that is over the budget by itself is not kept, and displaces nothing."""
        budget_tokens = BUDGET_SHARE * pin.worker.kv_cache.capacity_tokens or UNKNOWN_BUDGET_TOKENS
        if pin.tokens > budget_tokens:
            return
        self.own.pop((pin.worker, pin.name), None)
        self.own[pin.worker, pin.name] = pin
        beside = [each for each in self.own.values() if each.worker is pin.worker]
        while sum(each.tokens for each in beside) > budget_tokens:
            del self.own[pin.worker, beside.pop(0).name]
        if len(self.own) > MAX_PINS:
            self.own.popitem(last=False)

    def note_use(self, worker: WorkerView, request: TokenizedRequest, now_s: float) -> None:
        size = worker.kv_cache.block_size
        hashes = request.block_hashes(size)
        for pin in [each for each in self.own.values() if each.worker is worker]:
            blocks = pin.tokens // size
            if 0 < blocks <= len(hashes) and hashes[blocks - 1] == pin.last_hash:
                pin.used_s = now_s
                self.own.move_to_end((worker, pin.name))

    def expire(self, is_gone: Callable[[WorkerView], bool], now_s: float) -> None:
        for key, pin in list(self.own.items()):
            if now_s >= pin.used_s + pin.ttl_s or is_gone(pin.worker):
                del self.own[key]

    def reports(self, now_s: float) -> list[RequestPinReport]:
        return [
            RequestPinReport(pin.name, pin.worker.id, pin.tokens, max(0.0, round(pin.used_s + pin.ttl_s - now_s, 1)))
            for pin in self.own.values()
        ]

    def all_reports(self, now_s: float) -> list[RequestPinReport]:
        return [*self.reports(now_s), *(pin for pins in self.of_peers.values() for pin in pins)]

    def unpin(self, name: str) -> None:
        """Here, and on the other routers."""
        self.drop([name])
        if self.is_shared:
            self._unpinned.append(name)
            self._on_change()

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self.own = OrderedDict((key, pin) for key, pin in self.own.items() if pin.name != name)
            self.of_peers = {peer: [pin for pin in pins if pin.name != name] for peer, pins in self.of_peers.items()}

    def take_unpinned(self) -> list[str]:
        names, self._unpinned = self._unpinned, []
        return names
