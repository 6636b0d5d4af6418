"""Stock vLLM."""

from ..profile import EngineProfile, LaunchFlags
from .cache import CACHE_RULES
from .chat import CHAT_RULES

VLLM = EngineProfile(
    name="vllm",
    title="vLLM",
    chat=CHAT_RULES,
    cache=CACHE_RULES,
    default_url="http://127.0.0.1:8000",
    flags=LaunchFlags(
        caching="--enable-prefix-caching",
        block_size="--block-size",
        events=(
            """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
            """"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'"""
        ),
        counts="--enable-prompt-tokens-details",
        metrics="no --disable-log-stats",
    ),
)
