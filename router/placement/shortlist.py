"""Cuts a large fleet down to the few workers that could be the cheapest, with about one probe for each of the others.

A worker is left out if several others hold at least as much of the prompt, and are better placed by load and speed.
"""

from bisect import insort
from collections.abc import Mapping, Sequence
from operator import attrgetter

from .cost import PREFILL_WEIGHT
from .job import Job
from .view import WorkerView

SMALL_FLEET = 32  # up to this many, every worker is priced
RIVALS = 6

_busy_s = attrgetter("busy_s")


def shortlist(
    job: Job, workers: Sequence[WorkerView], home_id: str | None, held_s: Mapping[WorkerView, float], now_s: float
) -> list[WorkerView]:
    """It always has the longest match, and the worker with the id `home_id`."""
    if len(workers) <= SMALL_FLEET:
        return list(workers)
    work = PREFILL_WEIGHT * min(workers, key=_busy_s).match(job, now_s).work
    ordered = sorted(workers, key=lambda worker: worker.busy_s + work * worker.token_s + held_s.get(worker, 0.0))
    kept = ordered[:RIVALS]
    longest = sorted(worker.match(job, now_s).tokens for worker in kept)
    dialect, block_size, wanted = None, 0, None
    for worker in ordered[RIVALS:]:
        holdings = worker.holdings
        if holdings.block_size != block_size or (job.variants and worker.dialect != dialect):
            dialect, block_size = worker.dialect, holdings.block_size
            wanted = _next_hash(job.variants.get(dialect, job), block_size, longest[0])
        if (
            wanted is not None
            and holdings.may_hold(wanted)
            and (tokens := worker.match(job, now_s).tokens) > longest[0]
        ):
            kept.append(worker)
            insort(longest, tokens)
            del longest[0]
            block_size = 0
    if home_id and all(worker.id != home_id for worker in kept):
        kept += [worker for worker in workers if worker.id == home_id]
    return kept


def _next_hash(job: Job, block_size: int, matched_tokens: int) -> int | None:
    """The block that a worker must hold to match more. A batch is judged by its first prompt."""
    chain, position = job.chains(block_size)[0], matched_tokens // block_size
    return chain.hashes[position] if position < chain.hittable else None
