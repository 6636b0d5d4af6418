"""Which template each engine takes for a model, and when it takes none."""

import json
import subprocess
import sys

import pytest

from tests.fixtures.engine_bodies import CHAT, CHAT_TOOLS, HI, MESSAGES, RESPONSES, item
from tests.fixtures.rendering_tokenizers import sentencepiece
from worker.engines import OWN, SGLANG, VLLM
from worker.protocol.errors import RequestError
from worker.protocol.hashing import unpack_tokens
from worker.rendering.renderer import Renderer

LOOP = "{% for message in messages %}{{ message.content }}{% endfor %}"
MISTRAL = {"model_type": "mistral"}
OWN_CLASS = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}


@pytest.fixture
def load(tmp_path):
    def load(config=None, files=None, chosen=None, **settings):
        given = {"config.json": config or {}, "tokenizer_config.json": {"chat_template": LOOP} | settings}
        for name, content in (given | (files or {})).items():
            (tmp_path / name).write_text(json.dumps(content))
        (tmp_path / "tokenizer.json").write_text(sentencepiece())
        return Renderer.load(tmp_path, chosen)

    return load


def refusal_code(call, *arguments):
    with pytest.raises(RequestError) as caught:
        call(*arguments)
    return caught.value.code


@pytest.mark.parametrize(
    ("model", "on_vllm", "on_sglang"),
    [
        ({"config": {"model_type": "qwen3"}}, None, None),
        ({"config": {"model_type": "gpt_oss"}}, "Harmony", None),
        ({"config": {"model_type": "gpt_oss"}, "chosen": LOOP}, "Harmony", None),
        ({"config": MISTRAL}, None, None),
        ({"config": MISTRAL, "files": {"tekken.json": {}}}, None, "Mistral"),
        ({"config": MISTRAL, "files": {"tekken.json": {}, "consolidated.safetensors": {}}}, "Mistral", "Mistral"),
        ({"config": MISTRAL, "files": {"tokenizer.model.v3": {}, "consolidated.safetensors": {}}}, "Mistral", None),
        (OWN_CLASS, "Python class", "Python class"),
        ({"config": {"architectures": ["DeepseekV32ForCausalLM"]}, "chat_template": None}, "V32", "V32"),
        ({"config": {"architectures": ["DeepseekV32ForCausalLM"]}}, "V32", None),
        ({"config": {"architectures": ["DeepseekV4ForCausalLM"]}}, "V4", "V4"),
        ({"config": {"model_type": "internvl_chat"}}, None, "built-in"),
        ({"config": {"model_type": "internvl_chat"}, "chosen": LOOP}, None, None),
        ({"chat_template": None}, "no chat template", "no chat template"),
        ({"chat_template": None, "chosen": LOOP}, None, None),
    ],
)
def test_an_engine_that_will_not_use_the_template_says_why(load, model, on_vllm, on_sglang):
    renderer = load(**model)
    for engine, expected in ((VLLM, on_vllm), (SGLANG, on_sglang)):
        reason = renderer.needs_engine(engine.chat)
        assert expected in reason if expected else reason is None, engine.name


def test_our_own_worker_uses_any_template_that_there_is(load):
    assert load({"model_type": "gpt_oss"}, **OWN_CLASS).needs_engine(OWN.chat) is None


@pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=lambda engine: engine.name)
def test_responses_for_gpt_oss_are_never_taken_for_a_chat(load, engine):
    renderer, body = load({"model_type": "gpt_oss"}), {"input": "Hi"}
    assert refusal_code(renderer.prompts, RESPONSES, body, engine.chat) == "not_renderable"
    assert refusal_code(engine.chat.chat_body, RESPONSES, body, renderer) == "not_renderable"


def test_harmony_has_no_effort_below_low(load):
    body = {"messages": [HI], "thinking": item("disabled")}
    assert VLLM.chat.chat_body(MESSAGES, body, load({"model_type": "gpt_oss"}))["reasoning_effort"] == "low"


def test_minimax_m3_on_sglang_is_left_to_the_engine_where_it_is_not_known_and_has_no_shortcut(load):
    renderer = load({"model_type": "minimax_m3_vl"})
    body = {"messages": [HI], "thinking": item("disabled")}
    assert refusal_code(renderer.prompts, MESSAGES, body, SGLANG.chat) == "not_renderable"
    assert renderer.local_chat(body, SGLANG.chat) is None
    assert renderer.local_chat(body, VLLM.chat) is not None


def test_sglang_switches_a_mistral_templates_thinking_by_its_parser(load):
    renderer = load(chat_template="{{ '[THINK]' if reasoning_effort }}" + LOOP)
    assert renderer.prompts(MESSAGES, {"messages": [HI]}, SGLANG.chat)
    body = {"messages": [HI], "thinking": item("adaptive")}
    assert refusal_code(renderer.prompts, MESSAGES, body, SGLANG.chat) == "not_renderable"


LEGACY = {"chat_template.json": {"chat_template": "processor"}}
VISION = LEGACY | {"preprocessor_config.json": {}}
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tooled"}]


@pytest.mark.parametrize(
    ("engine", "model", "without_tools", "with_tools"),
    [
        (VLLM, {"files": VISION}, "processor", "tooled"),
        (SGLANG, {"files": VISION}, "processor", "processor"),
        (OWN, {"files": VISION}, "plain", "tooled"),
        (VLLM, {"files": LEGACY}, "plain", "tooled"),
        (SGLANG, {"files": LEGACY}, "plain", "plain"),
        (VLLM, {"files": VISION, "chosen": "{{ 'chosen' }}"}, "chosen", "chosen"),
    ],
)
def test_each_engine_chooses_among_a_models_templates(load, engine, model, without_tools, with_tools):
    renderer = load(chat_template=NAMED, **model)
    for tools, expected in ((None, without_tools), (CHAT_TOOLS, with_tools)):
        [prompt] = renderer.prompts(CHAT, {"messages": [HI], "tools": tools}, engine.chat)
        assert renderer.tokenizer.decode(unpack_tokens(prompt.tokens).tolist()) == expected


def test_importing_the_engines_loads_no_heavy_library():
    code = "import sys, worker.engines; assert not {'jinja2', 'tokenizers', 'aiohttp'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
