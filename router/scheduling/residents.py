"""The conversations that are between two turns, and the cache that they will want when they return.

A conversation is recognised by its prefix: its next prompt contains the last block of its previous one. A turn that is
running needs no entry here, since its worker's load already counts its KV.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from msgspec import Struct

from worker.protocol.feed import Count
from worker.protocol.hashing import pack_hashes, unpack_hashes

from .kv_use import KvInUse, KvReservation
from .request import TokenizedRequest
from .worker_view import InFlightRequest, WorkerView

QUICK_RETURN_S = 15.0
REWRITTEN_TOKENS = 8  # at a prompt's end, where a template puts what opens the reply, and the next turn may differ
AVERAGED_RETURNS = 32
GAP_MARGIN, GAP_MARGIN_S = 2.0, 0.5  # beyond the longest recent gap, a silent conversation has most likely ended
GAP_KEPT_SHARE = 0.98  # at each return


class Resident(Struct, eq=False):
    """A conversation's place in one worker's cache, while none of its turns is running."""

    key: int
    worker: WorkerView
    reservation: KvReservation
    prefix_tokens: int  # that its next turn should hit; 0 for a place that is kept for a turn in the queue
    since_s: float
    tenant: str | None = None  # None for another router's


class ResidentReport(Struct, array_like=True):
    """What a router tells the others of one conversation. Without a worker, it has returned or left the queue."""

    key: int
    worker_id: str = ""
    prefix_tokens: Count = 0
    private_tokens: int = 0
    sampled_hashes: bytes = b""


class CacheDemand:
    """What the conversations on one worker need of its cache."""

    def __init__(self, worker: WorkerView) -> None:
        self.counted: OrderedDict[Resident, None] = OrderedDict()  # those that may yet return, the oldest first
        self.return_chance = 1.0
        self.returned_s = -float("inf")
        self._worker = worker
        self._kv = KvInUse()
        self._outcomes = 0
        self._longest_gap_s = 0.0

    @property
    def capacity_tokens(self) -> int:
        worker = self._worker
        return worker.kv_cache.capacity_tokens + worker.kv_cache.host_capacity_tokens - worker.reported.pinned_tokens

    def tokens(self, now_s: float) -> float:
        """The KV of running turns, and that of each silent conversation times its chance of returning."""
        self._drop_silent(now_s)
        worker = self._worker
        idle_samples = len(self._kv.sampled_hashes.keys() - worker.kv_in_use.sampled_hashes.keys())
        idle_tokens = self._kv.private_tokens + idle_samples * worker.tokens_per_sample()
        return worker.estimated_kv_tokens() + self.return_chance * idle_tokens

    def added_tokens(self, wanted: KvReservation) -> int:
        """A prefix that is counted already, such as a shared system prompt, adds nothing."""
        new_samples = min(self._kv.new_samples(wanted), self._worker.kv_in_use.new_samples(wanted))
        return wanted.private_tokens + new_samples * self._worker.tokens_per_sample()

    def add(self, resident: Resident) -> None:
        self.counted[resident] = None
        self._kv.add(resident.reservation)

    def remove(self, resident: Resident) -> None:
        if resident in self.counted:
            del self.counted[resident]
            self._kv.remove(resident.reservation)

    def note_outcome(self, gap_s: float | None, now_s: float) -> None:
        """A conversation has returned after `gap_s`, or with None has not done so quickly."""
        self._outcomes = min(self._outcomes + 1, AVERAGED_RETURNS)
        self.return_chance += ((gap_s is not None) - self.return_chance) / self._outcomes
        if gap_s is not None:
            self.returned_s = now_s
            self._longest_gap_s = max(gap_s, GAP_KEPT_SHARE * self._longest_gap_s)

    def _drop_silent(self, now_s: float) -> None:
        """Or a worker would stand idle for `QUICK_RETURN_S` each time that its agents finish."""
        if self._longest_gap_s:
            oldest_s = now_s - GAP_MARGIN * self._longest_gap_s - GAP_MARGIN_S
            silent = []
            for resident in self.counted:
                if resident.since_s >= oldest_s:
                    break
                if resident.prefix_tokens:
                    silent.append(resident)
            for resident in silent:
                self.remove(resident)


class Residents:
    """Those of the whole fleet, from this router and its peers. `on_change` is called when there is an update."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.demands: dict[WorkerView, CacheDemand] = {}
        self.by_tenant: Counter[str] = Counter()  # this router's own, less those whose turn is in the queue
        self.is_shared = False
        self._on_change = on_change
        self._by_key: OrderedDict[int, Resident] = OrderedDict()  # the oldest first
        self._unpublished: dict[int, Resident | None] = {}

    def set_workers(self, workers: Sequence[WorkerView]) -> None:
        self.demands = {worker: self.demands.get(worker) or CacheDemand(worker) for worker in workers}

    def get(self, key: int) -> Resident | None:
        return self._by_key.get(key)

    def note_turn_end(self, active: InFlightRequest, now_s: float) -> None:
        request, worker = active.request, active.worker
        if len(request.prompts) != 1 or not worker.kv_cache.capacity_tokens:
            return
        size = worker.kv_cache.block_size
        blocks = (request.tokens - REWRITTEN_TOKENS) // size
        if blocks > 0:
            key = request.chains(size)[0].hashes[blocks - 1]
            self.add(Resident(key, worker, active.reservation, blocks * size, now_s, request.traits.tenant))

    def find(self, request: TokenizedRequest, now_s: float) -> Resident | None:
        """The conversation that this request goes on with, if it has returned quickly."""
        self.expire(now_s)
        if not self._by_key:
            return None
        for variant in {request, *request.variants.values()} if request.variants else (request,):
            for chains in variant.hashed.values():
                key = next(filter(self._by_key.__contains__, reversed(chains[0].hashes)), None)
                if key is not None:
                    return self._by_key[key]
        return None

    def take_returning(self, request: TokenizedRequest, now_s: float) -> Resident | None:
        """As `find`, and the conversation's entry ends."""
        resident = self.find(request, now_s)
        return self._note_return(self.remove(resident.key), now_s) if resident else None

    def add(self, resident: Resident) -> None:
        self._put(resident)
        self._publish(resident.key, resident)

    def remove(self, key: int) -> Resident | None:
        resident = self._pop(key)
        if resident:
            self._publish(key, None)
        return resident

    def expire(self, now_s: float) -> None:
        while self._by_key:
            oldest = next(iter(self._by_key.values()))
            if now_s - oldest.since_s <= QUICK_RETURN_S:
                return
            self._pop(oldest.key)
            if oldest.prefix_tokens and (demand := self.demands.get(oldest.worker)):
                demand.note_outcome(None, now_s)

    def take_reports(self) -> list[ResidentReport]:
        reports = [_report_of(each) if each else ResidentReport(key) for key, each in self._unpublished.items()]
        self._unpublished.clear()
        return reports

    def apply(self, report: ResidentReport, worker: WorkerView | None, now_s: float) -> None:
        self.expire(now_s)
        if worker is None:
            self._note_return(self._pop(report.key), now_s)
            return
        hashes = unpack_hashes(report.sampled_hashes[: len(report.sampled_hashes) // 8 * 8])
        private_tokens = max(0, min(report.private_tokens, worker.kv_cache.capacity_tokens))
        self._put(Resident(report.key, worker, KvReservation(hashes, private_tokens), report.prefix_tokens, now_s))

    def _note_return(self, resident: Resident | None, now_s: float) -> Resident | None:
        if resident and resident.prefix_tokens and (demand := self.demands.get(resident.worker)):
            demand.note_outcome(now_s - resident.since_s, now_s)
        return resident

    def _put(self, resident: Resident) -> None:
        self._pop(resident.key)
        if demand := self.demands.get(resident.worker):
            self._by_key[resident.key] = resident
            demand.add(resident)
            if resident.tenant is not None:
                self.by_tenant[resident.tenant] += 1

    def _pop(self, key: int) -> Resident | None:
        resident = self._by_key.pop(key, None)
        if resident is None:
            return None
        if demand := self.demands.get(resident.worker):
            demand.remove(resident)
        if resident.tenant is not None:
            self.by_tenant[resident.tenant] -= 1
            if not self.by_tenant[resident.tenant]:
                del self.by_tenant[resident.tenant]
        return resident

    def _publish(self, key: int, resident: Resident | None) -> None:
        if self.is_shared:
            self._unpublished[key] = resident
            self._on_change()


def _report_of(resident: Resident) -> ResidentReport:
    kv = resident.reservation
    hashes = pack_hashes(kv.sampled_hashes)
    return ResidentReport(resident.key, resident.worker.id, resident.prefix_tokens, kv.private_tokens, hashes)
