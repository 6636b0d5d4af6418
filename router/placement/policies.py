"""The policies. Each gives an offer a key; the lowest wins."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line reads the names here, and must start quickly
    from .cost import Offer
    from .job import Job

DEFAULT_POLICY = "cache_aware"

Policy = Callable[["Offer", "Job"], tuple[float, ...]]

POLICIES: dict[str, Policy] = {
    "cache_aware": lambda offer, job: (offer.cost_s,),
    "longest_match": lambda offer, job: (-offer.match.tokens, offer.worker.requests),
    "least_load": lambda offer, job: (offer.worker.requests,),
    "round_robin": lambda offer, job: (offer.worker.last_turn,),
    "consistent_hash": lambda offer, job: (offer.worker.rank(job.traits.conversation or job.key),),
}
BASELINE_POLICIES = ("least_load", "round_robin")  # chosen for having no affinity
MATCHING_POLICIES = ("cache_aware", "longest_match")
