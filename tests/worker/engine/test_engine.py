import weakref

import pytest

from tests.support.checked_runner import CheckedRunner, expected_output
from tests.support.processes import wait_for
from tests.support.traffic import tokens
from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import Sampling
from worker.engine.request import Request
from worker.engine.scheduler import Limits
from worker.protocol.errors import RequestError
from worker.protocol.hashing import block_hashes, format_hash


@pytest.fixture
def engine():
    engine = Engine(CheckedRunner(4, 32), BlockPool(4, 32), Limits(1000))
    yield engine
    engine.close()


def test_lookup_changes_nothing(engine):
    for seed in range(3):
        engine.generate(tokens(seed, 13), 1)
    before = engine.eviction_order(), engine.stats()
    assert engine.lookup(tokens(0, 13)).cached_tokens == 12
    assert (engine.eviction_order(), engine.stats()) == before


def test_pages_list_each_block_once(engine):
    engine.generate(tokens(1, 41), 1)
    listed, cursor = [], None
    while (page := engine.cached_blocks(cursor, limit=3)).next:
        listed += page.blocks
        cursor = page.next
    assert [block.hash for block in listed + page.blocks] == sorted(map(format_hash, block_hashes(tokens(1, 41), 4)))


def test_a_recent_request_shows_its_prompt_blocks(engine):
    engine.generate(tokens(1, 9), 1, salt="s")
    found = engine.request_blocks(engine.generate(tokens(1, 14), 9, salt="s").request_id)
    assert (found.prompt_tokens, found.cached_tokens) == (14, 8)
    assert found.block_hashes == [format_hash(each) for each in block_hashes(tokens(1, 14), 4, salt="s")]
    assert engine.request_blocks("other") is None


def test_nothing_else_is_kept_of_a_request_that_has_ended(engine):
    request = Request(engine.chain(tokens(1, 9)), sampling=Sampling(0), max_tokens=1)
    kept = weakref.ref(request)
    engine.submit("ended", [request], lambda output: None)
    del request
    engine.generate(tokens(2, 9), 4)
    wait_for(lambda: kept() is None)
    found = engine.request_blocks("ended")
    assert (found.prompt_tokens, found.cached_tokens, len(found.block_hashes)) == (9, 0, 2)


def test_a_reader_that_raises_loses_only_its_own_request(engine):
    unread = Request(engine.chain(tokens(1, 5)), sampling=Sampling(0), max_tokens=50)
    engine.submit("id", [unread], lambda output: 1 / 0)
    assert engine.generate(tokens(2, 5), 9).tokens == expected_output(tokens(2, 5), 9)
    assert unread.finished and len(unread.chain.tokens) == 6


def test_a_failed_step_fails_its_requests_and_all_later_ones(engine, monkeypatch):
    monkeypatch.setattr(engine.runner, "run", lambda plan: 1 / 0)
    for status in (500, 503):
        with pytest.raises(RequestError, match="ZeroDivisionError") as caught:
            engine.generate(tokens(1, 5), 1)
        assert caught.value.status == status
