"""`Renderer.prompts`: one body, and the tokens that each engine makes of it."""

import copy
import functools
import json
import random
from pathlib import Path

import pytest

from tests.fixtures.engine_bodies import BODIES, CHAT, HI, MESSAGES, RESPONSES, item, say, text
from tests.fixtures.rendering_tokenizers import sentencepiece
from worker.engines import KNOWN_ENGINES, SGLANG, VLLM
from worker.protocol.errors import RequestError, SetupError
from worker.protocol.hashing import pack_tokens, unpack_tokens
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model
from worker.rendering.renderer import Renderer

FIXTURES = Path(__file__).parents[2] / "fixtures"
COMPLETIONS = "/v1/completions"
RULES = {name: profile.chat for name, profile in KNOWN_ENGINES.items()}
STOCK = ("vllm", "sglang")
PICTURES_FIRST = (
    "{% for message in messages %}[{{ message.role }}]"
    "{% for part in message.content | selectattr('type', '==', 'image') %}<image>{% endfor %}"
    "{% for part in message.content | selectattr('type', '==', 'text') %}{{ part.text }}{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def folder():
    return fetch_model(DEFAULT_MODEL, weights=False)


@pytest.fixture(scope="module")
def smol(folder):
    """SmolLM2's renderer, with its own template or with one from the fixtures."""
    return functools.cache(lambda name: Renderer.load(folder, name and str(FIXTURES / f"templates/{name}.jinja")))


@pytest.fixture
def tiny(tmp_path):
    """A tokenizer that adds a BOS, and no template unless one is given."""
    (tmp_path / "tokenizer.json").write_text(sentencepiece(adds_bos=True))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    return functools.partial(Renderer.load, tmp_path)


def spelled(renderer, tokens):
    return renderer.tokenizer.decode(unpack_tokens(tokens).tolist(), skip_special_tokens=False)


def shown(renderer, path, body, engine):
    [prompt] = renderer.prompts(path, body, RULES[engine])
    return spelled(renderer, prompt.tokens)


def refusal(renderer, path, body, engine):
    with pytest.raises(RequestError) as caught:
        renderer.prompts(path, body, RULES[engine])
    return caught.value


def test_our_own_worker_is_the_default(smol):
    renderer = smol("tools")
    for body in BODIES[CHAT].values():
        assert renderer.prompts(CHAT, body) == [renderer.chat(body)]
    assert renderer.prompts(COMPLETIONS, {"prompt": ["a", [7]]}) == renderer.completion({"prompt": ["a", [7]]})


@pytest.mark.parametrize("engine", STOCK)
def test_one_text_has_the_same_tokens_in_every_form(smol, engine):
    renderer, words = smol(None), "Why is the sky blue? " * 300
    [expected] = renderer.prompts(CHAT, {"messages": [say("system", "Be brief"), say("user", words)]}, RULES[engine])
    forms = [
        (MESSAGES, {"system": "Be brief", "messages": [say("user", [text(words)])]}),
        (RESPONSES, {"instructions": "Be brief", "input": words}),
        (COMPLETIONS, {"prompt": spelled(renderer, expected.tokens)}),
        (COMPLETIONS, {"prompt": unpack_tokens(expected.tokens).tolist()}),
    ]
    assert [renderer.prompts(path, body, RULES[engine]) for path, body in forms] == [[expected]] * len(forms)


@pytest.mark.parametrize("engine", STOCK)
@pytest.mark.parametrize("path", BODIES)
def test_schemas_and_arguments_keep_their_order(smol, engine, path):
    prompt = shown(smol("tools"), path, BODIES[path]["tools"], engine)
    assert '{"z_reason": {}, "a_label": {}}' in prompt
    assert '{"z_reason": "é", "a_label": 1}' in prompt


@pytest.mark.parametrize(("engine", "bos_tokens"), [("vllm", [1, 2, 1, 0]), ("sglang", [1, 1, 1, 1])])
def test_only_vllm_lets_a_request_choose_whether_bos_is_added(tiny, engine, bos_tokens):
    renderer = tiny("{{ bos_token }}{{ messages[0].content }}")
    bodies = [
        (CHAT, {"messages": [HI]}),
        (CHAT, {"messages": [HI], "add_special_tokens": True}),
        (COMPLETIONS, {"prompt": "a"}),
        (COMPLETIONS, {"prompt": "a", "add_special_tokens": False}),
    ]
    assert [unpack_tokens(renderer.prompts(*body, RULES[engine])[0].tokens).count(1) for body in bodies] == bos_tokens


def test_sglang_takes_a_chats_token_ids_and_describes_a_custom_tools_grammar(smol):
    assert smol(None).prompts(CHAT, {"messages": [HI], "input_ids": [7]}, SGLANG.chat)[0].tokens == pack_tokens([7])
    tool = item("custom", name="run", description="Runs", format=item("grammar", syntax="regex", definition="ls"))
    prompt = shown(smol("mirror"), RESPONSES, {"input": "Hi", "tools": [tool]}, "sglang")
    assert r'"Runs\n\nThe payload must conform to this regex grammar:\nls"' in prompt


@pytest.mark.parametrize("engine", STOCK)
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}),
        (RESPONSES, {"input": "Hi", "tools": [item("web_search")]}),
        (RESPONSES, {"input": [item("item_reference", id="msg_1")]}),
        (MESSAGES, {"messages": [HI], "tools": [item("memory_20250818", name="memory")]}),
        (MESSAGES, {"messages": [say("user", [item("document")])]}),
        (CHAT, {"messages": [HI], "chat_template_kwargs": {"chat_template": "x"}}),
        (CHAT, {"messages": [say("user", [item("file", file={})])]}),
        (CHAT, {"messages": [HI, say("system", "The template refuses this")]}),
        (COMPLETIONS, {"prompt_embeds": "AAAA"}),
        ("/v1/embeddings", {"input": "Hi"}),
    ],
)
def test_what_only_the_engine_can_render_has_its_own_code(smol, engine, path, body):
    assert refusal(smol("bos"), path, body, engine).code == "not_renderable"


