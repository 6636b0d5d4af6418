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


class _ServerInfo(Struct):
    kv_events: _EventsInfo | None = None
    page_size: int | None = None
    dp_size: int | None = None
    max_total_num_tokens: int | None = None


def _read_server_info(body: bytes) -> ServerInfo:
    """SGLang gives its sizes here even when it serves no metrics."""
    info = msgspec.json.decode(body, type=_ServerInfo)
    events = info.kv_events or _EventsInfo()
    return ServerInfo(
        ranks=events.dp_size or info.dp_size or 1,
        page_tokens=events.block_size or info.page_size or 0,
        capacity_tokens=info.max_total_num_tokens or 0,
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
        # The time is counted at a request's first token, and the tokens with each chunk of its prompt.
        Series("sglang:per_stage_req_latency_seconds_count", Figure.PREFILLS, only=_PREFILL_STAGE),
        Series("sglang:per_stage_req_latency_seconds_sum", Figure.PREFILL_S, only=_PREFILL_STAGE),
        Series("sglang:prefill_effective_tokens_total", Figure.PREFILL_TOKENS, only={"mode": ("input",)}),
    ),
)
