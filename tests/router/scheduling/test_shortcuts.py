"""Each shortcut gives what the long way does."""

import random
from collections import OrderedDict

import pytest

from router.prompts import hash_memory
from router.prompts.hash_memory import HashMemory
from router.scheduling.cost import EVICTION_SHARE
from router.scheduling.directory import UNSAMPLED
from router.scheduling.index import BlockIndex
from router.scheduling.shortlist import OVERLOOKED_SHARE
from router.scheduling.speculative import SpeculativeIndex
from tests.support.placing import Placing, tokenized
from tests.support.traffic import tokens
from worker.protocol.hashing import block_hashes, hash_chain


def branching(rng, count, longest):
    """Sequences that continue, cut and branch from earlier ones."""
    made = [[]]
    for _ in range(count):
        earlier = rng.choice(made[-8:])
        kept = earlier if rng.random() < 0.5 else earlier[: rng.randint(0, len(earlier))]
        made.append((kept + [rng.randrange(3) for _ in range(rng.randrange(longest // 3))])[:longest])
        yield made[-1]


def test_remembered_hashes_equal_computed_ones(monkeypatch):
    monkeypatch.setattr(hash_memory, "KEPT_STRETCHES", 10)
    rng = random.Random(0)
    memory = HashMemory()
    for sequence in branching(rng, 300, 6000):
        arguments = rng.choice([1, 2]), bytes(sequence), rng.choice([4, 8])
        assert list(memory.chain(*arguments)) == hash_chain(*arguments)


@pytest.mark.parametrize("capacity_blocks", [1, 20, 100])
def test_runs_age_as_single_blocks_would(capacity_blocks):
    index = SpeculativeIndex()
    plain = OrderedDict()
    for sequence in branching(random.Random(capacity_blocks), 2000, 30):
        hashes = block_hashes(sequence, 1)
        index.presume(hashes, capacity_blocks)
        for block_hash in reversed(hashes):
            plain[block_hash] = plain.pop(block_hash, None)
        while len(plain) > capacity_blocks:
            plain.popitem(last=False)
        assert index.presumed.keys() == plain.keys()


def test_a_shortlist_keeps_the_session_and_nearly_the_longest_match_and_the_lowest_cost():
    rng = random.Random(0)
    fleet = Placing([f"w{number}" for number in range(120)])
    fleet.add("other size", block_size=32)
    shared_prefixes = [tokens(name, 600) for name in "abc"]
    actives = []
    chats = []
    shortened = 0
    for number in range(600):
        earlier = rng.choice(chats) if chats and rng.random() < 0.6 else rng.choice(shared_prefixes)
        prompt = earlier + tokens(number, rng.randrange(50, 900))
        chats.append(prompt)
        arguments = (
            tokenized(prompt, session=number % 50 if number % 4 == 0 else None),
            fleet.placer.workers,
            fleet.now_s,
        )
        short = fleet.placer.decide(*arguments)
        full = fleet.placer.decide(*arguments, score_all=True)
        assert (short.reason == "session") == (full.reason == "session")
        assert 0 <= full.best.match.tokens - short.best.match.tokens <= OVERLOOKED_SHARE * len(prompt)
        [chosen] = (candidate for candidate in full.candidates if candidate.worker is short.chosen.worker)
        assert chosen.cost_s <= (1 + EVICTION_SHARE) * full.chosen.cost_s  # the term it cannot see
        if len(short.candidates) < 30:
            shortened += 1
        active = fleet.placer.dispatch(short, fleet.now_s)
        actives.append(active)
        fleet.publish(active.worker.id, prompt)
        fleet.answer(active, 0.01)
        if len(actives) > 200:
            fleet.finish(actives.pop(rng.randrange(200)))
    assert shortened > 550 and sum(worker.last_turn > 0 for worker in fleet.placer.workers) > 110


def test_the_directory_lists_just_those_that_hold_a_block_whatever_befalls_them():
    rng, fleet, actives, seen = random.Random(0), Placing([f"w{n}" for n in range(30)], capacity_tokens=4096), [], set()
    prompts = [tokens(number % 4, 400) + tokens(-number, 600) for number in range(1, 24)]
    sampled = {each for prompt in prompts for each in block_hashes(prompt) if not each & UNSAMPLED}
    for step in range(1500):
        name, prompt, chance = rng.choice(list(fleet.workers)[::4]), rng.choice(prompts), rng.random()
        kv_cache = fleet.workers[name].kv_cache
        if step % 100 == 99:
            if step > 700:
                del fleet.workers[name]
            fleet.add(f"new{step}", 4096)
        elif chance < 0.4 and kv_cache.index:
            fleet.publish(name, prompt, rng.choice(["device", "host", "gone"]))
        elif chance < 0.65:
            actives.append(fleet.send(prompt, only=[name]))
        elif chance < 0.9 and actives:
            active = actives.pop(rng.randrange(len(actives)))
            if rng.random() < 0.8:
                fleet.answer(active, 1.0)
            fleet.finish(active)
        elif chance < 0.95:
            rng.choice([kv_cache.forget, kv_cache.invalidate])()
        else:
            kv_cache.install(BlockIndex("epoch", 0), fleet.now_s)
        if step > 300 and step % 20 == 0:
            for block_hash in sampled:
                holders = {worker for worker in fleet.placer.workers if worker.kv_cache.may_hold(block_hash)}
                assert set(fleet.placer._shortlister._directory.holders(block_hash)) == holders
                seen.add(len(holders))
    assert {0, 1, 2, 3} <= seen
