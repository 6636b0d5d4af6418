"""SGLang's frames, encoded by structs with the fields and options of its `srt/disaggregation/kv_events.py`."""

import hashlib
import random
from array import array

import msgspec
import pytest
from msgspec import UNSET, defstruct

from tests.support.mirrored import Mirrored
from tests.support.traffic import tokens
from worker.protocol.hashing import block_hashes
from worker.sidecar.mirror import MirrorRules

PROMPT = tokens(1, 40)
BLOCK_SIZE = 8


def struct(name, required, optional, **options):
    fields = [*required.split(), *((field, object, default) for field, default in optional.items())]
    return defstruct(name, fields, tag=True, **options)


class Release:
    """0.5.19 sends arrays, with the salt in a map at the end. 1.0.1 sends maps without their defaults."""

    def __init__(self, version, page_tokens=1):
        self.page_tokens = page_tokens
        self.arrays = version == "0.5.19"
        options = {"array_like": True} if self.arrays else {"omit_defaults": True}
        required, of_removal = "block_hashes parent_block_hash token_ids block_size lora_id", {"medium": None}
        of_store = dict(of_removal)
        if not self.arrays:
            of_store |= dict.fromkeys(["cache_salt", "session_id", "lora_name", "mm_routing_spans"])
            of_store |= {"request_cache_salt": UNSET, "ownership": None}
            of_removal |= {"ownership": None}
        self._stored = struct("BlockStored", required, of_store, **options)
        self._salted = struct("BlockStored", required, of_store | {"metadata": None}, **options)
        self._removed = struct("BlockRemoved", "block_hashes", of_removal, **options)
        self._batch = defstruct("KVEventBatch", ["ts", "events", "attn_dp_rank"], array_like=True)
        self.cleared = struct("AllBlocksCleared", "", {}, **options)
        self.mirrored = Mirrored("sglang", rules=MirrorRules(False, BLOCK_SIZE))

    def hashes(self, prompt, salt=None):
        digest, hashes, size = (salt or "").encode(), [], self.page_tokens
        for start in range(0, len(prompt) - size + 1, size):
            digest = hashlib.sha256(digest + array("I", prompt[start : start + size]).tobytes()).digest()
            hashes.append(int.from_bytes(digest[:8], signed=True))
        return hashes

    def stored(self, prompt, first=0, *, salt=None, medium="GPU", token_ids=None, **more):
        hashes, size = self.hashes(prompt, salt), self.page_tokens
        token_ids = (token_ids or prompt)[first * size : len(hashes) * size]
        fields = hashes[first:], hashes[first - 1] if first else None, token_ids, size, None, medium
        if salt and self.arrays:
            return self._salted(*fields, {"cache_salt": salt})
        return self._stored(*fields, **({"cache_salt": salt} if salt else {}), **more)

    def removed(self, prompt, first=0, medium="GPU", **more):
        return self._removed(self.hashes(prompt)[first:], medium, **more)

    def send(self, *events):
        seq = self.mirrored.sequencer.position.next_seq
        self.mirrored.deliver(seq, msgspec.msgpack.encode(self._batch(1000.0 + seq, list(events), 0)))
        assert not self.mirrored.sequencer.counts["corrupt_batches"]


@pytest.fixture(params=["0.5.19", "1.0.1"])
def version(request):
    return request.param


@pytest.mark.parametrize(("page_tokens", "block_size"), [(1, 8), (3, 9), (8, 8), (20, 20)])
async def test_pages_are_regrouped_however_the_stores_are_cut(version, page_tokens, block_size):
    engine = Release(version, page_tokens)
    engine.send(engine.cleared(), engine.stored(PROMPT[:page_tokens]))
    engine.send(engine.stored(PROMPT, 1), engine.stored(PROMPT, salt="tenant"))
    expected = {*block_hashes(PROMPT, block_size), *block_hashes(PROMPT, block_size, salt="tenant")}
    assert (engine.mirrored.published()[0], engine.mirrored.coverage) == (expected, "exact")


async def test_a_branch_may_part_inside_a_block_and_outlive_the_trunk(version):
    engine, branch = Release(version), PROMPT[:11] + tokens(2, 21)
    engine.send(engine.stored(PROMPT), engine.stored(branch, 11))
    engine.send(engine.removed(PROMPT, 11))
    assert (engine.mirrored.tiers(PROMPT), engine.mirrored.tiers(branch)) == ("d----", "dddd")


async def test_the_host_tier_keeps_what_the_device_drops(version):
    engine = Release(version)
    engine.send(engine.stored(PROMPT), engine.stored(PROMPT, medium="CPU_PINNED"), engine.removed(PROMPT, 20))
    assert engine.mirrored.tiers(PROMPT) == "ddhhh"
    engine.send(engine.removed(PROMPT, 30, "CPU_PINNED"), engine.stored(PROMPT[:24], 20))
    assert engine.mirrored.tiers(PROMPT) == "ddd--"


async def test_eagles_pairs_of_tokens_name_the_same_blocks(version):
    engine = Release(version)
    engine.send(engine.stored(PROMPT, token_ids=list(zip(PROMPT, [*PROMPT[1:], 7], strict=True))))
    assert engine.mirrored.tiers(PROMPT) == "ddddd"


async def test_the_later_fields_are_read_and_anothers_blocks_are_skipped():
    engine = Release("1.0.1")
    engine.send(engine.stored(PROMPT, session_id="s", request_cache_salt=None))
    engine.send(engine.stored(tokens(2, 16), lora_name="x"), engine.stored(tokens(3, 16), ownership="store"))
    engine.send(engine.removed(PROMPT, ownership="store"))
    assert engine.mirrored.published()[0] == {*block_hashes(PROMPT, 8), *block_hashes(tokens(2, 16), 8, adapter="x")}


@pytest.mark.parametrize("seed", range(2))
async def test_the_feed_equals_a_radix_cache_through_random_branches_and_evictions(seed):
    engine, rng, cached = Release("1.0.1"), random.Random(seed), {()}
    for _ in range(250):
        prompt = rng.choice(sorted(cached))
        if len(cached) > 900 or (prompt and rng.random() < 0.2):
            leaf = rng.choice(sorted(cached - {each[:-1] for each in cached}))
            end = len(leaf)
            for _ in range(rng.randint(1, 30)):
                if end and not any(len(each) == end + 1 and each[:end] == leaf[:end] for each in cached):
                    cached.remove(leaf[:end])
                    end -= 1
            engine.send(engine.removed(leaf, end))
        else:
            held = len(prompt)
            prompt += tuple(rng.choices([1, 2], k=rng.randint(1, 25)))
            while held < len(prompt) and prompt[: held + 1] in cached:
                held += 1
            cached.update(prompt[:end] for end in range(held, len(prompt) + 1))
            engine.send(engine.stored(prompt, held)) if held < len(prompt) else None
        whole = {block_hashes(each, BLOCK_SIZE)[-1] for each in cached if each and not len(each) % BLOCK_SIZE}
        assert (engine.mirrored.published()[0], engine.mirrored.coverage) == (whole, "exact")