@pytest.mark.parametrize("engine", STOCK)
@pytest.mark.parametrize("path", BODIES)
def test_a_missing_template_is_not_renderable_and_a_malformed_body_is_wrong(tiny, smol, engine, path):
    assert refusal(tiny(), path, {"messages": [HI], "input": "Hi"}, engine).code == "not_renderable"
    error = refusal(smol(None), path, {"messages": 7, "input": 7}, engine)
    assert (error.code, error.param) == (None, "input" if path == RESPONSES else "messages")


def test_a_prompt_that_vllm_will_change_is_not_renderable(smol):
    body = {"prompt": [1, 2, 3], "truncate_prompt_tokens": 3}
    assert smol(None).prompts(COMPLETIONS, body, VLLM.chat)[0].token_count == 3
    assert refusal(smol(None), COMPLETIONS, body | {"truncate_prompt_tokens": 2}, "vllm").code == "not_renderable"
    assert refusal(smol(None), CHAT, {"messages": [HI], "chat_template": "x"}, "vllm").code == "not_renderable"


def test_sglang_may_write_old_thinking_into_a_template_that_has_no_place_for_it(smol):
    assert refusal(smol(None), MESSAGES, BODIES[MESSAGES]["thoughts"], "sglang").code == "not_renderable"


def with_picture(path, url, *later):
    picture, words = {
        CHAT: (item("image_url", image_url={"url": url}), "text"),
        MESSAGES: (item("image", source=item("url", url=url)), "text"),
        RESPONSES: (item("input_image", image_url=url), "input_text"),
    }[path]
    turns = [
        say("user", "Opening"),
        say("assistant", "Yes"),
        say("user", [text("Look", words), picture, text("Well?", words)]),
    ]
    return {"input" if path == RESPONSES else "messages": [*turns, *later]}


@pytest.mark.parametrize("engine", STOCK)
@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("template", [None, "vision"])
def test_a_picture_ends_the_tokens_and_is_told_apart_in_the_rest(smol, engine, path, template):
    renderer, url = smol(template), "data:image/png;base64," + "A" * 5000
    later = say("assistant", "A cat"), say("user", "And?")
    bodies = [with_picture(path, url + "1"), with_picture(path, url + "1"), with_picture(path, url + "2")]
    first, again, other, longer = (
        renderer.prompts(path, body, RULES[engine])[0] for body in [*bodies, with_picture(path, url + "1", *later)]
    )
    assert first == again
    assert first.tokens == other.tokens == longer.tokens
    assert "Yes" in spelled(renderer, first.tokens)
    assert "Well?" not in spelled(renderer, first.tokens)
    assert len(longer.rest) > len(first.rest)
    assert longer.rest.startswith(first.rest)
    differing = [a for a, b in zip(unpack_tokens(first.rest), unpack_tokens(other.rest), strict=True) if a != b]
    assert len(differing) == 4
    assert min(differing) > renderer.tokenizer.vocab_size


