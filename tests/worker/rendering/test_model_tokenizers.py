"""Each engine's tokenizer for a model, against what the engine's own loader gave."""

import json
import zlib
from pathlib import Path

import pytest

from tests.fixtures.tokenizer_models import MODELS, texts, write_model
from worker.engines import KNOWN_ENGINES, SGLANG, VLLM
from worker.protocol.hashing import pack_tokens, unpack_tokens
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model, read_config
from worker.rendering.model_folder import ModelFolder
from worker.rendering.model_tokenizers import ModelTokenizers
from worker.rendering.renderer import Renderer, prompt_tokens

FIXTURES = Path(__file__).parents[2] / "fixtures"
RECORDED = {engine: json.loads((FIXTURES / f"{engine}_tokens.json").read_text()) for engine in ("vllm", "sglang")}
RECORDED["warmroute"] = RECORDED["vllm"]
STEPS = "Steps:\n\n1. Open it"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def tokenizers_in(folder):
    return ModelTokenizers(ModelFolder.read(folder), read_config(folder / "tokenizer.json"))


@pytest.mark.parametrize("name", [*MODELS, DEFAULT_MODEL])
def test_every_engine_gets_the_tokens_of_its_own_loader(tmp_path, name):
    folder = write_model(name, tmp_path) if name in MODELS else fetch_model(name, weights=False)
    tokenizers = tokenizers_in(folder)
    for engine, recorded in RECORDED.items():
        built = tokenizers.of(KNOWN_ENGINES[engine].chat)
        tokens = [built.tokenizer.encode(text) for text in texts()]
        assert recorded[name] == {
            "crc": zlib.crc32(json.dumps(tokens).encode()),
            "prompt": built.tokenizer.encode(STEPS, add_special_tokens=True),
            "special_tokens": built.recipe.special_tokens,
        }, engine


def test_smollm2_splits_the_newlines_before_a_digit_except_on_sglang(renderer):
    assert prompt_tokens(DEFAULT_MODEL, {"prompt": STEPS})[:5] == [21831, 42, 198, 198, 33]
    [prompt] = renderer.prompts(COMPLETIONS, {"prompt": STEPS}, SGLANG.chat)
    assert unpack_tokens(prompt.tokens).tolist()[:4] == [21831, 42, 1116, 33]


def test_smollm2_keeps_the_fingerprint_that_released_sidecars_announce(renderer):
    assert renderer.fingerprint == "256643ae27a7d105"


def test_engines_that_agree_share_one_tokenizer(tmp_path):
    tokenizers = tokenizers_in(write_model("qwen2", tmp_path))
    assert tokenizers.of(VLLM.chat) is tokenizers.of(SGLANG.chat) is tokenizers.own


def test_a_model_that_transformers_knows_by_its_hub_name_keeps_its_file(tmp_path):
    known = write_model("llama", tmp_path / "models--deepseek-ai--DeepSeek-R1-Distill-Llama-8B/snapshots/abc")
    other = write_model("llama", tmp_path / "models--acme--llama/snapshots/abc")
    assert tokenizers_in(known).own.recipe.pre_tokenizer is None
    assert tokenizers_in(other).own.recipe.pre_tokenizer["type"] == "Metaspace"


def test_engines_with_different_tokenizers_share_no_chunk(smollm2):
    renderer, tokenizers = Renderer.load(smollm2, routing=True), tokenizers_in(smollm2)
    body = {"messages": [{"role": "user", "content": f"{turn} {STEPS}" * 100} for turn in range(20)]}
    for rules in (VLLM.chat, SGLANG.chat) * 2:
        whole = pack_tokens(tokenizers.of(rules).tokenizer.encode(renderer.chat_text(body)))
        assert renderer.prompts(CHAT, body, rules)[0].tokens == whole
        chat = renderer.local_chat(body, rules)
        assert renderer.chunks.encode(chat.text, chat.salt) == whole


def test_a_text_is_not_cut_at_a_token_that_the_engines_tokenizer_lacks(tmp_path):
    folder = write_model("gpt2 overruled", tmp_path)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": {}}')
    renderer = Renderer.load(folder, "{% for message in messages %}<s>{{ message.content }}{% endfor %}")
    body = {"messages": [{"role": "user", "content": "the  " * 300}] * 20}
    whole = tokenizers_in(folder).of(SGLANG.chat).tokenizer.encode(renderer.chat_text(body))
    assert renderer.prompts(CHAT, body, SGLANG.chat)[0].tokens == pack_tokens(whole)
    assert renderer.local_chat(body, SGLANG.chat) is None
    assert renderer.local_chat(body, VLLM.chat) is not None
