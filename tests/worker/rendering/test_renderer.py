import copy
import functools
import json
import random
import shutil
from pathlib import Path

import pytest

from tests.fixtures.rendering_tokenizers import added, sentencepiece
from worker.protocol.errors import RequestError, SetupError
from worker.protocol.hashing import pack_tokens
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model
from worker.rendering.renderer import Renderer

FIXTURES = Path(__file__).parents[2] / "fixtures"
RECORDED = [json.loads(line) for line in (FIXTURES / "rendering.jsonl").read_bytes().splitlines()]
HI = {"role": "user", "content": "Hi"}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
ECHO = "{% for message in messages %}\n{{ bos_token }}{{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """SmolLM2's renderer, with its own template or with one from the fixtures."""
    model = fetch_model(DEFAULT_MODEL, weights=False)

    @functools.cache
    def load(template):
        if template is None:
            return Renderer.load(model)
        folder = tmp_path_factory.mktemp(template)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(model / name, folder / name)
        shutil.copyfile(FIXTURES / "templates" / f"{template}.jinja", folder / "chat_template.jinja")
        return Renderer.load(folder)

    return load


@pytest.fixture
def tiny(tmp_path_factory):
    """A renderer from a tiny tokenizer, these files and these members of tokenizer_config.json."""

    def load(files=None, **config):
        folder = tmp_path_factory.mktemp("model")
        defaults = {"tokenizer.json": sentencepiece(adds_bos=True), "tokenizer_config.json": json.dumps(config)}
        for name, text in (defaults | (files or {})).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text.encode())
        return Renderer.load(folder)

    return load


def refusal(renderer, body):
    with pytest.raises(RequestError) as caught:
        renderer.render(body)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_chat_equals_transformers_and_leaves_the_body_alone(smol, case):
    renderer = smol(case["template"])
    body = copy.deepcopy(case["request"])
    assert renderer.chat_text(body) == case["text"]
    [prompt] = renderer.render(body)
    assert prompt.tokens == pack_tokens(case["tokens"])
    assert prompt.token_count == len(case["tokens"])
    assert json.dumps(body) == json.dumps(case["request"])


def test_a_growing_conversation_tokenizes_only_its_end(smol, monkeypatch):
    renderer = smol(None)
    messages = [{"role": "user", "content": f"Question {turn}: why is the sky blue? " * 8} for turn in range(100)]
    expected = pack_tokens(renderer.tokenizer.encode(renderer.chat_text({"messages": messages})))
    renderer.chat({"messages": messages[:-1]})
    encode, tokenized = renderer.tokenizer.encode, []
    monkeypatch.setattr(renderer.tokenizer, "encode", lambda text: tokenized.append(text) or encode(text))
    assert renderer.chat({"messages": messages}).tokens == expected
    assert sum(map(len, tokenized)) < 2000


def test_completions_take_text_token_ids_or_a_batch(smol):
    def tokens(prompt):
        return [rendered.tokens for rendered in smol(None).render({"prompt": prompt})]

    recorded = RECORDED[0]
    assert tokens(recorded["text"]) == tokens(recorded["tokens"]) == [pack_tokens(recorded["tokens"])]
    assert tokens(["<|im_start|>", "<|im_end|>"]) == tokens([[1], [2]]) == [pack_tokens([1]), pack_tokens([2])]


