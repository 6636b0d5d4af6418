"""How vLLM describes its cache."""

from ..cache_rules import CacheRules, Figure, Series

_CONFIG = "vllm:cache_config_info"

CACHE_RULES = CacheRules(
    radix=False,
    rank_label="engine",
    series=(
        Series("vllm:prefix_cache_queries_total", Figure.PROMPT_TOKENS),
        Series("vllm:prefix_cache_hits_total", Figure.DEVICE_HIT_TOKENS),
        Series("vllm:external_prefix_cache_hits_total", Figure.HOST_HIT_TOKENS),
        Series("vllm:num_requests_waiting", Figure.WAITING),
        Series("vllm:num_requests_running", Figure.RUNNING),
        Series("vllm:kv_cache_usage_perc", Figure.USAGE),
        Series("vllm:gpu_cache_usage_perc", Figure.USAGE),
        Series(_CONFIG, Figure.PAGE_TOKENS, value_label="block_size"),
        Series(_CONFIG, Figure.CAPACITY_TOKENS, value_label="kv_cache_size_tokens"),
        Series(_CONFIG, Figure.PAGES_OF_ALL_RANKS, value_label="num_gpu_blocks"),
        Series(_CONFIG, Figure.CACHING_OFF, only={"enable_prefix_caching": ("False",)}),
        Series("vllm:spec_decode_num_drafts_total", Figure.SPECULATES),
        # These move together, when a request ends.
        Series("vllm:request_prefill_time_seconds_count", Figure.PREFILLS),
        Series("vllm:request_prefill_time_seconds_sum", Figure.PREFILL_S),
        Series("vllm:request_prefill_kv_computed_tokens_sum", Figure.PREFILL_TOKENS),
    ),
)
