"""Cuts a large fleet down to the few workers that could be the cheapest, with about one probe for each of the others.

A worker is left out if several others hold at least as much of the prompt, and are better placed by load and speed.
"""

from bisect import insort
from collections.abc import Mapping, Sequence
from heapq import nsmallest

from .kv_cache import holders
from .request import TokenizedRequest
from .worker_view import WorkerView

SMALL_FLEET = 32  # up to this many, every worker is scored
RIVALS = 6  # how many better workers it takes to leave one out


def shortlist(
    request: TokenizedRequest,
    workers: Sequence[WorkerView],
    home_id: str | None,
    held_s: Mapping[WorkerView, float],
    prefill_weight: float,
    now_s: float,
) -> list[WorkerView]:
    """The workers to score. They always include the longest match, and the worker with the id `home_id`."""
    if len(workers) <= SMALL_FLEET:
        return list(workers)
    typical_work = prefill_weight * workers[request.key % len(workers)].match(request, now_s).work
    rough_costs_s = [worker.busy_s + typical_work * worker.token_s for worker in workers]
    if held_s:
        rough_costs_s = [
            cost_s + held_s.get(worker, 0.0) for worker, cost_s in zip(workers, rough_costs_s, strict=True)
        ]
    cheapest = nsmallest(RIVALS, range(len(workers)), key=rough_costs_s.__getitem__)
    kept = [workers[position] for position in cheapest]
    longest = sorted(worker.match(request, now_s).tokens for worker in kept)  # the RIVALS longest matches so far
    contenders = _may_match_more(request, workers, longest[0]) - set(cheapest)
    for position in sorted(contenders, key=rough_costs_s.__getitem__):
        worker = workers[position]
        wanted = _next_hash(request.variants.get(worker.tokenization, request), worker.kv_cache.block_size, longest[0])
        if not holders([worker.kv_cache], wanted):
            continue
        tokens = worker.match(request, now_s).tokens
        if tokens > longest[0]:
            kept.append(worker)
            insort(longest, tokens)
            del longest[0]
    if home_id and all(worker.id != home_id for worker in kept):
        kept += [worker for worker in workers if worker.id == home_id]
    return kept


def _may_match_more(request: TokenizedRequest, workers: Sequence[WorkerView], matched_tokens: int) -> set[int]:
    """The positions of the workers that hold the next block, at any block size and in any tokenization profile."""
    caches = [worker.kv_cache for worker in workers]
    sizes = {cache.block_size for cache in caches}
    wanted = {
        _next_hash(each, size, matched_tokens) for each in (request, *request.variants.values()) for size in sizes
    }
    return {position for block_hash in wanted for position in holders(caches, block_hash)}


def _next_hash(request: TokenizedRequest, block_size: int, matched_tokens: int) -> int | None:
    """The block that a worker must hold to match more. A batch is judged by its first prompt."""
    chain = request.chains(block_size)[0]
    position = matched_tokens // block_size
    return chain.hashes[position] if position < chain.hittable else None
