"""What SGLang does with a request's fields, beyond rendering them."""

from typing import Any

_IGNORED_WHEN_SERVING = ("add_generation_prompt", "add_special_tokens")


def skips_cache(body: dict[str, Any]) -> bool:
    """A cached block has no logits, so a completion that echoes the prompt's logprobs is computed whole."""
    return "messages" not in body and bool(body.get("echo") and body.get("logprobs"))


def tokenize_body(chat: dict[str, Any]) -> dict[str, Any]:
    """/tokenize obeys two fields that chats and completions ignore."""
    return {name: value for name, value in chat.items() if name not in _IGNORED_WHEN_SERVING}
