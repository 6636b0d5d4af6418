"""How SGLang describes its cache."""

import msgspec
from msgspec import Struct

from ..cache_rules import CacheRules, Figure, InfoRoute, Series, ServerInfo

_Labels = dict[str, tuple[str, ...]]

_OFF_DEVICE: _Labels = {"cache_source": ("host", "storage")}
_ALL_PRIORITIES: _Labels = {"priority": ("",)}  # the sum of the series that name a priority
_PREFILL_STAGE: _Labels = {"stage": ("prefill_forward",)}


class _EventsInfo(Struct):
    block_size: int | None = None
    dp_size: int | None = None


class _Memory(Struct):
    token_capacity_swa: int | None = None
    token_capacity_window: dict[str, int] | None = None


class _SchedulerState(Struct):
    memory_usage: _Memory | None = None


class _ServerInfo(Struct):
    kv_events: _EventsInfo | None = None
    page_size: int | None = None
    dp_size: int | None = None
    max_total_num_tokens: int | None = None
    internal_states: list[_SchedulerState] = []
    uses_mamba_radix_cache: bool | None = None
    speculative_algorithm: str | None = None


def _read_server_info(body: bytes) -> ServerInfo:
    """SGLang gives its sizes here even when it serves no metrics. Its events say nothing of windows or states."""
    info = msgspec.json.decode(body, type=_ServerInfo)
    events = info.kv_events or _EventsInfo()
    memories = [state.memory_usage for state in info.internal_states if state.memory_usage]
    windowed = any(memory.token_capacity_swa or memory.token_capacity_window for memory in memories)
    return ServerInfo(
        ranks=events.dp_size or info.dp_size or 1,
        page_tokens=events.block_size or info.page_size or 0,
        capacity_tokens=info.max_total_num_tokens or 0,
        hybrid=windowed or bool(info.uses_mamba_radix_cache),
        speculative=bool(info.speculative_algorithm),
    )


CACHE_RULES = CacheRules(
    radix=True,
    rank_label="dp_rank",
    lazy_counters=True,
    info_route=InfoRoute("/server_info", _read_server_info),
    series=(
        Series("sglang:prompt_tokens_total", Figure.PROMPT_TOKENS),
        Series("sglang:cached_tokens_total", Figure.DEVICE_HIT_TOKENS, unless=_OFF_DEVICE),
        Series("sglang:cached_tokens_total", Figure.HOST_HIT_TOKENS, only=_OFF_DEVICE),
        Series("sglang:num_queue_reqs", Figure.WAITING, only=_ALL_PRIORITIES),
        Series("sglang:num_running_reqs", Figure.RUNNING, only=_ALL_PRIORITIES),
        Series("sglang:token_usage", Figure.USAGE, only=_ALL_PRIORITIES),
        Series("sglang:page_size", Figure.PAGE_TOKENS, only=_ALL_PRIORITIES),
        Series("sglang:max_total_num_tokens", Figure.CAPACITY_TOKENS, only=_ALL_PRIORITIES),
        # `uses_mamba_radix_cache` covers only a list of architectures. These three add up to the pool.
        Series("sglang:mamba_available_tokens", Figure.STATE_SLOTS),
        Series("sglang:mamba_evictable_tokens", Figure.STATE_SLOTS),
        Series("sglang:mamba_used_tokens", Figure.STATE_SLOTS),
        # The time is counted at a request's first token, and the tokens with each chunk of its prompt.
        Series("sglang:per_stage_req_latency_seconds_count", Figure.PREFILLS, only=_PREFILL_STAGE),
        Series("sglang:per_stage_req_latency_seconds_sum", Figure.PREFILL_S, only=_PREFILL_STAGE),
        Series("sglang:prefill_effective_tokens_total", Figure.PREFILL_TOKENS, only={"mode": ("input",)}),
    ),
)
