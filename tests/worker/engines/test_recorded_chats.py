"""Each engine's rules against the tokens that the engine itself made of the same bodies."""

import copy
import functools
import json
import shutil
import zlib
from pathlib import Path

import pytest

from tests.fixtures.engine_bodies import BODIES, CHAT, MESSAGES, MINIMAX_M3_CHATS, RESPONSES
from worker.engines import STOCK_ENGINES
from worker.protocol.errors import RequestError
from worker.protocol.hashing import unpack_tokens
from worker.rendering.renderer import Renderer

FIXTURES = Path(__file__).parents[2] / "fixtures"
RECORDED = [
    json.loads(line) | {"engine": engine}
    for engine in STOCK_ENGINES
    for line in (FIXTURES / f"{engine}_rendering.jsonl").read_bytes().splitlines()
]
SERVED = [case for case in RECORDED if "text" in case]
REORDERED_BY_SGLANG = [
    (MESSAGES, "deferred tools"),
    *((RESPONSES, name) for name in ("tools", "no tool allowed", "one tool allowed")),
]
CONVERTED = [
    case
    for case in SERVED
    if case["path"] != CHAT and case["template"] == "mirror"
    if case["engine"] != "sglang" or (case["path"], case["name"]) not in REORDERED_BY_SGLANG
]


def spelled(renderer, prompt):
    return renderer.tokenizer.decode(unpack_tokens(prompt.tokens).tolist(), skip_special_tokens=False)


def case_id(case):
    return "{engine} {template} {path} {name}".format(**case)


@pytest.fixture(scope="module")
def load(smollm2, tmp_path_factory):
    @functools.cache
    def load(template, model_type="llama"):
        folder = tmp_path_factory.mktemp(model_type)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(smollm2 / name, folder / name)
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        return Renderer.load(folder, str(FIXTURES / f"templates/{template}.jinja"))

    return load


@pytest.mark.parametrize("case", SERVED, ids=case_id)
def test_tokens_equal_the_engines_own_and_the_body_is_left_alone(load, case):
    renderer = load(case["template"], case.get("model_type", "llama"))
    sent = (MINIMAX_M3_CHATS if "model_type" in case else BODIES[case["path"]])[case["name"]]
    body = copy.deepcopy(sent)
    [prompt] = renderer.prompts(case["path"], body, STOCK_ENGINES[case["engine"]].chat)
    assert spelled(renderer, prompt) == case["text"]
    assert (zlib.crc32(prompt.tokens), prompt.rest) == (case["crc"], b"")
    assert json.dumps(body) == json.dumps(sent)


def test_every_body_is_recorded_for_both_engines_and_few_are_refused():
    expected = {(engine, path, name) for engine in STOCK_ENGINES for path in BODIES for name in BODIES[path]}
    assert {(case["engine"], case["path"], case["name"]) for case in RECORDED if "model_type" not in case} == expected
    assert {(case["engine"], case["name"]) for case in RECORDED if "text" not in case} == {
        ("sglang", "changed tools"),
        ("sglang", "thinking between tools"),
        ("vllm", "a built-in tool"),
    }


@pytest.mark.parametrize("case", CONVERTED, ids=case_id)
def test_a_chat_body_has_the_prompt_of_its_request_with_or_without_a_local_template(load, case):
    rules, path = STOCK_ENGINES[case["engine"]].chat, case["path"]
    body = BODIES[path][case["name"]] | {"model": "m"}
    chat = rules.chat_body(path, body, None)
    assert chat["model"] == "m" and None not in chat.values()
    [prompt] = load("mirror").prompts(CHAT, chat, rules)
    # vLLM's chat route has its own order for a call's keys, and takes an empty list of tools for none.
    assert sorted(spelled(load("mirror"), prompt)) == sorted(case["text"].replace("no tools", ""))
    if spelled(load("mirror"), prompt) == case["text"]:
        assert rules.chat_body(path, body, load("mirror")) == chat
    else:
        with pytest.raises(RequestError, match="differs from a chat"):
            rules.chat_body(path, body, load("mirror"))


@pytest.mark.parametrize(("path", "name"), REORDERED_BY_SGLANG)
def test_sglang_is_not_asked_where_its_tokenize_route_would_reorder_a_tool(path, name):
    with pytest.raises(RequestError) as caught:
        STOCK_ENGINES["sglang"].chat.chat_body(path, BODIES[path][name], None)
    assert caught.value.code == "not_renderable"


@pytest.mark.parametrize("engine", STOCK_ENGINES)
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}),
        ("/v1/embeddings", {"input": "Hi"}),
    ],
)
def test_no_chat_body_is_guessed(engine, path, body):
    with pytest.raises(RequestError) as caught:
        STOCK_ENGINES[engine].chat.chat_body(path, body, None)
    assert caught.value.code == "not_renderable"
