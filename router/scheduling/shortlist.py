"""Cuts a large fleet down to the few workers that could be the cheapest, with about one probe for each of the others.

A worker is left out if several others hold at least as much of the prompt, and are better placed by load and speed.
"""

from bisect import insort
from collections.abc import Mapping, Sequence
from heapq import nsmallest

from .cost import PREFILL_WEIGHT
from .kv_cache import holders
from .request import TokenizedRequest
from .worker_view import WorkerView

SMALL_FLEET = 32  # up to this many, every worker is scored
RIVALS = 6


def shortlist(
    request: TokenizedRequest,
    workers: Sequence[WorkerView],
    home_id: str | None,
    held_s: Mapping[WorkerView, float],
    now_s: float,
) -> list[WorkerView]:
    """It always has the longest match, and the worker with the id `home_id`."""
    if len(workers) <= SMALL_FLEET:
        return list(workers)
    work = PREFILL_WEIGHT * workers[request.key % len(workers)].match(request, now_s).work
    places_s = [worker.busy_s + work * worker.token_s for worker in workers]
    if held_s:
        places_s = [place_s + held_s.get(worker, 0.0) for worker, place_s in zip(workers, places_s, strict=True)]
    first = nsmallest(RIVALS, range(len(workers)), key=places_s.__getitem__)
    kept = [workers[number] for number in first]
    longest = sorted(worker.match(request, now_s).tokens for worker in kept)
    for number in sorted(_may_match_more(request, workers, longest[0]) - set(first), key=places_s.__getitem__):
        worker = workers[number]
        wanted = _next_hash(request.variants.get(worker.tokenization, request), worker.kv_cache.block_size, longest[0])
        if holders([worker.kv_cache], wanted) and (tokens := worker.match(request, now_s).tokens) > longest[0]:
            kept.append(worker)
            insort(longest, tokens)
            del longest[0]
    if home_id and all(worker.id != home_id for worker in kept):
        kept += [worker for worker in workers if worker.id == home_id]
    return kept


def _may_match_more(request: TokenizedRequest, workers: Sequence[WorkerView], matched_tokens: int) -> set[int]:
    """Their numbers. Each is asked for the next block at every size and in every dialect, which errs toward more."""
    caches = [worker.kv_cache for worker in workers]
    sizes = {cache.block_size for cache in caches}
    wanted = {
        _next_hash(each, size, matched_tokens) for each in (request, *request.variants.values()) for size in sizes
    }
    return {number for block_hash in wanted for number in holders(caches, block_hash)}


def _next_hash(request: TokenizedRequest, block_size: int, matched_tokens: int) -> int | None:
    """The block that a worker must hold to match more. A batch is judged by its first prompt."""
    chain, position = request.chains(block_size)[0], matched_tokens // block_size
    return chain.hashes[position] if position < chain.hittable else None
