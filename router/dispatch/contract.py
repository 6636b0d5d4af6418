"""What a caller of the dispatcher may rely on, whether the dispatcher is in its own process or in the supervisor.

    request = await dispatcher.open(arrival)
    attempt = await request.next(tokenized)   # waits in the queue; raises the final error
    attempt.prefill_done(); attempt.output(); attempt.end(facts)
    request.close(ending)

After an attempt that failed, call `next` again. Attempts report facts, and the dispatcher draws the conclusions.
"""

from collections.abc import Hashable, Mapping
from typing import Literal, Protocol

from msgspec import Struct, field

from worker.protocol.errors import RequestError
from worker.protocol.stream_events import Usage

from ..scheduling.request import StoredId, TokenizedRequest
from ..scheduling.tenants import ANYONE, Caller
from ..telemetry.request_log import Outcome
from ..telemetry.trace_context import TraceContext

ABORTED = "weights_update"
MAX_ERROR_CHARS = 300


class NoRetryError(RequestError):
    """The request has failed on a worker, and is not to be sent to another."""


class AbortedError(NoRetryError):
    """A hold for new weights has ended the request."""

    def __init__(self) -> None:
        super().__init__("the request was aborted for an update of the model's weights", status=503, code=ABORTED)


class Arrival(Struct):
    """What is known of a request before its body is read."""

    id: str
    path: str
    arrival_s: float
    caller: Caller = ANYONE
    trace: TraceContext | None = None  # only while tracing is on
    endpoints: frozenset[str] | None = None  # the only ones that a gateway allows, each as IP:PORT or IP
    takes_two_legs: bool = False  # whether its caller can send a split request


class Leg(Struct):
    """One worker's part of an attempt. An attempt has one leg, or two once prefill and decode are split."""

    role: Literal["prefill", "decode", "both"]
    worker_id: str
    shown_id: str  # what this request's client may know the worker as
    url: str
    headers: Mapping[str, str]  # that steer a request to it, such as to one data-parallel rank
    reason: str
    predicted_tokens: int
    tokenization: Hashable
    limit_headers: Mapping[str, str] | None = None  # for the reply: what is left of its tenant's limits
    transfer: str | None = None  # the protocol between two legs
    bootstrap_port: int | None = None  # of a prefill leg
    peer: tuple[str, int] | None = None  # the host and the port of a vLLM's peer tier, to copy from
    weights_version: str | None = None
    held_s: float = 0.0  # how long the request has waited at the router


class Breakage(Struct):
    """Why no whole reply came."""

    problem: str  # for the operator; it may name the worker's address
    unreachable: bool = False  # the request never got there
    timed_out: bool = False
    named_status: int | None = None  # by an error that the worker put in a reply of 200


class Facts(Struct):
    """What became of an attempt. With neither a status nor a breakage, its client has left."""

    status: int | None = None
    breakage: Breakage | None = None
    usage: Usage = field(default_factory=Usage)
    paced: bool = True  # false if a slow client held the worker back
    retry_after_s: float | None = None  # that a busy worker asked for
    client_left: bool = False  # before the reply's end
    own_fault: bool = False  # the router could not go on
    is_stale: bool = False  # the decode leg was not sent, since the prefill worker may have given up its KV


class Ending(Struct):
    """What became of a request, as its client saw it."""

    outcome: Outcome = "cancelled"
    status: int | None = None
    resumed: int = 0  # how often its stream went on after a break
    own_fault: bool = False  # it met an exception in the router
    error: str | None = None  # what its client was told, if the router itself ended it

    @classmethod
    def of_error(cls, error: RequestError) -> "Ending":
        ending = cls.of_status(error.status)
        ending.error = error.message[:MAX_ERROR_CHARS]
        return ending

    @classmethod
    def of_status(cls, status: int) -> "Ending":
        """For a reply that its client got whole."""
        if status < 400:
            return cls("served", status)
        return cls("refused" if status < 500 else "failed", status)


class OpenAttempt(Protocol):
    """One try at a request, with its load reserved on the worker of each leg."""

    @property
    def legs(self) -> tuple[Leg, ...]: ...

    @property
    def wants_body(self) -> bool:
        """Whether to call `show_body`, which the dispatcher needs for few requests."""

    def show_body(self, body: bytes, credentials: Mapping[str, str]) -> None: ...

    def prefill_leg_ended(self, facts: Facts) -> None:
        """Of an attempt with two legs. If that leg has failed, end the attempt with no facts of its own."""

    def prefill_done(self) -> None:
        """The worker has computed the prompt."""

    def output(self, is_tool_call: bool = False) -> None:
        """The first output is on its way to the client. A preamble is none."""

    def stored(self, ids: list[StoredId]) -> None:
        """The reply gives out these ids. Call it before the client can have them."""

    def end(self, facts: Facts) -> None: ...


class OpenRequest(Protocol):
    async def next(self, tokenized: TokenizedRequest) -> OpenAttempt:
        """Raises RequestError, or NoRetryError after an attempt that failed."""

    def close(self, ending: Ending) -> None:
        """Call it once, whatever happened. An attempt that has not ended counts as cancelled."""


class Dispatching(Protocol):
    async def open(self, arrival: Arrival) -> OpenRequest:
        """Raises RequestError for a request that is over a limit, and has then closed it."""
