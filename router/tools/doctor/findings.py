"""What a check found, and the remedies that several checks give."""

from collections.abc import Callable
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from worker.engines import STOCK_ENGINES
from worker.engines.profile import LaunchFlags

Status = Literal["ok", "skipped", "warning", "fault"]


class Finding(Struct, frozen=True):
    """The result of one check: a line of the doctor's output."""

    status: Status
    check: str
    detail: str
    remedy: str | None = None
    worker: str | None = None


def start_with(purpose: Callable[[LaunchFlags], str], engine: str | None) -> str:
    """A remedy such as "start vLLM with --block-size". For an unknown engine, it lists every stock engine's flags."""
    profiles = [STOCK_ENGINES[engine]] if engine in STOCK_ENGINES else STOCK_ENGINES.values()
    return "start " + ", or ".join(f"{each.title} with {purpose(each.flags)}" for each in profiles if each.flags)


def publish_events(engine: str | None) -> str:
    """An engine connects to a loopback endpoint, so its sidecar must bind it."""
    sidecar = "warmroute sidecar --events tcp://127.0.0.1:5557 --events-bind --replay tcp://127.0.0.1:5657"
    return f"{start_with(attrgetter('events'), engine)}, and run `{sidecar}` on the same host, with its --engine-url"


COUNT_FLAGS = attrgetter("counts")
CACHE_FLAGS = attrgetter("caching")
BLOCK_FLAGS = attrgetter("block_size")
METRIC_FLAGS = attrgetter("metrics")
