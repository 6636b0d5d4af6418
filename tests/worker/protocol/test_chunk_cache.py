import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fixtures.rendering_tokenizers import SPACE_STYLES, added, sentencepiece
from worker.protocol.chunk_cache import ChunkCache
from worker.protocol.hashing import pack_tokens
from worker.protocol.model_files import DEFAULT_MODEL, fetch_model
from worker.protocol.tokenizer import Tokenizer

FLAGS = ["lstrip", "rstrip", "normalized", "single_word"]
# Among these, tokens begin, end, contain and overlap one another, and one overlaps itself.
SPELLINGS = ["<a>", "<b>", "<a>b", "a<", "><", "b<b>a", "[a[", "ab", "_a", " <b", "[b]", "\n"]
FILLERS = ["a", "b", " ", "  ", "\n", "<", ">", "[", "é", "\u0301", "🦜", "1", "'s"]


@pytest.fixture(scope="module")
def smol():
    return Tokenizer.load(fetch_model(DEFAULT_MODEL, weights=False) / "tokenizer.json")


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
