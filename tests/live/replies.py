"""Reads an engine's own counts from a reply on any route, streamed or whole, with none of the router's code."""

import json
from typing import NamedTuple

from tests.live.conversations import MESSAGES, RESPONSES


class Reply(NamedTuple):
    text: str  # of a chat or a completion; empty on the other routes
    prompt_tokens: int
    cached_tokens: int


def read_reply(path, response):
    assert response.is_success, response.text
    documents = _documents(response)
    usage = {}
    for document in documents:
        assert not document.get("error"), document
        usage |= (document.get("response") or document.get("message") or document).get("usage") or {}
    if path == MESSAGES:
        cached_tokens = usage.get("cache_read_input_tokens", 0)  # SGLang leaves out a zero
        prompt_tokens = usage["input_tokens"] + cached_tokens + usage.get("cache_creation_input_tokens", 0)
        return Reply("", prompt_tokens, cached_tokens)
    if path == RESPONSES:
        return Reply("", usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"])
    text = "".join(_text(choice) for document in documents for choice in document["choices"])
    return Reply(text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


def _documents(response):
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [response.json()]
    lines = response.text.split("\n")
    return [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data: {")]


def _text(choice):
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content") or ""
