"""Every way in which an engine spells its events gives the same published hashes."""

import msgspec
import pytest

from tests.support.kv_events import DIALECTS, pack_batch
from tests.support.mirrored import Mirrored
from tests.support.traffic import tokens
from worker.protocol.hashing import block_hashes
from worker.sidecar.events import BatchError, decode_batch
from worker.sidecar.mirror import MirrorRules

PROMPT, OTHER = tokens(1, 28), tokens(2, 28)  # seven blocks each


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_stores_removals_and_resets_index_alike(dialect):
    engine = Mirrored(dialect)
    engine.send(engine.stored(PROMPT, 0, 3), engine.stored(OTHER))
    engine.send(engine.stored(PROMPT, 3))
    assert engine.published() == [{*block_hashes(PROMPT, 4), *block_hashes(OTHER, 4)}, set()]
    engine.send(engine.removed(PROMPT, 5))
    assert (engine.tiers(PROMPT), engine.tiers(OTHER), engine.coverage) == ("ddddd--", "ddddddd", "exact")
    engine.send(engine.dialect.cleared(), engine.stored(OTHER, 0, 1))
    assert (engine.tiers(PROMPT), engine.tiers(OTHER)) == ("-------", "d------")


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_salt_has_its_own_chain(dialect):
    engine = Mirrored(dialect)
    engine.send(engine.stored(PROMPT, 0, 2, salt="a"), engine.stored(PROMPT, 2, salt="a"))
    assert engine.published()[0] == set(block_hashes(PROMPT, 4, salt="a"))


@pytest.mark.parametrize("dialect", ["vllm", "vllm-arrays", "sglang"])
@pytest.mark.parametrize("salt", [None, "s", "x"])
async def test_an_adapter_has_its_own_chain_even_with_a_salt_of_its_name(dialect, salt):
    engine = Mirrored(dialect)
    engine.send(engine.stored(PROMPT, 0, 2, adapter="x", salt=salt), engine.stored(PROMPT, 2, adapter="x", salt=salt))
    assert engine.published()[0] == set(block_hashes(PROMPT, 4, salt=salt, adapter="x"))


async def test_an_adapter_known_only_by_number_earns_the_base_model_no_credit():
    engine = Mirrored()
    engine.send(engine.stored(PROMPT, lora_id=3))
    assert (engine.tiers(PROMPT), engine.coverage) == ("-------", "exact")


async def test_shorter_and_longer_arrays_unknown_keys_and_unknown_events_are_read():
    arrays, maps = Mirrored("vllm-arrays"), Mirrored()
    arrays.send(arrays.stored(PROMPT)[:6], [*arrays.stored(OTHER), None, "later", {"still": "later"}], ["Moved", 1])
    arrays.send(arrays.removed(PROMPT, 6)[:2])
    maps.send(maps.stored(PROMPT), maps.stored(OTHER, session_id="s", lookahead_token_ids=[[1]] * 7, later={}))
    maps.send({"type": "Moved"}, maps.removed(PROMPT, 6, locality="LOCAL"))
    for engine in (arrays, maps):
        assert (engine.tiers(PROMPT), engine.tiers(OTHER), engine.coverage) == ("dddddd-", "ddddddd", "exact")
        assert engine.sequencer.counts["unknown_events"] == 1


@pytest.mark.parametrize("extra", [["image-1", -2], b"digest of an embedding"])
async def test_only_the_blocks_before_an_image_or_embedding_match_text(extra):
    engine = Mirrored()
    engine.send(engine.stored(PROMPT, salt="s", extra_keys=[["s"], None, [extra], None, None, None, None]))
    assert (engine.tiers(PROMPT, salt="s"), len(engine.published()[0])) == ("dd-----", 7)


async def test_a_block_stored_twice_goes_with_its_second_removal_and_takes_its_descendants():
    engine = Mirrored()
    engine.send(engine.stored(PROMPT), engine.stored(PROMPT, 2, 3))
    seen = []
    for event in (engine.removed(PROMPT, 2, 3), engine.removed(PROMPT, 2, 3), engine.stored(PROMPT, 2, 3)):
        engine.send(event)
        seen.append(engine.tiers(PROMPT))
    assert seen == ["ddddddd", "dd-----", "ddddddd"]


async def test_an_engine_may_announce_only_the_last_removal():
    engine = Mirrored(rules=MirrorRules(counts_copies=False))
    engine.send(engine.stored(PROMPT), engine.stored(PROMPT, 2, 3), engine.removed(PROMPT, 2, 3))
    assert engine.tiers(PROMPT) == "dd-----"


