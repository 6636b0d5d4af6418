"""What one engine does differently from the others."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ..rendering.rules import ChatRules
from .cache_rules import CacheRules
from .transfers import KvTransfer

Body = dict[str, Any]


class LaunchFlags(Struct, frozen=True, kw_only=True):
    """How to start a stock engine so that it does each thing, in the words that a remedy uses."""

    caching: str
    block_size: str
    events: str
    counts: str
    metrics: str


class AdapterRoutes(Struct, frozen=True):
    """Where an engine loads and unloads LoRA adapters. Both take `lora_name`, and the first `lora_path`."""

    load_path: str
    unload_path: str
    needs: str  # how to start the engine so that it has them


class EngineProfile(Struct, frozen=True, kw_only=True, eq=False):
    """All that the router and the sidecar need to know of one kind of engine: rendering, routes, cache and quirks."""

    name: str  # as in `--engine`, in the feed, and in `owned_by` of /v1/models
    title: str
    chat: ChatRules
    health_path: str = "/health"
    pause_fails_health: bool = False  # while it is paused, that route answers 503
    pause_paths: tuple[str, ...] = ()  # routes that may say that it is asleep or paused, though it is healthy
    default_url: str | None = None
    flags: LaunchFlags | None = None
    cache: CacheRules | None = None  # for a sidecar; None if no sidecar can follow this engine
    adapters: AdapterRoutes | None = None
    transfer: KvTransfer | None = None  # how it splits prefill from decode
    info_path: str | None = None  # where a prefill worker gives its `disaggregation_bootstrap_port`
    # Routes that empty its caches. The first that it has is called, and then each of `further_reset_paths` that it has.
    reset_paths: tuple[str, ...] = ("/reset_prefix_cache", "/flush_cache")
    further_reset_paths: tuple[str, ...] = ()
    reset_needs: str = ""  # how to start it so that it has one
    announces_reset_late: bool = False  # only with its next step
    publishes_feed: bool = False  # by itself, with no sidecar
    holds_pins: bool = False  # otherwise a pinned prefix is kept cached by sending it again
    counts_in_header: bool = False  # so a stream gives its cached tokens without `include_usage`
    takes_stream_usage: bool = False  # known to accept `stream_options.include_usage`
    opens_after_prefill: bool = False  # a stream's bare role or `message_start` comes once the prompt is computed
    obeys_salt: bool = False  # in every release and on every route, so that it need not be checked
    once_unsalted_paths: tuple[str, ...] = ()  # on which some of its releases drop `cache_salt`
    omits_zero_count: bool = False  # on some routes, a miss has no count of cached tokens
    skips_cache: Callable[[Body], bool] = lambda body: False  # whether it computes this request's whole prompt
    tokenize_body: Callable[[Body], Body] = lambda chat: chat  # what its /tokenize needs to give the served tokens
