"""Replies in each API's words, whole and streamed, and the ways in which they go wrong.

The events and their order are those of vLLM 0.32 and SGLang 1.0.1, less the members that nothing reads.
"""

import asyncio
import json
from typing import NamedTuple

from aiohttp import web

from tests.support.stand_in import open_stream, sse

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
PATHS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
TEXT = "one two"
ENGINE_ERROR = {"message": "out of memory", "type": "InternalServerError", "param": None, "code": 500}
RESPONSE = {"id": "resp_1", "object": "response", "status": "in_progress", "output": []}
MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "model": "m"}


class Script(NamedTuple):
    preamble: bytes
    first: bytes
    rest: bytes
    error: bytes
    whole: dict


def typed(kind, **members):
    return f"event: {kind}\n".encode() + sse({"type": kind, **members})


def choice(**members):
    return sse({"id": "reply", "choices": [{"index": 0, "finish_reason": None, **members}]})


def _text_delta(number, text):
    return typed("response.output_text.delta", sequence_number=number, delta=text, output_index=0, content_index=0)


def _block_delta(text):
    return typed("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


SCRIPTS = {
    CHAT: Script(
        choice(delta={"role": "assistant", "content": ""}),
        choice(delta={"content": "one"}),
        choice(delta={"content": " two"}, finish_reason="stop") + sse(b"[DONE]"),
        sse({"error": ENGINE_ERROR}, b"[DONE]"),
        {"choices": [{"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}]},
    ),
    COMPLETIONS: Script(
        choice(text=""),
        choice(text="one"),
        choice(text=" two", finish_reason="stop") + sse(b"[DONE]"),
        sse({"error": ENGINE_ERROR}, b"[DONE]"),
        {"choices": [{"index": 0, "text": TEXT, "finish_reason": "stop"}]},
    ),
    RESPONSES: Script(
        typed("response.created", sequence_number=0, response=RESPONSE)
        + typed("response.in_progress", sequence_number=1, response=RESPONSE),
        typed("response.output_item.added", sequence_number=2, item={"type": "message"}) + _text_delta(3, "one"),
        _text_delta(4, " two")
        + typed("response.completed", sequence_number=5, response=RESPONSE | {"status": "completed"}),
        typed("error", sequence_number=4, message="out of memory", code="server_error"),
        RESPONSE
        | {
            "status": "completed",
            "error": None,
            "output": [{"type": "message", "content": [{"type": "output_text", "text": TEXT}]}],
        },
    ),
    MESSAGES: Script(
        typed("message_start", message=MESSAGE) + typed("ping"),
        typed("content_block_start", index=0, content_block={"type": "text", "text": ""}) + _block_delta("one"),
        _block_delta(" two")
        + typed("content_block_stop", index=0)
        + typed("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 2})
        + typed("message_stop"),
        typed("error", error={"type": "internal_error", "message": "out of memory"}),
        MESSAGE | {"content": [{"type": "text", "text": TEXT}]},
    ),
}


def body_for(path, text="Count.", **fields):
    messages = {"messages": [{"role": "user", "content": text}], "max_tokens": 8}
    return {"model": "m"} | {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}.get(path, messages) | fields


def saying(*steps, whole=None):
    """An `answer` for a stand-in. A step is a part of the script, bytes, an event to wait for, "cut" or "hang"."""

    async def answer(request):
        script = SCRIPTS[request.path]
        if not json.loads(await request.read()).get("stream"):
            return web.json_response(whole or script.whole)
        response = await open_stream(request)
        for step in steps:
            if isinstance(step, asyncio.Event):
                await step.wait()
            elif step == "hang":
                await asyncio.Future()
            elif step == "cut":
                request.transport.close()
            else:
                await response.write(step if isinstance(step, bytes) else getattr(script, step))
                await asyncio.sleep(0.002)  # so that each arrives by itself
        return response

    return answer


SOUND = saying("preamble", "first", "rest")
ERRORS = saying("preamble", "error", whole={"error": ENGINE_ERROR})
