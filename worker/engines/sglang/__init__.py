"""Stock SGLang."""

from ...rendering.chat import MESSAGES
from ..profile import AdapterRoutes, EngineProfile, LaunchFlags
from ..transfers import BOOTSTRAP
from .cache import CACHE_RULES
from .chat import CHAT_RULES
from .requests import skips_cache, tokenize_body

SGLANG = EngineProfile(
    name="sglang",
    title="SGLang",
    takes_stream_usage=True,
    opens_after_prefill=True,
    once_unsalted_paths=(MESSAGES,),
    chat=CHAT_RULES,
    cache=CACHE_RULES,
    transfer=BOOTSTRAP,
    reset_paths=("/flush_cache?timeout=5",),
    info_path="/server_info",
    health_path="/ready",  # its /health generates a token, and takes a second or more
    pause_fails_health=True,
    default_url="http://127.0.0.1:30000",
    omits_zero_count=True,
    skips_cache=skips_cache,
    tokenize_body=tokenize_body,
    adapters=AdapterRoutes(
        "/load_lora_adapter", "/unload_lora_adapter", "--enable-lora, --max-lora-rank and --lora-target-modules"
    ),
    flags=LaunchFlags(
        caching="no --disable-radix-cache",
        block_size="--page-size",
        events=(
            """--kv-events-config '{"publisher":"zmq","""
            """"endpoint":"tcp://127.0.0.1:5557","replay_endpoint":"tcp://127.0.0.1:5657"}'"""
        ),
        counts="--enable-cache-report",
        metrics="--enable-metrics",
    ),
)
