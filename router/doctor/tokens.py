"""Compares the router's tokens with those of a worker's `/tokenize`: first for text, and then for chats."""

from typing import Any

from .calls import CHAT, COMPLETIONS, CallError, Calls, Worker
from .findings import Finding

_TEXT = (
    "The quick brown fox didn't jump 1234567 times, at 3.14%.\n\n\tdef f(x):\n        return {'naïve': x}  # 路由 🙂 "
    "Привет <|im_start|> <|eot_id|> <s> [INST] <think> <tool_call>"
)
_QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
_CALL = {"id": "abcDEF123", "type": "function", "function": {"name": "weather", "arguments": '{"z": "Oslo", "a": 1}'}}
_FUNCTION = {
    "parameters": {"type": "object", "properties": {"z": {}, "a": {}}},
    "name": "weather",
    "description": "Sky",
}
_CHATS: dict[str, dict[str, Any]] = {
    "one question": {"messages": [_QUESTION]},
    "a system prompt and several turns": {
        "messages": [
            {"role": "system", "content": "Be brief. "},
            _QUESTION,
            {"role": "assistant", "content": "Rain."},
            {"role": "user", "content": [{"type": "text", "text": "And"}, {"type": "text", "text": "tomorrow?"}]},
        ]
    },
    "tools, a call and reasoning": {
        "tools": [{"type": "function", "function": _FUNCTION}],
        "messages": [
            _QUESTION,
            {"role": "assistant", "content": "", "reasoning": "I should look.", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "Rain."},
        ],
    },
}
_TOKENIZER_REMEDY = "give the router the worker's --model (or the engine's --tokenizer) and --revision"
_TEMPLATE_REMEDY = (
    "give the router and the worker the same --chat-template, and start the engine without "
    "--default-chat-template-kwargs and --chat-template-content-format"
)


def check_tokens(calls: Calls, worker: Worker, model: str | None) -> list[Finding]:
    tokenizer = _check_tokenizer(calls, worker, {"model": model, "prompt": _TEXT})
    if tokenizer.status != "ok":
        return [tokenizer, Finding("skipped", "template", "it can be compared only once the tokenizers agree")]
    return [tokenizer, _check_template(calls, worker, model)]


def _check_tokenizer(calls: Calls, worker: Worker, body: dict[str, Any]) -> Finding:
    ours = calls.explain(worker, COMPLETIONS, body).token_ids
    if ours is None:
        return Finding(
            "fault", "tokenizer", "the router has none for this worker, and matches on text", _TOKENIZER_REMEDY
        )
    try:
        theirs = calls.tokenize(worker, body)
    except CallError as error:
        if error.status in (None, 401, 403):
            raise
        return Finding("warning", "tokenizer", f"it cannot be compared: {error}", "let requests reach its /tokenize")
    if ours != theirs:
        detail = f"its tokenizer is not the router's: for plain text, {_difference(ours, theirs)}"
        return Finding("fault", "tokenizer", detail, _TOKENIZER_REMEDY)
    return Finding("ok", "tokenizer", f"it agrees with the router's on {len(ours)} tokens of text")


def _check_template(calls: Calls, worker: Worker, model: str | None) -> Finding:
    compared = 0
    for name, chat in _CHATS.items():
        body = chat | {"model": model}
        try:
            theirs = calls.tokenize(worker, body)
        except CallError as error:
            if error.status is None:
                raise
            continue  # the worker serves no such chat, so nothing can be mispredicted
        try:
            ours = calls.explain(worker, CHAT, body).token_ids
        except CallError as error:
            if error.status != 400:
                raise
            ours = None
        if ours != theirs:
            difference = "the router cannot render it" if ours is None else _difference(ours, theirs)
            detail = f"its chat template is not the router's: for a chat with {name}, {difference}"
            return Finding("fault", "template", detail, _TEMPLATE_REMEDY)
        compared += 1
    if not compared:
        return Finding("skipped", "template", "its /tokenize takes no chats")
    return Finding("ok", "template", f"it agrees with the router's on {compared} chats")


def _difference(ours: list[int], theirs: list[int]) -> str:
    shared = min(len(ours), len(theirs))
    position = next((index for index in range(shared) if ours[index] != theirs[index]), shared)
    return f"the router makes {len(ours)} tokens and the worker {len(theirs)}, and they part at token {position}"
