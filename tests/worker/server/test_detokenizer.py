import random

import pytest

from tests.fixtures.rendering_tokenizers import sentencepiece
from worker.rendering.added_tokens import AddedToken
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model
from worker.rendering.tokenizer import Tokenizer
from worker.server.detokenizer import Detokenizer

FRAGMENTS = ["a", "b", "ab", " ", "  ", "\n", "é", "🦜", "你好", "\ufffd", "<s>", "<|im_end|>"]


@pytest.fixture(scope="module")
def smol():
    return Tokenizer((fetch_model(DEFAULT_MODEL, weights=False) / "tokenizer.json").read_text())


@pytest.fixture(scope="module")
def pieces():
    return Tokenizer(sentencepiece())


@pytest.fixture(params=["smol", "pieces"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def stream(detokenizer, tokens):
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("skip", [True, False])
def test_a_reply_is_what_its_tokens_add_to_the_prompts_text(tokenizer, skip):
    rng = random.Random(1)
    for _ in range(300):
        prompt, reply = (tokenizer.encode("".join(rng.choices(FRAGMENTS, k=rng.randrange(n)))) for n in (3, 12))
        text = stream(Detokenizer(tokenizer, prompt, skip_special_tokens=skip), reply)
        assert tokenizer.decode(prompt, skip) + text == tokenizer.decode(prompt + reply, skip)


def test_any_byte_level_tokens_stream_as_they_decode(smol):
    rng = random.Random(1)
    broken = [token for token in range(smol.vocab_size) if "\ufffd" in smol.decode([token])]
    for _ in range(300):
        tokens = rng.choices(broken, k=10) + smol.encode(".")
        assert stream(Detokenizer(smol), tokens) == smol.decode(tokens)


def test_an_added_token_with_accents_streams_as_it_is_written():
    definition = (fetch_model(DEFAULT_MODEL, weights=False) / "tokenizer.json").read_text()
    tokenizer = Tokenizer(definition, [AddedToken("ñandú", special=False)])
    assert stream(Detokenizer(tokenizer), tokenizer.encode("ñandú, é")) == "ñandú, é"


def test_a_leading_space_is_kept_only_after_text(pieces):
    word = pieces.encode("ab")
    assert stream(Detokenizer(pieces), word) == "ab"
    assert stream(Detokenizer(pieces, prompt_tail=word), word) == " ab"


def test_a_character_is_sent_whole_or_not_at_all(tokenizer):
    *start, last = tokenizer.encode("a🦜")
    assert stream(Detokenizer(tokenizer), start) == "a"
    assert Detokenizer(tokenizer, prompt_tail=start).push(last) == "🦜"


def test_ids_beyond_the_vocabulary_add_nothing(tokenizer):
    tokens = [each for token in tokenizer.encode("a 🦜") for each in (tokenizer.vocab_size + 5, token)]
    assert stream(Detokenizer(tokenizer), tokens) == "a 🦜"


def test_a_run_of_invalid_bytes_keeps_flowing(tokenizer):
    continuation_byte = tokenizer.encode("🦜")[-1]
    detokenizer = Detokenizer(tokenizer)
    assert {detokenizer.push(continuation_byte) for _ in range(5000)} == {"\ufffd"}
    assert stream(detokenizer, tokenizer.encode("ab")).strip() == "ab"


def test_text_is_held_only_while_it_may_begin_a_stop_string(smol):
    detokenizer = Detokenizer(smol, stop=["two three", ""])
    sent = [detokenizer.push(token) for token in smol.encode("one two four two")]
    assert sent == ["one", " ", "two four", " "]
    assert (detokenizer.flush(), detokenizer.stopped) == ("two", False)


def test_a_stop_string_cannot_begin_in_the_prompt(smol):
    assert stream(Detokenizer(smol, smol.encode("one"), stop=["one two"]), smol.encode(" two")) == " two"


def test_a_reply_ends_before_the_first_stop_string_to_be_completed(tokenizer):
    rng = random.Random(1)
    letters = ["a", "b", " ", "🦜"]
    for _ in range(500):
        text = "a" + "".join(rng.choices(letters, k=15))
        stops = ["".join(rng.choices(letters, k=rng.randint(1, 5))) for _ in range(2)]
        before_stop = [
            text[: end - len(stop)]
            for end in range(len(text) + 1)
            for stop in sorted(stops, key=len, reverse=True)
            if text[:end].endswith(stop)
        ]
        detokenizer = Detokenizer(tokenizer, stop=stops)
        assert stream(detokenizer, tokenizer.encode(text)) == [*before_stop, text][0]
        assert detokenizer.stopped == bool(before_stop)
