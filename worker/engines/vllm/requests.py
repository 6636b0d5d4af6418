"""What vLLM does with a request's fields, beyond rendering them."""

from typing import Any


def skips_cache(body: dict[str, Any]) -> bool:
    """A cached block has no logits, so a request for the prompt's logprobs is computed whole."""
    if body.get("prompt_logprobs") is not None or body.get("prompt_logprob_token_ids") is not None:
        return True
    if not body.get("echo"):
        return False
    if "messages" in body:  # a chat's `top_logprobs` defaults to 0, which counts as given
        return body.get("top_logprobs", 0) is not None
    return body.get("logprobs") is not None


def tokenize_body(chat: dict[str, Any]) -> dict[str, Any]:
    """/tokenize silently drops what its schema lacks, so those fields go under names that every release reads."""
    if "messages" not in chat:
        return chat
    given = chat.get("chat_template_kwargs")
    kwargs = dict(given) if isinstance(given, dict) else {}
    kwargs |= {name: chat[name] for name in ("documents", "reasoning_effort") if name in chat}
    if "reasoning_effort" in chat:
        kwargs.setdefault("enable_thinking", chat["reasoning_effort"] != "none")
    body = chat | {"messages": [_with_reasoning(message) for message in chat["messages"]]}
    if not body.get("tools"):
        body.pop("tools", None)
    return body | {"chat_template_kwargs": kwargs} if kwargs else body


def _with_reasoning(message: object) -> object:
    if isinstance(message, dict) and message.get("reasoning_content") is not None and message.get("reasoning") is None:
        return message | {"reasoning": message["reasoning_content"]}
    return message
