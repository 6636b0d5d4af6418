"""Prices a request whose prompt one worker computes for another to decode."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from .cost import Candidate, ScoringContext, score
from .kv_cache import Match
from .link import Link
from .prefill import HOST_TOKEN_WORK
from .traffic_split import TrafficSplit
from .worker_view import WorkerView

# Until a handoff has been timed, it counts as this share of computing the tokens: 25 GB/s for an 8B model on an H100.
ASSUMED_SHARE = 0.2
HANDOFF_WORK = 400  # and the decode worker's own first step, as tokens of prefill


class Prefillers(Struct):
    """The prefill workers that a request may use."""

    workers: Sequence[WorkerView]
    mode: Literal["auto", "always", "never"] = "auto"
    split: TrafficSplit | None = None  # between their pools

    def by_pairing(self) -> dict[Hashable, list[WorkerView]]:
        groups: dict[Hashable, list[WorkerView]] = {}
        for worker in self.workers:
            groups.setdefault(worker.peering.pairing, []).append(worker)
        return groups


def with_splits(
    whole: list[Candidate],
    matches: list[Match],
    legs: Mapping[Hashable, Candidate],
    always: bool,
    link_of: Callable[[WorkerView], Link],
    context: ScoringContext,
) -> list[Candidate]:
    """Each worker as a decode worker, where that is the cheaper way to use it. `matches` count no copies.

    `legs` has the best prefill worker of each pairing.
    """
    workers = [candidate.worker for candidate in whole]
    received = [
        _received(worker, match, link_of(worker), context.now_s) for worker, match in zip(workers, matches, strict=True)
    ]
    candidates = []
    for unsplit, decode in zip(whole, score(workers, received, context), strict=True):
        peering = decode.worker.peering
        leg = legs.get(peering.pairing)
        if leg:
            decode.prefill_leg = leg
            overlap_s = min(decode.queue_s, leg.queue_s + leg.own_s)  # its own queue drains meanwhile
            decode.queue_s -= overlap_s
            decode.cost_s += leg.cost_s - leg.decode_s - overlap_s
        is_split = leg and (always or peering.needs_partner or decode.cost_s < unsplit.cost_s)
        candidates.append(decode if is_split else unsplit)
    return candidates


def _received(worker: WorkerView, match: Match, link: Link, now_s: float) -> Match:
    """Only what the decode worker lacks is sent."""
    tokens = match.request.tokens - match.tokens
    seconds = None if link.is_due(now_s) else link.seconds(tokens)
    if seconds is None:
        seconds = worker.token_s * (ASSUMED_SHARE * tokens + HANDOFF_WORK)
    return replace(match, work=1 + HOST_TOKEN_WORK * match.host_tokens, transfer_s=seconds, is_received=True)
