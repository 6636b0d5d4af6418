"""Compares the router's tokens with those of a worker's `/tokenize`: first for text, and then for chats."""

from typing import Any

from worker.rendering.chat import CHAT, COMPLETIONS

from ...fleet.token_probes import CHATS, TEXT, describe_difference
from ...fleet.token_source import ASKS
from .calls import CallError, Calls, Worker
from .findings import Finding

_TOKENIZER_REMEDY = "give the router the worker's --model (or the engine's --tokenizer) and --revision"
_TEMPLATE_REMEDY = (
    "give the router and the worker the same --chat-template, and start the engine without "
    "--default-chat-template-kwargs and --chat-template-content-format"
)


def check_tokens(calls: Calls, worker: Worker, model: str | None) -> list[Finding]:
    if worker.tokenizer == "engine":
        return _findings_for_engine_tokens(worker)
    tokenizer = _check_tokenizer(calls, worker, {"model": model, "prompt": TEXT})
    if tokenizer.status != "ok":
        return [tokenizer, Finding("skipped", "template", "it can be compared only once the tokenizers agree")]
    return [tokenizer, _check_template(calls, worker, model)]


def _findings_for_engine_tokens(worker: Worker) -> list[Finding]:
    """The router gets this worker's tokens from `/tokenize`. If a difference forced that, it is worth a warning."""
    findings = {
        name: Finding("ok", name, "the router asks the worker for tokens") for name in ("tokenizer", "template")
    }
    for problem in worker.problems:
        if ASKS in problem:
            name = "template" if problem.startswith("its chat template") else "tokenizer"
            remedy = _TEMPLATE_REMEDY if name == "template" else _TOKENIZER_REMEDY
            findings[name] = Finding("warning", name, problem.partition(ASKS)[0] + ASKS, remedy)
    return list(findings.values())


def _check_tokenizer(calls: Calls, worker: Worker, body: dict[str, Any]) -> Finding:
    ours = calls.explain(worker, COMPLETIONS, body).token_ids
    if ours is None:
        detail = "the router has none for this worker, and matches on text"
        return Finding("fault" if worker.feed else "warning", "tokenizer", detail, _TOKENIZER_REMEDY)
    try:
        theirs = calls.tokenize(worker, body)
    except CallError as error:
        if error.status in (None, 401, 403):
            raise
        remedy = "let requests reach its /tokenize, if it has one that reads `prompt`"
        return Finding("warning", "tokenizer", f"it cannot be compared: {error}", remedy)
    if ours != theirs:
        detail = f"its tokenizer is not the router's: for plain text, {describe_difference(ours, theirs)}"
        return Finding("fault", "tokenizer", detail, _TOKENIZER_REMEDY)
    return Finding("ok", "tokenizer", f"it agrees with the router's on {len(ours)} tokens of text")


def _check_template(calls: Calls, worker: Worker, model: str | None) -> Finding:
    compared = 0
    for name, chat in CHATS.items():
        body = chat | {"model": model}
        try:
            theirs = calls.tokenize(worker, worker.profile.tokenize_body(body))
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
            difference = "the router cannot render it" if ours is None else describe_difference(ours, theirs)
            detail = f"its chat template is not the router's: for a chat with {name}, {difference}"
            return Finding("fault", "template", detail, _TEMPLATE_REMEDY)
        compared += 1
    if not compared:
        return Finding("skipped", "template", "its /tokenize takes no chats")
    return Finding("ok", "template", f"it agrees with the router's on {compared} chats")
