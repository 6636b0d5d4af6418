"""How a stock engine describes its cache and its load, as a sidecar needs to know it."""

from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct


class Figure(Enum):
    """What a sidecar can learn from an engine's metrics."""

    # Of the whole engine: the sum over all series.
    PROMPT_TOKENS = auto()
    DEVICE_HIT_TOKENS = auto()
    HOST_HIT_TOKENS = auto()
    # Of one data-parallel rank.
    WAITING = auto()
    RUNNING = auto()
    USAGE = auto()  # the share of the KV that running requests hold
    PAGE_TOKENS = auto()
    CAPACITY_TOKENS = auto()
    PAGES_OF_ALL_RANKS = auto()
    CACHING_OFF = auto()
    STATE_SLOTS = auto()  # above 0 only for a model with state-space layers
    SPECULATES = auto()  # present only under speculative decoding
    PREFILLS = auto()
    PREFILL_TOKENS = auto()
    PREFILL_S = auto()


class Series(Struct, frozen=True):
    """Where one figure stands in `/metrics`. A label that is absent counts as empty."""

    name: str
    figure: Figure
    only: dict[str, tuple[str, ...]] = {}  # the values that these labels must have
    unless: dict[str, tuple[str, ...]] = {}  # and those that these must not have
    value_label: str | None = None  # an info metric has its numbers in labels

    def selects(self, labels: dict[str, str]) -> bool:
        if any(labels.get(label, "") in values for label, values in self.unless.items()):
            return False
        return all(labels.get(label, "") in values for label, values in self.only.items())


class ServerInfo(Struct, frozen=True, kw_only=True):
    """What an engine says of its cache outside its metrics. A size that it does not give is 0."""

    ranks: int
    page_tokens: int
    capacity_tokens: int  # of each rank
    hybrid: bool  # it has sliding-window or state-space layers with a cache of their own
    speculative: bool


class InfoRoute(Struct, frozen=True):
    """An engine's route that gives its `ServerInfo`, such as SGLang's `/server_info`."""

    path: str
    read: Callable[[bytes], ServerInfo]  # raises ValueError


class CacheRules(Struct, frozen=True, kw_only=True):
    """One engine's kind of cache, and the metrics in which a sidecar finds its sizes and load."""

    # A radix cache holds each page once and drops leaves first, so its small pages can be grouped into blocks.
    radix: bool
    series: tuple[Series, ...]
    rank_label: str
    lazy_counters: bool = False  # a counter is left out of the metrics until it first moves
    info_route: InfoRoute | None = None