@pytest.mark.parametrize(
    ("body", "bos_tokens"),
    [
        ({"prompt": "a"}, 1),
        ({"prompt": ""}, 1),
        ({"prompt": "a", "add_special_tokens": False}, 0),
        ({"prompt": [260]}, 0),
        ({"messages": [HI]}, 1),
        ({"messages": [HI], "add_special_tokens": True}, 2),
    ],
)
def test_the_tokenizer_adds_bos_by_default_only_to_text_completions(tiny, body, bos_tokens):
    [prompt] = tiny(chat_template=ECHO, bos_token="<s>").render(body)
    assert prompt.tokens.count(pack_tokens([1])) == bos_tokens


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ([], "body"),
        ({}, "prompt"),
        *(({"prompt": bad}, "prompt") for bad in ("", [], 7, [1, "a"], [-1], [2**32], [True], [1.0], "\ud800")),
        ({"prompt": [[1], []]}, "prompt[1]"),
        ({"prompt": "a", "add_special_tokens": "no"}, "add_special_tokens"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [HI, "Hi"]}, "messages[1]"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [HI | {"content": 7}]}, "messages[0].content"),
        ({"messages": [HI | {"content": "\ud800"}]}, "messages"),
        ({"messages": [HI | {"content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        ({"messages": [HI], "tools": [{"function": {}}]}, "tools[0].function.name"),
        ({"messages": [HI], "tools": [{"type": "search"}]}, "tools[0].type"),
        ({"messages": [HI], "documents": ["text"]}, "documents[0]"),
        ({"messages": [HI], "chat_template": "x"}, "chat_template"),
        ({"messages": [HI], "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"messages": [HI], "continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_malformed_request_is_refused_by_the_name_of_its_field(smol, body, param):
    error = refusal(smol(None), body)
    assert error.param == param
    assert param in error.message


@pytest.mark.parametrize("kind", ["image_url", "input_audio"])
def test_content_that_is_not_text_has_its_own_code(smol, kind):
    error = refusal(smol(None), {"messages": [HI | {"content": ["Look", {"type": kind, kind: {}}]}]})
    assert (error.code, error.param) == ("unsupported_content", "messages[0].content[1]")


def test_any_value_anywhere_renders_or_is_refused(smol):
    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    junk = [None, True, -1, 2**70, 1.5, "", "\ud800", "developer", [], [None], [[]], {}, {"type": []}]
    rng = random.Random(1)
    refused = 0
    for case in RECORDED * 100:
        body = copy.deepcopy(case["request"])
        parent, key = rng.choice(list(places(body)))
        parent[key] = rng.choice(junk)
        try:
            smol(case["template"]).render(body)
        except RequestError as error:
            assert error.param
            assert json.loads(error.body())["error"]["message"]
            refused += 1
    assert 0 < refused < len(RECORDED) * 100


def test_a_templates_own_complaint_reaches_the_client(smol):
    error = refusal(smol("bos"), {"messages": [HI, {"role": "system", "content": "Late"}]})
    assert "Only the first message" in error.message


def test_a_complaint_that_quotes_broken_text_can_still_be_sent(tiny):
    renderer = tiny(chat_template="{{ raise_exception(messages[0].role) }}")
    assert b"ud800" in refusal(renderer, {"messages": [HI | {"role": "\ud800"}]}).body()


@pytest.mark.parametrize("template", ["{{ messages[0].content + 1 }}", "{{ messages.pop() }}", "{{ ''.__class__.x }}"])
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_refusal(tiny, template):
    assert "chat template refused" in refusal(tiny(chat_template=template), {"messages": [HI]}).message


def test_a_message_that_the_template_drops_or_that_is_empty_cannot_be_continued(tiny, smol):
    dropped = refusal(tiny(chat_template="fixed"), {"messages": [HI], **CONTINUE})
    empty = refusal(smol("parts"), {"messages": [{"role": "assistant"}], **CONTINUE})
    assert dropped.param == empty.param == "continue_final_message"


def test_a_template_can_ask_for_the_time(tiny):
    assert int(tiny(chat_template="{{ strftime_now('%Y') }}").chat_text({"messages": [HI]})) > 2000


def test_a_model_without_a_template_serves_only_completions(tiny):
    renderer = tiny()
    assert "no chat template" in refusal(renderer, {"messages": [HI]}).message
    assert renderer.completion({"prompt": "a"})[0].token_count == 2


LEGACY = {"chat_template.json": '{"chat_template": "legacy"}'}
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tooled"}]


@pytest.mark.parametrize(
    ("files", "in_config", "without_tools", "with_tools"),
    [
        (LEGACY, None, "legacy", "legacy"),
        (LEGACY, "config", "config", "config"),
        ({}, NAMED, "plain", "tooled"),
        ({"chat_template.jinja": "file"}, NAMED, "file", "file"),
        ({"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "more"}, "config", "file", "more"),
    ],
)
def test_templates_are_chosen_in_order_of_priority(tiny, files, in_config, without_tools, with_tools):
    renderer = tiny(files, chat_template=in_config)
    assert renderer.chat_text({"messages": [HI]}) == without_tools
    assert renderer.chat_text({"messages": [HI], "tools": [{"function": {"name": "tag"}}]}) == with_tools


def test_the_end_token_comes_from_the_config_or_the_legacy_map(tiny, smol):
    legacy = {"special_tokens_map.json": '{"eos_token": {"content": "<s>"}}'}
    assert smol(None).eos_token_id == 2
    assert tiny().eos_token_id is None
    assert tiny(legacy, eos_token="<unk>").eos_token_id == 1
    assert tiny(legacy, eos_token="<unk>", added_tokens_decoder={}).eos_token_id == 0


def test_the_spelling_of_the_files_changes_neither_tokens_nor_fingerprint(tiny):
    def resaved(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    definition = json.loads(sentencepiece(adds_bos=True))
    definition["model"]["merges"] = [" ".join(pair) for pair in definition["model"]["merges"]]
    definition["truncation"] = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    clean = tiny(chat_template=ECHO, bos_token="<s>")
    other = tiny(
        {
            "tokenizer.json": resaved(json.dumps(definition, indent=2, sort_keys=True, ensure_ascii=False)),
            "tokenizer_config.json": resaved(json.dumps({"bos_token": {"content": "<s>"}}, indent=2)),
            "chat_template.jinja": resaved(ECHO + "\n"),
        }
    )
    assert other.chat({"messages": [HI]}) == clean.chat({"messages": [HI]})
    assert other.fingerprint == clean.fingerprint


def test_the_fingerprint_covers_tokenizer_templates_and_special_tokens(tiny):
    renderers = [
        tiny(chat_template="plain"),
        tiny(chat_template="plain "),
        tiny(chat_template=NAMED),
        tiny(chat_template="plain", bos_token="<s>"),
        tiny({"tokenizer.json": sentencepiece(added_tokens=[added("<x>")], adds_bos=True)}, chat_template="plain"),
    ]
    assert len({renderer.fingerprint for renderer in renderers}) == len(renderers)


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("tokenizer.json", "{}", "tokenizer.json is not a usable tokenizer"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("tokenizer_config.json", '{"chat_template": [7]}', "chat_template in"),
        ("chat_template.jinja", "\n{% for %}", "line 2"),
    ],
)
def test_a_broken_file_is_reported_in_one_line(tiny, name, text, complaint):
    with pytest.raises(SetupError, match=complaint) as caught:
        tiny({name: text})
    assert "\n" not in str(caught.value)