@pytest.mark.parametrize("medium", ["CPU", "STORAGE", "FS", "OBJ", "CPU_PINNED", "DISK", "EXTERNAL"])
async def test_a_block_is_as_near_as_its_chain(medium):
    engine = Mirrored()
    engine.send(engine.stored(PROMPT), engine.stored(PROMPT, 0, 5, medium=medium))
    assert engine.tiers(PROMPT) == "ddddddd"
    engine.send(engine.removed(PROMPT, 2, 3))
    assert engine.tiers(PROMPT) == "ddhhhhh"
    engine.send(engine.removed(PROMPT, 2, 3, medium=medium))
    assert engine.tiers(PROMPT) == "dd-----"


async def test_an_offload_placeholder_takes_its_name_from_the_block_just_removed():
    engine = Mirrored()
    engine.send(engine.stored(PROMPT), engine.removed(PROMPT))
    engine.send(engine.dialect.stored(engine.digests(PROMPT)[:4], None, [], 0, medium="CPU"))
    assert (engine.tiers(PROMPT), engine.coverage) == ("hhhh---", "exact")


async def test_a_block_needs_every_full_group_and_no_windowed_one():
    engine = Mirrored()
    window = {"group_idx": 2, "kv_cache_spec_kind": "sliding_window"}
    engine.send(engine.stored(PROMPT), engine.stored(PROMPT, group_idx=1, kv_cache_spec_kind="mla_attention"))
    engine.send(engine.stored(PROMPT, **window), engine.stored(OTHER, **window), engine.removed(PROMPT, group_idx=2))
    assert (engine.tiers(PROMPT), engine.tiers(OTHER), engine.coverage) == ("ddddddd", "-------", "exact")
    engine.send(engine.removed(PROMPT, 4, 5, group_idx=1))
    assert engine.tiers(PROMPT) == "dddd---"


@pytest.mark.parametrize("kind", ["sliding_window", "sliding_window_mla", "chunked_local_attention", "mamba"])
async def test_windowed_groups_alone_prove_nothing(kind):
    engine = Mirrored()
    engine.send(engine.stored(PROMPT, kv_cache_spec_kind=kind))
    assert engine.published() == [set(), set()] and engine.coverage != "exact"


async def test_a_store_that_cannot_be_placed_is_not_guessed_at():
    skipping, orphaned = Mirrored(), Mirrored()
    digests = skipping.digests(PROMPT)
    skipping.send(skipping.stored(OTHER), skipping.dialect.stored([digests[0], *digests[2:]], None, PROMPT, 4))
    orphaned.send(orphaned.stored(OTHER), orphaned.stored(PROMPT, 1))
    for engine in (skipping, orphaned):
        assert (engine.published()[0], engine.coverage) == (set(block_hashes(OTHER, 4)), "partial")
        assert engine.sequencer.counts["unplaced_blocks"] == 6


@pytest.mark.parametrize("order", [1, -1])
async def test_the_store_of_part_of_a_block_does_not_set_the_block_size(order):
    engine = Mirrored()
    for event in [engine.stored(PROMPT), engine.dialect.stored([b"half" * 8], None, OTHER[:2], 2)][::order]:
        engine.send(event)
    assert engine.published()[0] == set(block_hashes(PROMPT, 4))


STORE = {"type": "BlockStored", "block_hashes": [1], "token_ids": [5], "block_size": 1}


@pytest.mark.parametrize(
    ("payload", "problem"),
    [
        (b"\xc1", "not msgpack"),
        (pack_batch([STORE])[:-9], "not msgpack"),
        (msgspec.msgpack.encode({"events": []}), "not a list"),
        (pack_batch([], float("nan")), "its time"),
        (pack_batch([7]), "no type"),
        (pack_batch([STORE | {"block_hashes": ["secret"]}]), "a hash"),
        (pack_batch([STORE | {"token_ids": ["secret"]}]), "token_ids"),
        (pack_batch([STORE | {"token_ids": [-1]}]), "token_ids"),
        (pack_batch([STORE | {"block_size": None}]), "block_size"),
        (pack_batch([STORE | {"medium": ["secret"]}]), "medium"),
        (pack_batch([STORE | {"extra_keys": "secret"}]), "extra_keys"),
    ],
)
def test_a_bad_batch_is_named_and_not_quoted(payload, problem):
    with pytest.raises(BatchError, match=problem) as raised:
        decode_batch(payload)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_an_eviction_is_published_even_if_its_blocks_return_in_the_same_batch(dialect):
    engine = Mirrored(dialect)
    engine.send(engine.stored(PROMPT))
    seq = engine.rank.feed.log.seq
    engine.send(engine.removed(PROMPT, 5), engine.stored(PROMPT, 5))
    changes = [entry.change for entry in engine.rank.feed.log.since(seq)]
    assert [(len(change.gone) // 8, len(change.device) // 8) for change in changes] == [(2, 0), (0, 2)]
