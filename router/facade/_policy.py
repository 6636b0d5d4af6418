"""A user's own rule for choosing a worker."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol


class Candidate(Protocol):
    """A worker that may take the request."""

    @property
    def id(self) -> str: ...

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt it is expected to find in its cache."""

    @property
    def in_flight(self) -> int:
        """Its running requests, from every router."""

    @property
    def cost_s(self) -> float:
        """The score that `cache_aware` minimises: queueing, weighted prefill, decode and eviction."""

    @property
    def pending_tokens(self) -> int:
        """The uncached prompt tokens of its requests that have no first token yet. Other routers' are estimated."""

    @property
    def active_tokens(self) -> int:
        """The KV that its requests would hold with this one among them, a shared prefix counted once. An estimate."""

    @property
    def waiting(self) -> int:
        """The requests in its engine's own queue, by its last load report."""

    @property
    def kv_usage(self) -> float:
        """The share of its KV cache that is in use, from 0 to 1, by its last load report. 0 if that is unknown."""


class PolicyRequest(Protocol):
    """The request that is being placed."""

    @property
    def prompt_tokens(self) -> int:
        """0 for a route whose prompt is not matched, such as embeddings."""

    @property
    def max_tokens(self) -> int | None: ...

    @property
    def model(self) -> str | None: ...

    @property
    def tenant(self) -> str | None: ...

    @property
    def priority(self) -> str:
        """`interactive`, `standard` or `batch`."""

    @property
    def streamed(self) -> bool: ...

    @property
    def conversation(self) -> int:
        """A hash that is the same on each turn of a conversation."""

    def block_hashes(self, block_size: int) -> Sequence[int]:
        """One for each full block of the prompt, or of a batch's first. Equal hashes mean an equal prefix."""


class Policy(ABC):
    """Subclass it, and name the subclass in `--policy`, in the fleet file's `policies`, or in an entry point."""

    holds: bool = True
    """Whether requests may wait at the router. If not, each is offered once and sent at once."""

    @abstractmethod
    def choose(self, request: PolicyRequest, candidates: Sequence[Candidate]) -> Candidate:
        """Returns one of `candidates`, which are never empty.

        It runs on the router's event loop, so it must be quick. A request that waits in the queue is offered again.
        If it raises, or returns anything else, `cache_aware` decides that request.
        """
