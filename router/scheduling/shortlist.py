"""Cuts a large fleet down to the few workers that could be the cheapest.

A worker is left out if several others hold as much of the prompt, or nearly, and are better placed by load and speed.
"""

from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from heapq import nsmallest

from .cost import STALL_SHARE, mean_requests
from .directory import UNSAMPLED, Directory, Listing
from .request import TokenizedRequest
from .worker_view import WorkerView

SMALL_FLEET = 32  # up to this many, every worker is scored
RIVALS = 6  # how many better workers it takes to leave one out
SAMPLED_WORKERS = 64  # for the mean load
OVERLOOKED_SHARE = 1 / 8  # of what is left to compute: a match that is longer by less may go unseen


class Shortlister:
    """It has a directory of the workers' blocks from when the fleet is first large."""

    def __init__(self) -> None:
        self._directory: Directory[WorkerView] = Directory()
        self._listings: dict[WorkerView, list[Listing]] = {}
        self._block_sizes: set[int] = set()

    def set_workers(self, workers: Sequence[WorkerView]) -> None:
        if len(workers) <= SMALL_FLEET and not self._listings:
            return
        self._block_sizes = {worker.kv_cache.block_size for worker in workers}
        for worker in self._listings.keys() - set(workers):
            worker.kv_cache.list_in(None, None, None)
            for listing in self._listings.pop(worker):
                self._directory.close(listing)
        for worker in workers:
            if worker not in self._listings:
                self._listings[worker] = [self._directory.open(worker) for _ in range(3)]
                worker.kv_cache.list_in(*self._listings[worker])

    def shortlist(
        self,
        request: TokenizedRequest,
        workers: Sequence[WorkerView],
        home_id: str | None,
        held_s: Mapping[WorkerView, float],
        prefill_weight: float,
        now_s: float,
    ) -> list[WorkerView]:
        """The workers to score. They always include the one with the id `home_id`."""
        if len(workers) <= SMALL_FLEET:
            return list(workers)
        typical_work = workers[request.key % len(workers)].match(request, now_s).work
        own_work = prefill_weight * typical_work
        sample = workers[:: len(workers) // SAMPLED_WORKERS or 1]
        stall_work = STALL_SHARE * typical_work / (mean_requests(sample) + 1)  # for each request there
        rough_costs_s = {each: each.busy_s + (own_work + stall_work * each.requests) * each.token_s for each in workers}
        for worker in held_s.keys() & rough_costs_s.keys():
            rough_costs_s[worker] += held_s[worker]
        kept = nsmallest(RIVALS, rough_costs_s, key=rough_costs_s.__getitem__)
        longest = sorted(worker.match(request, now_s).tokens for worker in kept)  # the RIVALS longest matches so far
        contenders = (rough_costs_s.keys() & self._may_match_more(request, workers, longest[0])) - set(kept)
        for worker in sorted(contenders, key=lambda each: (rough_costs_s[each], each.id)):
            own = request.variants.get(worker.tokenization, request)
            rest = _rest(own, worker.kv_cache.block_size, longest[0], 1)
            if (
                rest
                and worker.kv_cache.may_hold(rest[0])
                and (tokens := worker.match(request, now_s).tokens) > longest[0]
            ):
                kept.append(worker)
                insort(longest, tokens)
                del longest[0]
        if home_id and all(worker.id != home_id for worker in kept):
            kept += [worker for worker in workers if worker.id == home_id]
        return kept

    def _may_match_more(
        self, request: TokenizedRequest, workers: Sequence[WorkerView], matched_tokens: int
    ) -> Iterable[WorkerView]:
        """At any block size and in any tokenization. Each worker is asked only if no near block is sampled."""
        for variant in {request, *request.variants.values()}:
            for size in self._block_sizes:
                left_blocks = variant.chains(size)[0].hittable - matched_tokens // size
                near = _rest(variant, size, matched_tokens, 1 + int(OVERLOOKED_SHARE * left_blocks))
                sampled = next((each for each in near if not each & UNSAMPLED), None)
                if sampled is not None:
                    yield from self._directory.holders(sampled)
                elif near:
                    yield from [worker for worker in workers if worker.kv_cache.may_hold(near[0])]


def _rest(request: TokenizedRequest, block_size: int, matched_tokens: int, most_blocks: int) -> Sequence[int]:
    """The next blocks that a worker must hold to match more. A batch is judged by its first prompt."""
    chain = request.chains(block_size)[0]
    position = matched_tokens // block_size
    return chain.hashes[position : min(chain.hittable, position + most_blocks)]
