"""The fuzzed properties, on the inputs that fuzzing starts from and on those that once broke them."""

import random

import pytest

from tests.fuzz.targets import TARGETS

FINDINGS = {
    "a_refusal_after_an_offer_of_http_2": (
        "http_server",
        b"GET /refused HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
    ),
    "a_spare_blank_line": (
        "stream",
        b'data: {"choices":[],"usage":{"prompt_tokens":1,"completion_tokens":1}}\n\n\n' * 9,
    ),
    "usage_without_counts": ("stream", b'data: {"usage":"x"}\n\ndata: {"a_tokens":1}\n\n' * 50),
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_property_holds_on_the_seeds_and_near_them(name):
    check, mutate, seeds = TARGETS[name]
    for seed in seeds:
        check(seed)
    for number in range(30):
        check(mutate(seeds[0], random.Random(number)))


@pytest.mark.parametrize("name", FINDINGS)
def test_a_finding_stays_fixed(name):
    target, data = FINDINGS[name]
    TARGETS[target][0](data)