@pytest.mark.parametrize(
    ("engine", "template", "ending"),
    [
        ("vllm", None, "<|im_start|>user\n"),  # its placeholders open the message
        ("sglang", None, "<|im_start|>user\nLook "),
        ("vllm", "parts", "<text>Look</text>\n<"),
        ("sglang", "parts", "<|im_start|>user\nLook "),  # it does not see this template's loop over parts
        ("vllm", "vision", "<|im_start|>user\nLook"),
        ("sglang", "vision", "<|im_start|>user\nLook"),
    ],
)
def test_the_tokens_end_where_the_engine_puts_the_picture(smol, engine, template, ending):
    assert shown(smol(template), CHAT, with_picture(CHAT, "a.png"), engine).endswith(ending)


def test_text_that_a_template_puts_after_the_picture_earns_no_credit(tiny):
    assert shown(tiny(PICTURES_FIRST), CHAT, with_picture(CHAT, "a.png"), "vllm").endswith("Yes[user]")


@pytest.mark.parametrize("engine", STOCK)
@pytest.mark.parametrize("template", [None, "vision"])
def test_later_media_in_a_tools_result_part_from_each_other_only_there(smol, engine, template):
    def rest(data):
        result = item("tool_result", tool_use_id="c1", content=[item("image", source=item("base64", data=data))])
        body = with_picture(MESSAGES, "a.png", say("user", [result]))
        return smol(template).prompts(MESSAGES, body, RULES[engine])[0].rest

    assert rest("AAAA") != rest("AAAB")
    assert rest("AAAA")[:40] == rest("AAAB")[:40]


def test_a_moved_cache_mark_leaves_a_picture_the_same(smol):
    body = with_picture(CHAT, "a.png")
    before = smol(None).prompts(CHAT, body, VLLM.chat)
    body["messages"][-1]["content"][1]["cache_control"] = item("ephemeral")
    assert smol(None).prompts(CHAT, body, VLLM.chat) == before


def test_our_own_worker_still_refuses_pictures(smol):
    assert refusal(smol(None), CHAT, with_picture(CHAT, "a.png"), "warmroute").code == "unsupported_content"


def test_any_value_anywhere_renders_or_is_refused(smol):
    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    junk = [None, True, -1, 1.5, "", "\ud800", "developer", "system", "text", [], [None], [[]], [{}], {}, {"type": []}]
    bodies = [(path, body) for path in BODIES for body in [*BODIES[path].values(), with_picture(path, "a.png")]]
    rng, refused = random.Random(1), 0
    for path, sent in bodies * 40:
        body = json.loads(json.dumps(sent))
        for _ in range(rng.randint(1, 2)):
            parent, key = rng.choice(list(places(body)))
            parent[key] = copy.deepcopy(rng.choice(junk))
        try:
            smol(rng.choice(["mirror", "mirror_strict"])).prompts(path, body, RULES[rng.choice(STOCK)])
        except RequestError as error:
            assert json.loads(error.body())["error"]["message"]
            refused += 1
    assert 0 < refused < len(bodies) * 40


def test_a_chosen_template_is_a_file_or_its_text_and_enters_the_fingerprint(tiny, tmp_path):
    source = "{# " + "long " * 2000 + "#}\n{{ messages[0].content }}!"
    (tmp_path / "chosen.txt").write_bytes(("\ufeff" + source.replace("\n", "\r\n")).encode())
    (tmp_path / "chat_template.jinja").write_text("own")
    from_file, from_text = tiny(str(tmp_path / "chosen.txt")), tiny(source)
    assert from_file.chat_text({"messages": [HI]}) == from_text.chat_text({"messages": [HI]}) == "Hi!"
    assert from_file.fingerprint == from_text.fingerprint != tiny().fingerprint


@pytest.mark.parametrize(
    ("setting", "complaint"), [("missing.jinja", "no chat template at"), ("\n{% for %}", "--chat-template .* line 2")]
)
def test_a_wrong_chosen_template_is_named(tiny, setting, complaint):
    with pytest.raises(SetupError, match=complaint):
        tiny(setting)
