"""A stream that survives its worker, on stand-ins that recite one text."""

import json

import pytest

from tests.support.stand_in import StandIn, live_router, open_stream, sse
from worker.rendering.renderer import Renderer

PIECES = ["One", " two", " three", "\n", "four", " five", " six"]
CHAT = {"messages": [{"role": "user", "content": "Count."}], "stream": True, "stream_options": {"include_usage": True}}
PATH = "/v1/chat/completions"


class Reciters:
    """The first to be asked dies, half way through an event, once it has sent `dies_after` whole ones."""

    def __init__(self, renderer, dies_after, delta=None):
        self.bodies = []
        self._renderer = renderer
        self._dies_after = dies_after
        self._delta = delta or {}

    async def answer(self, request):
        body = await request.json()
        self.bodies.append(body)
        chat = "messages" in body
        said = (self._renderer.chat_text(body) if chat else body["prompt"]).rpartition("Count.")[2]
        start = max(count for count in range(len(PIECES) + 1) if said.endswith("".join(PIECES[:count])))
        pieces = PIECES[start:][: body.get("max_tokens")]
        prompt_tokens = self._renderer.render(body)[0].token_count
        choices = [{"delta": {"role": "assistant"} | self._delta}] if chat else []
        choices += [{"delta": {"content": piece}} if chat else {"text": piece} for piece in pieces]
        choices.append({"delta": {}, "finish_reason": "stop" if start + len(pieces) == len(PIECES) else "length"})
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(pieces)}
        documents = [{"choices": [choice]} for choice in choices]
        documents.append({"choices": [], "usage": usage | {"total_tokens": prompt_tokens + len(pieces)}})
        events = [sse({"id": f"reply-{len(self.bodies)}"} | each) for each in documents] + [sse(b"[DONE]")]
        response = await open_stream(request)
        if len(self.bodies) == 1:
            await response.write(b"".join(events[: self._dies_after]) + events[self._dies_after][:9])
            request.transport.close()
        else:
            await response.write(b"".join(events))
        return response


@pytest.fixture
def stream(enter, renderer):
    async def run(body, dies_after, path=PATH, owner="vllm", renderer=renderer, delta=None, **settings):
        reciters = Reciters(renderer, dies_after, delta)
        workers = [await enter(StandIn(owner=owner)) for _ in "ab"]
        for worker in workers:
            worker.answer = reciters.answer
        router = await enter(live_router(workers, renderer, **{"resume_streams": True} | settings))
        lines = [line[6:] for line in (await router.post(body, path)).data.decode().split("\n\n") if line]
        assert await router.in_flight() == 0
        return lines, reciters.bodies

    return run


def summary(lines):
    assert lines[-1] == "[DONE]"
    events = [json.loads(line) for line in lines[:-1]]
    choices = [choice for event in events for choice in event["choices"]]
    return {
        "text": "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices),
        "ids": {event["id"] for event in events},
        "roles": sum("role" in choice.get("delta", {}) for choice in choices),
        "ends": [choice["finish_reason"] for choice in choices if "finish_reason" in choice],
        "usage": [event["usage"] for event in events if "usage" in event],
    }


@pytest.mark.parametrize(("limit", "dies_after"), [(None, 1), (None, 5), (None, 9), (None, 10), (5, 3), (5, 6)])
async def test_the_client_reads_what_an_undisturbed_stream_would_say(stream, renderer, limit, dies_after):
    lines, _ = await stream(CHAT | {"max_tokens": limit}, dies_after)
    prompt_tokens = renderer.chat(CHAT).token_count
    output_tokens = limit or len(PIECES)
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
    assert summary(lines) == {
        "text": "".join(PIECES[:limit]),
        "ids": {"reply-1" if dies_after > 1 else "reply-2"},  # a bare role is held, and its retry is invisible
        "roles": 1,
        "ends": ["length" if limit else "stop"],
        "usage": [usage | {"total_tokens": prompt_tokens + output_tokens}],
    }


async def test_a_completion_resumes_and_keeps_usage_that_was_not_asked_for_hidden(stream):
    lines, bodies = await stream({"prompt": "Count.", "stream": True}, 2, "/v1/completions", stream_usage=True)
    assert (summary(lines)["text"], summary(lines)["usage"]) == ("".join(PIECES), [])
    assert (bodies[1]["prompt"], bodies[1]["max_tokens"]) == ("Count.One two", 14)


async def test_white_space_that_a_template_trims_is_not_said_twice(stream, smollm2):
    template = "{% for m in messages %}<|im_start|>{{ m.content | trim }}<|im_end|>{% endfor %}"
    renderer = Renderer.load(smollm2, template + "{% if add_generation_prompt %}<|im_start|>{% endif %}")
    assert summary((await stream(CHAT, 5, renderer=renderer))[0])["text"] == "".join(PIECES)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {"resume_streams": False}),
        ({}, {"owner": None}),
        ({}, {"delta": {"reasoning_content": "Hm."}}),
        ({"n": 2}, {}),
        ({"logprobs": True}, {}),
        ({"response_format": {"type": "json_object"}}, {}),
        ({"tools": [{"function": {"name": "f"}}]}, {}),
    ],
)
async def test_where_it_is_not_safe_the_stream_ends_in_an_error(stream, fields, options):
    lines, bodies = await stream(CHAT | fields, 3, **options)
    assert (json.loads(lines[-1])["error"]["code"], "[DONE]" in lines, len(bodies)) == ("worker_failed", False, 1)
