import json

import pytest

from router.warmup.hot_prefixes import KEPT_PREFIXES, HotPrefix, HotPrefixes, common_request

FILLER = {"role": "user", "content": "."}


def user(content):
    return {"role": "user", "content": content}


def part(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ({"prompt": "the same, a"}, {"prompt": "the same, b"}, {"prompt": "the same, "}),
        ({"prompt": [1, 2, 3]}, {"prompt": [1, 2, 4, 5]}, {"prompt": [1, 2]}),
        ({"messages": [user("doc a"), user("x")]}, {"messages": [user("doc b")]}, {"messages": [user("doc ")]}),
        (
            {"messages": [user([part("doc"), part("a")])], "tools": [1], "user": "me"},
            {"messages": [user([part("doc"), part("b")])], "tools": [1], "user": "me"},
            {"messages": [user([part("doc")])], "tools": [1]},
        ),
        (
            {"system": "rules for a", "messages": [user("a")]},
            {"system": "rules for b", "messages": [user("b")]},
            {"system": "rules for ", "messages": [FILLER]},
        ),
    ],
)
def test_only_what_two_requests_share_is_kept(first, second, shared):
    kept = common_request("/v1/any", json.dumps(first).encode(), json.dumps(second).encode())
    assert json.loads(kept) == shared | {"max_tokens": 1}


def test_the_hottest_stay_and_memory_is_bounded():
    hot = HotPrefixes()
    for number in range(1, 10 * KEPT_PREFIXES):
        for block_hash, tail in ((-1, number), (number, "a"), (number, "b")):
            body = json.dumps({"prompt": f"prefix {block_hash}: {tail}"}).encode()
            if hot.note_use(block_hash, 100, now_s=number):
                hot.note_body(block_hash, HotPrefix("m", "/v1/completions", 100, body), now_s=number)
    kept = hot.hottest("m", 700)
    assert len(kept) <= KEPT_PREFIXES and json.loads(kept[0].body)["prompt"] == "prefix -1: "
