"""The shapes of the admin port's replies, for the OpenAPI document. A reply may have more members than these."""

from typing import Any

from msgspec import Struct

from ..replication.revisions import Entry
from ..warmup.adapters import AdapterStatus
from ..warmup.pins import PinStatus


class ErrorDetail(Struct):
    """`param` names the field that is wrong."""

    message: str
    type: str
    param: str | None
    code: str | None


class Error(Struct):
    error: ErrorDetail


class Worker(Struct):
    id: str
    url: str
    model: str | None
    models: list[str]
    pool: str
    engine: str | None
    state: str
    index: str
    in_flight: int
    cached_blocks: int
    problems: list[str]


class Workers(Struct):
    workers: list[Worker]


class WorkerChange(Struct):
    """`revision` is null on a router without a fleet file."""

    revision: int | None
    changes: list[str]


class Drained(Struct):
    workers: list[str]
    drained: bool


class Adapters(Struct):
    adapters: list[AdapterStatus]


class Spec(Struct):
    """`models` is as in the fleet file. During a rollout, it is what the fleet is moving to."""

    revision: int | None
    models: list[dict[str, Any]]


class HistoryEntry(Entry, frozen=True):
    """Only a revision that is `kept` can be shown or returned to."""

    kept: bool = False
    changes: list[str] | None = None


class History(Struct):
    revision: int
    history: list[HistoryEntry]


class ModelRollout(Struct):
    model: str
    revision: int
    step: int
    steps: list[float]
    percent: float
    paused: bool
    message: str


class Rollout(Struct):
    """`revision` is the last one that was complete, and `target` the latest while any rollout runs."""

    revision: int | None
    target: int | None
    state: str
    models: list[ModelRollout]
    history: list[Entry]
    drained: list[str]


class Revised(Rollout):
    """`started` says whether there is a new revision. `stopped` has the revisions whose rollouts were ended."""

    started: bool
    stopped: list[int]
    changes: list[str]
    dropped: list[str]


class Plan(Struct):
    """`dropped` has the models that would no longer be served, and `running` a revision that is in the way."""

    revision: int
    changes: list[str]
    dropped: list[str]
    running: int | None


class Pins(Struct):
    pins: list[PinStatus]


class Unpinned(Struct):
    name: str
    removed: bool


class ModelWeights(Struct):
    """`failed` has the workers that get no requests, and why. Those in `unknown` have joined or restarted since."""

    model: str | None
    version: str | None
    held: bool
    held_since: float | None
    failed: dict[str, str]
    unknown: list[str]


class AllWeights(Struct):
    weights: list[ModelWeights]


class Reset(Struct):
    model: str | None
    workers: list[str]
