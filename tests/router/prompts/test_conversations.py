"""A returning conversation is read by a shortcut, which must give the tokens that the whole body does."""

import asyncio
import json
import random
from datetime import datetime
from pathlib import Path

import pytest

from router.fleet.catalog import Catalog, Group
from router.fleet.pool import TokenizationProfile
from router.prompts import conversations
from router.prompts.preprocessor import Preprocessor, PromptRules
from router.scheduling.tenants import ANYONE, Caller
from tests.support.traffic import words
from worker.engines import KNOWN_ENGINES
from worker.protocol.errors import RequestError
from worker.rendering.chat import CHAT
from worker.rendering.renderer import Renderer

TEMPLATES = Path(__file__).parents[2] / "fixtures" / "templates"
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"b": 1, "a": 2}'}}
OPTIONS = [
    {"cache_salt": "s"},
    {"chat_template_kwargs": {"mood": "glad"}},
    {"chat_template_kwargs": {"mood": "sad"}},
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]},
    {"add_generation_prompt": False},
    {"add_generation_prompt": False, "continue_final_message": True},
    {"add_special_tokens": True},
    {"metadata": {"messages": [{"role": "user", "content": "ok"}]}},
]


class Reader:
    """A preprocessor for workers of every engine, which notes the size of each body that it parses."""

    def __init__(self, renderer):
        self.tokenizations = {TokenizationProfile(renderer, engine): Group({16}) for engine in KNOWN_ENGINES.values()}
        catalog = Catalog(aliases={"old": "m"}, by_model={None: self.tokenizations})
        self.preprocessor = Preprocessor(lambda: catalog, self, PromptRules())
        fields = self.preprocessor._fields

        def noting(headers, body, *arguments):
            self.parsed_bytes = len(body)
            return fields(headers, body, *arguments)

        self.preprocessor._fields = noting

    async def prompts(self, *_):
        return None

    def read(self, body, caller=ANYONE):
        prepared = asyncio.run(self.preprocessor.prepare("POST", CHAT, {}, body, caller))
        return prepared, self.parsed_bytes < len(body)


@pytest.fixture(autouse=True)
def small_bodies(monkeypatch):
    monkeypatch.setattr(conversations, "MIN_BODY_BYTES", 1024)


def next_message(rng, messages):
    text = rng.choice(["ok", "ok", " é\n", "<|im_end|>", '"}]', words(rng.random(), 40), words(rng.random(), 40)])
    role = "system" if not messages and rng.random() < 0.5 else rng.choice(["user", "assistant", "tool"])
    message = {"role": role, "content": [{"type": "text", "text": text}] if rng.random() < 0.1 else text}
    if role == "assistant":
        message |= rng.choice([{}, {"tool_calls": [CALL]}, {"reasoning_content": "hm"}])
    return message | ({"tool_call_id": "c"} if role == "tool" else {})


def bodies(rng):
    """One conversation, which mostly grows, and is sometimes edited, cut short or sent with other options."""
    messages, options, first = [], {}, rng.random() < 0.5
    style = rng.choice([{}, {"indent": 1}, {"separators": (",", ":"), "ensure_ascii": False}])
    for _ in range(30):
        for _ in range(rng.choice([0, 1, 2, 2, 3]) if messages else 8):
            messages.append(next_message(rng, messages))
        chance, late = rng.random(), []
        if chance < 0.04:
            messages[rng.randrange(len(messages))] = next_message(rng, messages)
        elif chance < 0.07:
            del messages[-2:]
        elif chance < 0.11:
            late = [{"role": rng.choice(["system", "developer"]), "content": "late"}]
        elif chance < 0.25:
            options = rng.choice([{}, *OPTIONS])
        sent = {"model": "m", "messages": messages + late}
        yield json.dumps(options | sent if first else sent | options, **style).encode()


@pytest.mark.parametrize("template", [None, "neighbours", "parts", "bos", "tools", "backwards"])
def test_the_shortcut_gives_the_tokens_of_the_whole_body(smollm2, template):
    renderer = Renderer.load(smollm2, template and str(TEMPLATES / f"{template}.jinja"), routing=True)
    reader, rng, shortcuts = Reader(renderer), random.Random(template or ""), 0
    for body in (body for _ in range(12) for body in bodies(rng)):
        prepared, shortened = reader.read(body)
        shortcuts += shortened
        for tokenization in reader.tokenizations:
            request = prepared.request.variants.get(tokenization, prepared.request)
            try:
                [prompt] = renderer.prompts(CHAT, json.loads(body), tokenization.engine.chat)
            except RequestError:
                assert not request.exact
            else:
                assert request.prompts == [prompt.tokens], (tokenization.engine, body)
    assert shortcuts > (50 if template in ("tools", "backwards") else 100)


