import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fixtures.rendering_tokenizers import SPACE_STYLES, added, sentencepiece
from tests.support.traffic import words
from worker.protocol.hashing import pack_tokens
from worker.rendering.chunk_cache import ChunkCache
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model
from worker.rendering.renderer import Renderer
from worker.rendering.tokenizer import Tokenizer

FLAGS = ["lstrip", "rstrip", "normalized", "single_word"]
# Among these, tokens begin, end, contain and overlap one another, and one overlaps itself.
SPELLINGS = ["<a>", "<b>", "<a>b", "a<", "><", "b<b>a", "[a[", "ab", "_a", " <b", "[b]", "\n"]
FILLERS = ["a", "b", " ", "  ", "\n", "<", ">", "[", "é", "\u0301", "🦜", "1", "'s"]


@pytest.fixture(scope="module")
def smol():
    return Tokenizer((fetch_model(DEFAULT_MODEL, weights=False) / "tokenizer.json").read_text())


def check_against_plain(tokenizer, spellings, rng, texts):
    cache = ChunkCache(tokenizer, " ".join(spellings), min_chunk_chars=rng.choice([1, 1, 6]))
    for _ in range(texts):
        text = "".join(rng.choices(spellings * 3 + FILLERS, k=rng.randrange(30)))
        assert cache.encode(text) == pack_tokens(tokenizer.encode(text)), (text, tokenizer.added_tokens)
    return cache.used_bytes > 0


@pytest.mark.parametrize("space_style", SPACE_STYLES)
def test_chunks_equal_plain_tokenizing_whatever_the_added_tokens(space_style):
    rng = random.Random(space_style)
    used_cache = 0
    for _ in range(200):
        spellings = rng.sample(SPELLINGS, 4)
        tokens = [added(text, **{flag: rng.random() < 0.2 for flag in FLAGS}) for text in spellings]
        used_cache += check_against_plain(Tokenizer(sentencepiece(space_style, tokens)), spellings, rng, 40)
    assert 20 < used_cache < 200


def test_chunks_equal_plain_tokenizing_for_byte_level_bpe(smol):
    assert check_against_plain(smol, ["<|im_start|>", "<|im_end|>", "<|im_"], random.Random(1), 2000)


def test_the_chunk_unused_for_longest_is_evicted(smol, monkeypatch):
    cache = ChunkCache(smol, "<|im_end|>", capacity_bytes=500, min_chunk_chars=1)
    encode, tokenized = smol.encode, []
    monkeypatch.setattr(smol, "encode", lambda text: tokenized.append(text) or encode(text))
    too_large = "x " * 200
    for chunk in ["a", "b", "a", "c", too_large, "a", "b"]:
        cache.encode(chunk + "<|im_end|>")
    assert [text for text in tokenized if text != "<|im_end|>"] == ["a", "b", "c", too_large, "b"]


def test_threads_share_a_small_cache_within_its_bound(smol):
    cache = ChunkCache(smol, "<|im_end|>", capacity_bytes=2000, min_chunk_chars=1)
    rng = random.Random(1)
    texts = ["".join(f"turn {rng.randrange(20)}<|im_end|>" for _ in range(10)) for _ in range(300)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cache.encode, texts)) == [pack_tokens(smol.encode(text)) for text in texts]
    assert 1500 < cache.used_bytes <= 2000


REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ loop.revindex // 5 }}\n"
    "{{ m.content if loop.revindex < 3 else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
)


@pytest.mark.parametrize("template", [None, REWRITING], ids=["plain", "rewrites earlier turns"])
def test_a_growing_conversation_gets_the_tokens_of_its_whole_text(smollm2, template):
    rng, renderer, messages = random.Random(0), Renderer.load(smollm2, template, routing=True), []
    for turn in range(60):
        pieces = [words(turn, rng.randrange(200)), *rng.choices([*FILLERS, "</think>", "<|im_end|>"], k=4)]
        messages.append({"role": rng.choice(["user", "assistant"]), "content": "".join(rng.sample(pieces, 5))})
        if turn % 7 == 0:
            rng.choice(messages)["content"] += "!"
        body = {"messages": messages}
        assert renderer.chat(body).tokens == pack_tokens(renderer.tokenizer.encode(renderer.chat_text(body)))


def test_only_the_same_salt_is_spared_the_tokenizing(smollm2, monkeypatch):
    renderer, lengths = Renderer.load(smollm2, routing=True), []
    encode = renderer.tokenizer.encode
    monkeypatch.setattr(renderer.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    messages = [{"role": "user", "content": words(seed, 300)} for seed in range(20)]
    totals = []
    for salt in ("x", "x", "y"):
        renderer.chat({"messages": messages, "cache_salt": salt})
        totals.append(sum(lengths) - sum(totals))
    assert totals[1] < 100 and totals[0] == totals[2] > 30_000
