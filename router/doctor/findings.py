"""What a check found, and the remedies that several checks give."""

from typing import Literal

from msgspec import Struct

Status = Literal["ok", "skipped", "warning", "fault"]


class Finding(Struct, frozen=True):
    status: Status
    check: str
    detail: str
    remedy: str | None = None
    worker: str | None = None


EVENT_FLAGS = {
    "vllm": (
        """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
        """"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'"""
    ),
    "sglang": """--kv-events-config '{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'""",
}
COUNT_FLAGS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}
CACHE_FLAGS = {"vllm": "--enable-prefix-caching", "sglang": "no --disable-radix-cache"}
BLOCK_FLAGS = {"vllm": "--block-size", "sglang": "--page-size"}
_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}


def start_with(flags: dict[str, str], engine: str | None) -> str:
    """For an engine of unknown make, both engines' flags."""
    known = [engine] if engine in flags else list(flags)
    return "start " + ", or ".join(f"{_NAMES[name]} with {flags[name]}" for name in known if name)
