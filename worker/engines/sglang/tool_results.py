"""SGLang puts the results of parallel tool calls in the order of the calls, for some models and templates."""

from itertools import groupby

from ...rendering.chat import Message
from ...rendering.media import Mark


def in_order_of_calls(messages: list[Message], *, only_with_media: bool) -> list[Message]:
    ordered: list[Message] = []
    for is_result, group in groupby(messages, key=lambda message: message["role"] in ("tool", "function")):
        run = list(group)
        if is_result and ordered and (not only_with_media or any(map(_has_media, run))):
            run = _sorted_run(run, ordered[-1])
        ordered += run
    return ordered


def _sorted_run(results: list[Message], answer: Message) -> list[Message]:
    """Only where each result belongs to a call of its own."""
    calls = answer.get("tool_calls", []) if answer["role"] == "assistant" else []
    positions = {call["id"]: position for position, call in enumerate(calls) if isinstance(call["id"], str)}
    answered = {result.get("tool_call_id") for result in results}
    if len(positions) < len(calls) or len(answered) < len(results) or not answered <= positions.keys():
        return results
    return sorted(results, key=lambda result: positions[result["tool_call_id"]])


def _has_media(message: Message) -> bool:
    content = message["content"]
    return isinstance(content, list) and any(isinstance(part.get("text"), Mark) for part in content)
