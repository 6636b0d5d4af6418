"""Rendering does work in proportion to a body, and none for a text that cannot be served."""

import pytest

from worker.engines.sglang.from_messages import chat_of_messages
from worker.engines.sglang.from_responses import chat_of_response
from worker.protocol.errors import RequestError
from worker.rendering.renderer import MAX_ROUTED_CHARS, Renderer


def noting_lengths(monkeypatch, owner, name):
    lengths, call = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda data, **options: lengths.append(len(data)) or call(data, **options))
    return lengths


def test_only_the_start_of_a_text_far_beyond_the_context_is_tokenized(renderer, monkeypatch):
    lengths = noting_lengths(monkeypatch, renderer.tokenizer, "encode")
    with pytest.raises(RequestError, match="context holds 8192 tokens"):
        renderer.within(8192).completion({"prompt": "a" * 20_000_000})
    assert sum(lengths) < 200_000


def test_a_long_text_of_few_tokens_still_fits(renderer):
    body = {"prompt": " " * 50_000}
    [prompt] = renderer.completion(body)
    assert prompt.token_count < 50_000 / 16
    assert renderer.within(prompt.token_count).completion(body) == [prompt]


def test_a_routers_limit_on_text_holds_for_a_batch_as_a_whole(smollm2):
    with pytest.raises(RequestError) as caught:
        Renderer.load(smollm2, routing=True).completion({"prompt": ["a" * (MAX_ROUTED_CHARS // 4)] * 5})
    assert caught.value.code == "too_long"


def test_a_long_salt_is_not_hashed_again_for_each_chunk(renderer, monkeypatch):
    lengths = noting_lengths(monkeypatch, renderer.chunks, "_digest")
    messages = [{"role": "user", "content": f"{number} " * 500} for number in range(50)]
    renderer.chat({"messages": messages, "cache_salt": "s" * 100_000})
    assert len(lengths) > 10 and sum(lengths) < 100_000


def test_sglang_joins_a_long_run_of_items_into_one_answer():
    call = {"type": "function_call", "call_id": "c", "name": "f"}
    thought = {"type": "reasoning", "summary": [{"text": "t"}]}
    texts = [{"role": "assistant", "content": content} for content in ("a", "b", [{"type": "text", "text": "c"}], "d")]
    [answer] = chat_of_response({"input": [thought, call] * 500 + texts}, keeps_late_system=True)["messages"]
    assert (len(answer["tool_calls"]), answer["reasoning_content"]) == (500, "\n".join("t" * 500))
    assert [part["text"] for part in answer["content"]] == ["a\n\nb", "c", "d"]


def test_sglang_puts_a_run_of_system_messages_into_one_turn():
    note, question = {"role": "system", "content": "n"}, {"role": "user", "content": "q"}
    body = {"messages": [question, note, note, {"role": "assistant", "content": "a"}, note, note]}
    messages = chat_of_messages(body, keeps_late_system=False, reads_reasoning=False)["messages"]
    notes = "<system>n</system>\n\n<system>n</system>"
    assert [each["content"] for each in messages] == [f"q\n\n{notes}", "a", notes]
