"""The pool, its pins and its feed, under any order of operations."""

import contextlib
import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from router.scheduling.index import ON_DEVICE, ON_HOST, BlockIndex
from tests.support.checked_runner import CheckedRunner, expected_output
from tests.support.stepper import Stepper, output
from worker.cache.blocks import TokenChain
from worker.cache.eviction import EVICTION_RULES
from worker.cache.pins import PinSpec
from worker.engine.plan import Chunk, Plan
from worker.protocol.errors import RequestError
from worker.protocol.feed import Announcement, Tier, decode_message, encode_message
from worker.publisher.log import FeedLog

NAMES = st.sampled_from(["a", "b", "c"])
# Few distinct blocks, so that prompts overlap, fork and repeat.
PROMPTS = st.lists(st.sampled_from([(0, 0), (0, 1), (1, 2), (2,)]), min_size=1, max_size=6).map(lambda p: sum(p, ()))


def blocks_of(chain):
    """As a peer would export them."""
    runner, slots = CheckedRunner(2, len(chain.tokens)), range(len(chain.tokens))
    runner.run(Plan([Chunk(chain.tokens, 0, slots, None)]))
    return runner.read_blocks([(Tier.DEVICE, slot) for slot in slots[: len(chain.hashes)]])


class PoolMachine(RuleBasedStateMachine):
    def __init__(self, eviction):
        super().__init__()
        self.eviction = eviction

    @initialize(device=st.integers(4, 12), host=st.sampled_from([0, 1, 3, 12]), step_tokens=st.sampled_from([3, 64]))
    def start(self, device, host, step_tokens):
        self.stepper = Stepper(
            device, host, block_size=2, eviction=self.eviction, step_tokens=step_tokens, pin_budget=0.6
        )
        self.pool, self.scheduler = self.stepper.pool, self.stepper.scheduler
        self.requests = []
        self.imports = []
        self.log = FeedLog(Announcement("w", "http://w:1", ("m",), 2, 2 * device), "epoch")
        self.index = BlockIndex("epoch", 0)

    @rule(prompt=PROMPTS, max_tokens=st.integers(1, 6), salt=st.sampled_from([None, None, "s"]), finish=st.booleans())
    def allocate(self, prompt, max_tokens, salt, finish):
        with contextlib.suppress(RequestError):
            self.requests.append(self.stepper.add(prompt, max_tokens, salt))
        if finish:
            self.stepper.drain()

    @rule(prompt=PROMPTS, name=st.none() | NAMES, ttl_s=st.sampled_from([1.0, 1e9]), finish=st.booleans())
    def pin(self, prompt, name, ttl_s, finish):
        pinned = self.scheduler.pins.pinned_blocks
        try:
            self.requests.append(self.stepper.add(prompt, pin=PinSpec(len(prompt), name, ttl_s)))
        except RequestError:
            assert self.scheduler.pins.pinned_blocks == pinned
        if finish:
            self.stepper.drain()

    @rule(seed=st.integers(0, 9))
    def reorder(self, seed):
        """Whatever the adaptive rule may learn, as it would take too many steps to teach it."""
        forecast, rng = self.pool._forecast, random.Random(seed)
        forecast.hit_density = lambda cohort: rng.random()
        forecast._end_epoch()

    @rule(name=NAMES)
    def unpin(self, name):
        self.scheduler.pins.remove(name, self.stepper.now_s)

    @rule(steps=st.integers(1, 3))
    def step(self, steps):
        self.stepper.now_s += 0.7
        self.scheduler.pins.expire(self.stepper.now_s)
        for _ in range(steps):
            self.stepper.step()

    @precondition(lambda self: self.requests)
    @rule(choice=st.integers(0, 3), during_step=st.booleans())
    def abort(self, choice, during_step):
        now_s = self.stepper.now_s
        step = self.scheduler.schedule(now_s) if during_step else None
        self.scheduler.abort(self.requests[-1 - choice % len(self.requests)], now_s)
        if step:
            self.scheduler.commit(step, self.stepper.runner.run(step.plan), now_s)

    @rule(prompt=PROMPTS)
    def begin_import(self, prompt):
        chain = TokenChain(prompt, 2)
        first = len(self.pool.match(chain, len(chain.hashes)))
        slots = self.pool.reserve_host_slots(chain, len(chain.hashes) - first)
        self.stepper.runner.write_host_blocks(slots, blocks_of(chain)[first : first + len(slots)])
        self.imports.append((chain, first, slots))

    @precondition(lambda self: self.imports)
    @rule(lost=st.integers(0, 1))
    def end_import(self, lost):
        chain, first, slots = self.imports.pop(0)
        self.pool.enter(chain, first, slots, max(0, len(slots) - lost), self.stepper.now_s)

    @invariant()
    def every_block_would_be_exported_right(self):
        for block in self.pool.cached.values():
            tokens, each = [], block
            while each:
                tokens[:0] = each.tokens
                each = each.parent
            place = self.pool.copies.locate(block.tier, block.slot)
            assert self.stepper.runner.read_blocks([place]) == blocks_of(TokenChain(tokens, 2))[-1:]

    @rule()
    def reset(self):
        self.pool.reset()
        assert all(block.refs for block in self.pool.cached.values())

    @invariant()
    def every_slot_has_exactly_one_owner(self):
        copies = self.pool.copies
        reserved = [slot for _, _, slots in self.imports for slot in slots]
        on_host = [*copies.empty_host_slots, *copies._host_copies.values(), *reserved]
        slots = {Tier.DEVICE: list(self.pool._empty_slots), Tier.HOST: on_host}
        for block in self.pool.cached.values():
            slots[block.tier].append(block.slot)
        for table in self.tables():
            slots[Tier.DEVICE] += table.uncached_slots + table.slots[len(table.blocks) :].tolist()
        assert sorted(slots[Tier.DEVICE]) == list(range(self.pool.device_blocks))
        assert sorted(slots[Tier.HOST]) == list(range(self.pool.host_blocks))

    @invariant()
    def references_are_counted_and_pinned_blocks_stay(self):
        holders = [*self.tables(), *self.scheduler.pins.held.values()]
        references = Counter(block for holder in holders for block in holder.blocks)
        assert references == Counter({block: block.refs for block in self.pool.cached.values() if block.refs})
        assert all(block.tier is Tier.DEVICE for block in references)
        assert self.scheduler.pins.pinned_blocks <= self.scheduler.pins.budget_blocks
        firm = [*self.tables(), *(pin for pin in self.scheduler.pins.held.values() if pin.named)]
        staying = {block for holder in firm for block in holder.blocks}
        assert self.scheduler.pins.evictable_blocks() == references.keys() - staying

    @invariant()
    def the_feed_rebuilds_the_reachable_blocks(self):
        self.log.record(self.pool.take_moves())
        for entry in self.log.since(self.index.seq):
            self.index.apply(decode_message(encode_message(entry.change)))
        fresh = BlockIndex("epoch", self.log.seq)
        for page in self.log.snapshot():
            fresh.place(page.device, page.host)
        on_any, on_device = self.reachable(set(Tier)), self.reachable({Tier.DEVICE})
        assert on_any == set(self.pool.cached)
        for index in (self.index, fresh):
            assert dict(index.tiers.items()) == {each: ON_DEVICE if each in on_device else ON_HOST for each in on_any}
            assert (index.blocks, index.host_blocks) == (len(on_any), len(on_any - on_device))

    @invariant()
    def every_unused_block_would_leave_and_before_its_parent(self):
        for tier in Tier:
            order = self.pool.eviction_order(tier)
            assert Counter(order) == Counter(b for b in self.pool.cached.values() if b.tier is tier and not b.refs)
            assert not any(block.parent in order[:index] for index, block in enumerate(order))

    def teardown(self):
        if not hasattr(self, "stepper"):
            return
        self.stepper.drain()
        for request in self.requests:
            prompt = request.chain.tokens[: request.prompt_tokens]
            assert output(request) == expected_output(prompt, len(output(request)))
        for name in list(self.scheduler.pins.held):
            self.scheduler.pins.remove(name, self.stepper.now_s)
        assert (self.pool.free_blocks, self.scheduler.pins.pinned_blocks) == (self.pool.device_blocks, 0)

    def tables(self):
        return [request.table for request in self.requests if request.table]

    def reachable(self, tiers):
        def whole(block):
            return block is None or (
                self.pool.cached.get(block.hash) is block and block.tier in tiers and whole(block.parent)
            )

        return {block.hash for block in self.pool.cached.values() if whole(block)}


@pytest.mark.parametrize("eviction", EVICTION_RULES)
def test_the_pool_stays_whole(eviction):
    seeded = settings(max_examples=125, stateful_step_count=50, derandomize=True, database=None, deadline=None)
    run_state_machine_as_test(lambda: PoolMachine(eviction), settings=seeded)
