"""What one process knows beyond its finished requests, in a form that adds up over a router's processes."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from ..fleet.member import Member
from ..placement.divergence import SHOWN_PREFIXES, UnstablePrefix
from ..placement.shadow import Observation

if TYPE_CHECKING:
    from .services import Services


class WorkerVitals(Struct):
    checked: int = 0  # replies that were compared with the index
    drifted: dict[str, int] = {}
    drift_cause: str | None = None
    set_aside: str | None = None
    asked_because: str | None = None  # why its /tokenize is asked, which a serving process may have found by sampling


class Vitals(Struct):
    denied_retries: int = 0
    unrecorded: int = 0
    unrendered: dict[str, int] = {}
    refusals: dict[str, int] = {}
    observed: Observation | None = None
    queue_length: int = 0
    held_bytes: int = 0
    unstable: list[UnstablePrefix] = []
    workers: dict[str, WorkerVitals] = {}

    def counts(self) -> "Vitals":
        """What must outlive its process, so that no counter falls."""
        workers = {name: WorkerVitals(each.checked, each.drifted) for name, each in self.workers.items()}
        kept = self.denied_retries, self.unrecorded, self.unrendered, self.refusals, self.observed
        return Vitals(*kept, workers=workers)


def own_vitals(services: "Services") -> Vitals:
    return Vitals(
        services.retries.denied,
        services.recorder.dropped if services.recorder else 0,
        dict(services.intake.unrendered),
        dict(services.server.refusals),
        services.shadow.total if services.shadow else None,
        len(services.waiting.queue),
        services.server.held_bytes,
        services.journal.divergences.unstable(),
        {member.view.id: _worker_vitals(member) for member in services.fleet.members.values()},
    )


def _worker_vitals(member: Member) -> WorkerVitals:
    drift = member.view.holdings.drift
    asked_for = member.tokens.problem if member.tokens.source == "engine" else None
    return WorkerVitals(drift.checked, dict(drift.counts), drift.cause, member.view.set_aside, asked_for)


def total(parts: Iterable[Vitals], worker_ids: Iterable[str]) -> Vitals:
    """Workers that have left are left out."""
    summed = Vitals(workers={worker_id: WorkerVitals() for worker_id in worker_ids})
    for part in parts:
        summed.denied_retries += part.denied_retries
        summed.unrecorded += part.unrecorded
        summed.unrendered = _added(summed.unrendered, part.unrendered)
        summed.refusals = _added(summed.refusals, part.refusals)
        summed.queue_length += part.queue_length
        summed.held_bytes += part.held_bytes
        summed.unstable = sorted(summed.unstable + part.unstable, key=lambda each: -each.lost_tokens)[:SHOWN_PREFIXES]
        if part.observed:
            seen = summed.observed = summed.observed or Observation()
            seen.prompt_tokens += part.observed.prompt_tokens
            seen.cached_tokens += part.observed.cached_tokens
            seen.cache_aware_tokens += part.observed.cache_aware_tokens
        for worker_id, theirs in part.workers.items():
            if ours := summed.workers.get(worker_id):
                ours.checked += theirs.checked
                ours.drifted = _added(ours.drifted, theirs.drifted) if theirs.drifted else ours.drifted
                ours.drift_cause = ours.drift_cause or theirs.drift_cause
                ours.set_aside = ours.set_aside or theirs.set_aside
                ours.asked_because = ours.asked_because or theirs.asked_because
    return summed


def _added(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    return dict(Counter(first) + Counter(second))
