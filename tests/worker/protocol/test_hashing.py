import struct

import pytest
import warmroute
import xxhash

from worker.protocol.hashing import block_hashes, chain_root, format_hash, hittable_blocks

TOKENS = [1, 2, 3, 4, 5, 6, 7, 4_000_000_000, 9]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["89ced02b184c754a", "d6e3db10d621090b"]),
        ({"salt": "tenant"}, ["fab95fa2036b3b72", "53804fa3ba869510"]),
        ({"adapter": "sql"}, ["6d025afa70631781", "1c20333a5acb5168"]),
        ({"salt": "tenant", "adapter": "sql"}, ["3378c73ef89d22eb", "d5d3cd9368c67d30"]),
    ],
)
def test_golden_vectors(options, expected):
    assert [format_hash(each) for each in block_hashes(TOKENS, 4, **options)] == expected
    assert [warmroute.format_hash(each) for each in warmroute.block_hashes(TOKENS, 4, **options)] == expected


def test_the_documented_recipe_gives_the_same_hashes():
    salt = "sälz".encode()
    root = xxhash.xxh3_64_intdigest(b"warmroute/1" + struct.pack("<I", len(salt)) + salt + struct.pack("<I", 0))
    first = xxhash.xxh3_64_intdigest(struct.pack("<4I", *TOKENS[:4]), seed=root)
    second = xxhash.xxh3_64_intdigest(struct.pack("<4I", *TOKENS[4:8]), seed=first)
    assert block_hashes(TOKENS, 4, salt="sälz") == [first, second]


def test_salt_and_adapter_cannot_stand_in_for_each_other():
    pairs = [(None, None), ("ab", "c"), ("a", "bc"), ("abc", None), (None, "abc")]
    assert len({chain_root(*pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize(("prompt_tokens", "blocks"), [(0, 0), (15, 0), (16, 0), (17, 1), (32, 1), (33, 2)])
def test_the_last_token_is_never_a_hit(prompt_tokens, blocks):
    assert hittable_blocks(prompt_tokens, 16) == blocks
