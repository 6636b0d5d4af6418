"""Stock vLLM."""

from ...rendering.chat import MESSAGES
from ..profile import AdapterRoutes, EngineProfile, LaunchFlags
from ..transfers import NIXL
from .cache import CACHE_RULES
from .chat import CHAT_RULES
from .requests import skips_cache, tokenize_body

VLLM = EngineProfile(
    name="vllm",
    title="vLLM",
    takes_stream_usage=True,
    opens_after_prefill=True,
    once_unsalted_paths=(MESSAGES,),
    chat=CHAT_RULES,
    cache=CACHE_RULES,
    transfer=NIXL,
    reset_paths=("/reset_prefix_cache?reset_external=true",),
    further_reset_paths=("/reset_encoder_cache",),
    reset_needs="VLLM_SERVER_DEV_MODE=1",
    announces_reset_late=True,
    pause_paths=("/is_sleeping", "/is_paused"),  # both exist only under VLLM_SERVER_DEV_MODE, as do /sleep and /pause
    default_url="http://127.0.0.1:8000",
    skips_cache=skips_cache,
    tokenize_body=tokenize_body,
    adapters=AdapterRoutes(
        "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    ),
    flags=LaunchFlags(
        caching="--enable-prefix-caching",
        block_size="--block-size",
        events=(
            """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
            """"endpoint":"tcp://127.0.0.1:5557","replay_endpoint":"tcp://127.0.0.1:5657"}'"""
        ),
        counts="--enable-prompt-tokens-details",
        metrics="no --disable-log-stats",
    ),
)
