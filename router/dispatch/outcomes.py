"""What one attempt's facts mean, before they are compared with those of the request's other attempts."""

from enum import Enum, auto

from .contract import Facts

BUSY_STATUSES = (429, 503)
DOUBTFUL_STATUSES = (401, 403, 404)
_NOT_IMPLEMENTED = 501


class Outcome(Enum):
    SERVED = auto()
    REQUEST_FAULT = auto()  # any worker would answer so
    BUSY = auto()
    DOUBTFUL = auto()  # the worker's fault if another worker serves the request, and otherwise the request's
    WORKER_FAULT = auto()  # unless another worker fails alike
    CANCELLED = auto()
    OWN_FAULT = auto()  # the router's


RETRIED = (Outcome.BUSY, Outcome.DOUBTFUL, Outcome.WORKER_FAULT)


def outcome_of(facts: Facts, has_output: bool) -> Outcome:
    if facts.own_fault:
        return Outcome.OWN_FAULT
    if facts.breakage:
        named = facts.breakage.named_status
        if has_output or named is None:
            return Outcome.WORKER_FAULT
        if named in BUSY_STATUSES:
            return Outcome.BUSY
        # vLLM has labelled its own exceptions 400 in error events, so that label is not believed.
        return Outcome.DOUBTFUL if named < 500 else Outcome.WORKER_FAULT
    if facts.status is None or facts.client_left:
        return Outcome.CANCELLED
    return _outcome_of_status(facts.status)


def may_be_retried(status: int) -> bool:
    return status >= 400 and _outcome_of_status(status) in RETRIED


def _outcome_of_status(status: int) -> Outcome:
    if status < 300:
        return Outcome.SERVED
    if status in BUSY_STATUSES:
        return Outcome.BUSY
    if status in DOUBTFUL_STATUSES:
        return Outcome.DOUBTFUL
    return Outcome.REQUEST_FAULT if status < 500 or status == _NOT_IMPLEMENTED else Outcome.WORKER_FAULT


def problem_of(facts: Facts) -> str:
    """A failure in the operator's words. Two attempts failed alike if these are equal."""
    return facts.breakage.problem if facts.breakage else f"HTTP {facts.status}"
