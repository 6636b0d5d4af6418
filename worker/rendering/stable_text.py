"""The text on which a body is matched when its tokens are unknown. A conversation's later turns begin with it."""

from typing import Any

import msgspec

from .messages import BILLING_HEADER

_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")


def stable_text(fields: dict[str, Any]) -> bytes:
    """The prompt's members in the order that templates put them, without what clients change from turn to turn.

    That is a billing line, the cache marks that move to the newest message, and deferred tools, which a client adds
    as the model asks for them. Any JSON object is accepted.
    """
    tools = fields.get("tools")
    if isinstance(tools, list):
        tools = [_stable_block(tool) for tool in tools if not _is_deferred(tool)]
    turns = [_stable_content(fields.get(name)) for name in ("system", "instructions", "messages", "input")]
    return msgspec.json.encode([member for member in (tools, *turns, fields.get("prompt")) if member])


def _is_deferred(tool: object) -> bool:
    return isinstance(tool, dict) and bool(tool.get("defer_loading") or _is_deferred(tool.get("function")))


def _stable_content(content: object) -> object:
    """A single text is a string, since a client wraps one in a block only while it carries a cache mark."""
    if isinstance(content, str):
        return content.partition("\n")[2] if content.startswith(BILLING_HEADER) else content
    if not isinstance(content, list):
        return content
    blocks = [block for block in map(_stable_block, content) if block != ""]
    return blocks[0] if len(blocks) == 1 and isinstance(blocks[0], str) else blocks


def _stable_block(block: object) -> object:
    if not isinstance(block, dict):
        return block
    if block.get("type") == "text" and isinstance(block.get("text"), str):
        return _stable_content(block["text"])
    kept = {key: value for key, value in block.items() if key not in _CACHE_MARKS}
    return kept | {"content": _stable_content(kept["content"])} if "content" in kept else kept
