"""Which streams another worker can resume after a break, and the members of the body that ask it to."""

from typing import Any

COMPLETION_TOKENS = 16  # OpenAI's limit for a completion that names none
# Each of these makes the reply more than plain text, or makes it depend on where it began.
_UNSAFE_FIELDS = (
    "tools functions logprobs top_logprobs prompt_logprobs echo suffix structured_outputs guided_json guided_regex "
    "guided_choice guided_grammar json_schema regex ebnf use_beam_search return_token_ids truncate_prompt_tokens"
).split()
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")


def is_resumable(fields: dict[str, Any]) -> bool:
    if fields.get("stream") is not True or any(fields.get(name) for name in _UNSAFE_FIELDS):
        return False
    if any(fields.get(name) not in (None, 1) for name in ("n", "best_of")) or type(fields.get("logprobs")) is int:
        return False
    if fields.get("response_format") not in (None, {"type": "text"}):
        return False
    messages = fields.get("messages")
    if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
        return isinstance(fields.get("prompt"), str) and messages is None
    if fields.get("continue_final_message"):
        return isinstance(messages[-1].get("content"), str)
    return fields.get("add_generation_prompt") is not False


def continuing(fields: dict[str, Any], text: str) -> dict[str, Any]:
    """The members of the body that make a worker go on after `text`."""
    if not text:
        return {}
    messages = fields.get("messages")
    if not messages:
        return {"prompt": fields["prompt"] + text}
    if fields.get("continue_final_message"):
        return {"messages": [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]}
    reply = {"role": "assistant", "content": text}
    return {"messages": [*messages, reply], "continue_final_message": True, "add_generation_prompt": False}


def remaining_limits(fields: dict[str, Any], sent_tokens: int) -> dict[str, int]:
    """The request's limits on output tokens, less those that the client has had."""
    given = fields if "messages" in fields else {"max_tokens": COMPLETION_TOKENS} | fields
    return {name: given[name] - sent_tokens for name in _LIMIT_FIELDS if type(given.get(name)) is int}