def test_a_long_loop_of_calls_is_read_whole_only_when_a_question_drops_its_reasoning(smollm2):
    renderer = Renderer.load(smollm2, str(TEMPLATES / "backwards.jinja"), routing=True)
    reader, messages, shortened = Reader(renderer), [], []
    for step in range(60):
        if step % 20 == 0:
            messages.append({"role": "user", "content": f"Task {step}"})
        else:
            reasoning = {"reasoning_content": "hm"} if step % 20 in (5, 6) else {}  # in the middle alone
            messages.append({"role": "assistant", "content": words(step, 40), "tool_calls": [CALL]} | reasoning)
            messages.append({"role": "tool", "content": words(-step, 40), "tool_call_id": "c"})
        body = {"model": "m", "messages": messages}
        prepared, was_short = reader.read(json.dumps(body).encode())
        shortened.append(was_short)
        for tokenization in reader.tokenizations:
            request = prepared.request.variants.get(tokenization, prepared.request)
            assert request.prompts == [renderer.prompts(CHAT, body, tokenization.engine.chat)[0].tokens]
    assert [step for step in range(10, 60) if not shortened[step]] == [20, 40]


def chat(turns, **fields):
    messages = [{"role": ("user", "assistant")[n % 2], "content": words(n, 40)} for n in range(turns)]
    return json.dumps({"model": "m", "messages": messages} | fields).encode()


def test_edits_reach_the_whole_body(renderer):
    reader = Reader(renderer)
    reader.read(chat(21, model="old"))
    prepared, shortened = reader.read(chat(23, model="old"))
    assert shortened and json.loads(prepared.edited_body) == json.loads(chat(23))


def test_one_tenant_gains_nothing_from_what_another_sent(renderer):
    reader, (one, other) = Reader(renderer), (Caller(name, False, isolated=True) for name in "ab")
    reader.read(chat(21), one)
    assert [reader.read(chat(23), caller)[1] for caller in (other, one)] == [False, True]


def test_the_conversation_unused_for_longest_is_forgotten(renderer, monkeypatch):
    reader = Reader(renderer)
    callers = [Caller(name, False, isolated=True) for name in "abc"]
    reader.read(chat(21), callers[0])
    monkeypatch.setattr(conversations, "KEPT_BYTES", 2 * reader.preprocessor._conversations._used_bytes)
    for caller in callers[1:]:
        reader.read(chat(21), caller)
    assert [reader.read(chat(21), caller)[1] for caller in reversed(callers)] == [True, True, False]


def test_a_template_with_the_date_takes_the_shortcut_within_one_day(smollm2, monkeypatch):
    """Only the middle messages show the date, and the shortcut does not render those."""

    class Clock(datetime):
        now = classmethod(lambda _: moment)

    for module in ("template", "renderer"):
        monkeypatch.setattr(f"worker.rendering.{module}.datetime", Clock)
    source = (
        "{% set day = strftime_now('%d %b %Y') %}{% for m in messages %}<|im_start|>{{ m.content }}"
        "{% if m.role == 'tool' %}{{ day }}{% endif %}<|im_end|>{% endfor %}"
    )
    renderer = Renderer.load(smollm2, source, routing=True)
    reader, shortcuts = Reader(renderer), []
    messages = [{"role": "user", "content": words(number, 40)} for number in range(14)]
    messages[6] |= {"role": "tool", "tool_call_id": "c"}
    for day, hour in ((1, 9), (1, 23), (2, 0), (2, 1), (2, 2), (3, 2)):
        moment = datetime(2030, 1, day, hour)
        messages += messages[:2]
        prepared, shortened = reader.read(json.dumps({"messages": messages}).encode())
        assert prepared.request.prompts == [renderer.chat({"messages": messages}).tokens]
        shortcuts.append(shortened)
    assert shortcuts == [False, True, False, False, True, False]
