"""How vLLM renders a request."""

from ...rendering.rules import ChatRules

CHAT_RULES: ChatRules = "vllm"
