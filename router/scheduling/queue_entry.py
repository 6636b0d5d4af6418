"""A request in the hold queue, and what it leaves with."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from worker.protocol.errors import RequestError

from .cost import Candidate
from .disaggregation import Prefillers
from .placer import Decision
from .request import Priority, TokenizedRequest
from .residents import Resident
from .traffic_split import Sample, TrafficSplit
from .worker_view import InFlightRequest, WorkerView


class Placed(Struct):
    """A request that has left the queue, with its load reserved."""

    decision: Decision
    active: InFlightRequest
    sample: Sample | None
    prefill: "Placed | None" = None  # its other leg, if it is split


class QueueEntry:
    """`workers` gives those that may take the request now, and `prefillers` those that may compute its prompt.

    `settle` is called once, with the outcome. Each is given the time.
    """

    __slots__ = (
        "arrival_s",
        "candidate",
        "decided_s",
        "due_s",
        "has_place",
        "holds",
        "is_counted",
        "is_recognised",
        "may_pause",
        "overtakes",
        "paused_at_s",
        "paused_s",
        "prefillers",
        "priority",
        "request",
        "request_id",
        "returning",
        "settle",
        "split",
        "start_s",
        "stranded_s",
        "tenant",
        "tenant_rank",
        "workers",
    )

    def __init__(
        self,
        request: TokenizedRequest,
        priority: Priority,
        workers: Callable[[float], Sequence[WorkerView]],
        settle: Callable[[Placed | RequestError, float], None],
        split: TrafficSplit | None = None,
        may_pause: bool = True,
        request_id: str = "",
        prefillers: Callable[[float], Prefillers | None] | None = None,
    ) -> None:
        self.prefillers = prefillers
        self.split = split
        self.holds = False  # whether its policy does
        self.request = request
        self.tenant = request.traits.tenant
        self.priority = priority
        self.workers = workers
        self.settle = settle
        self.arrival_s = self.due_s = self.decided_s = 0.0
        self.start_s: float | None = None  # when it may go, once it fits
        self.stranded_s: float | None = None  # since when no worker has been ready for it
        self.tenant_rank = 0  # how many requests its tenant would have on workers, once this one's turn has come
        self.overtakes = False  # whether fairness has put it ahead of a request that was due long before it
        self.candidate: Candidate  # of the worker that it waits for
        # For admission:
        self.may_pause = may_pause
        self.request_id = request_id
        self.is_recognised = False  # whether `returning` has been looked for
        self.returning: Resident | None = None  # its conversation, if that has returned quickly
        self.is_counted = False  # as evidence for or against thrash
        self.has_place = False  # among the residents, until it is sent
        self.paused_at_s = self.paused_s = 0.0
