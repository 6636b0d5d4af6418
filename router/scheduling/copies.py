"""Where a worker could copy a prefix from a peer sooner than it would compute it."""

from collections.abc import Hashable, Sequence

from worker.protocol.feed import Load

from .cost import Candidate
from .kv_cache import Match
from .link import Link
from .prefill import HOST_TOKEN_WORK, prefill_work
from .request import TokenizedRequest
from .worker_view import WorkerView

Sources = dict[Hashable, tuple[WorkerView, Match]]  # the longest confirmed match of each KV identity


class Copies:
    """Prices copies, and learns each link's rate."""

    def __init__(self) -> None:
        self.are_possible = False
        self.links: dict[Hashable, Link] = {}
        self._leaving: Sequence[WorkerView] = ()

    def set_workers(self, workers: Sequence[WorkerView], leaving: Sequence[WorkerView]) -> None:
        """`leaving` take no requests, and still answer."""
        self.are_possible = sum(worker.peering.copies for worker in workers) > 1
        self._leaving = [worker for worker in leaving if worker.peering.copies]
        identities = {worker.peering.identity for worker in workers}
        self.links = {identity: link for identity, link in self.links.items() if identity in identities}

    def link_of(self, worker: WorkerView) -> Link:
        identity = worker.peering.identity
        return self.links.get(identity) or self.links.setdefault(identity, Link())

    def note_report(self, worker: WorkerView, load: Load, now_s: float) -> None:
        """Call it before the worker's view has the report. A first report may hold totals of long ago."""
        before = worker.reported
        copies = load.copies - before.copies
        if copies > 0:
            tokens, seconds = load.copy_tokens - before.copy_tokens, load.copy_s - before.copy_s
            self.link_of(worker).observe(tokens / copies, seconds / copies, now_s)
        worker.copy_failures.note(copies, load.failed_copies - before.failed_copies, now_s)

    def sources(
        self, request: TokenizedRequest, workers: Sequence[WorkerView], matches: list[Match], now_s: float
    ) -> Sources:
        """Of equal matches, the least busy worker's."""
        found: Sources = {}
        if len(request.prompts) != 1:
            return found
        leaving = [(worker, worker.match(request, now_s)) for worker in self._leaving]
        for worker, match in (*zip(workers, matches, strict=True), *leaving):
            if worker.peering.copies and match.confirmed_tokens and match.request.exact and not worker.ejected:
                best = found.get(worker.peering.identity)
                if not best or (match.confirmed_tokens, best[0].requests) > (best[1].confirmed_tokens, worker.requests):
                    found[worker.peering.identity] = worker, match
        return found

    def priced(self, worker: WorkerView, match: Match, sources: Sources) -> Match:
        """With a copy, if that is known to be quicker. An unknown rate must draw no request away from its cache."""
        copied = _with_copy(worker, match, sources)
        if copied is None or worker.copy_failures.are_lasting:
            return match
        seconds = self.link_of(worker).seconds(copied.copied_tokens)
        if seconds is None or seconds >= (match.work - copied.work) * worker.token_s:
            return match
        copied.transfer_s = seconds
        return copied

    def add_trial(self, chosen: Candidate, sources: Sources, now_s: float) -> None:
        """A request that goes away from its prefix anyway tries a copy, while its time is not known."""
        worker = chosen.worker
        if chosen.match.source or chosen.prefill_leg:
            return
        failures = worker.copy_failures
        is_due = failures.allow_trial(now_s) if failures.are_lasting else self.link_of(worker).is_due(now_s)
        if is_due and (copied := _with_copy(worker, chosen.match, sources)):
            chosen.match = copied


def _with_copy(worker: WorkerView, match: Match, sources: Sources) -> Match | None:
    if not worker.peering.copies or worker.peering.identity not in sources:
        return None
    source, held = sources[worker.peering.identity]
    tokens = held.confirmed_tokens
    if host_capacity_tokens := worker.kv_cache.host_capacity_tokens:
        tokens = min(tokens, match.tokens + host_capacity_tokens)
    is_alike = held.request is match.request and source.kv_cache.block_size == worker.kv_cache.block_size
    if tokens <= match.tokens or not is_alike:
        return None
    host_tokens = match.host_tokens + tokens - match.tokens
    work = prefill_work(tokens, match.request.tokens) + HOST_TOKEN_WORK * host_tokens
    return Match(match.request, tokens, tokens, host_tokens, work, copied_tokens=tokens - match.tokens, source=source)
