"""How blocks enter and leave the speculative index."""

from router.scheduling.speculative import SpeculativeIndex


def test_a_block_is_pending_until_its_last_entry_leaves():
    index = SpeculativeIndex()
    first = index.add_pending([1, 2])
    second = index.add_pending([1, 3])
    index.drop_pending([first, first])
    assert set(index.pending) == {1, 3}
    index.drop_pending([second])
    assert not index.pending


def test_an_entry_is_confirmed_by_its_last_block():
    index = SpeculativeIndex()
    index.add_pending([1, 2])
    index.add_pending([1, 3])
    index.drop_confirmed({1, 2})
    assert set(index.pending) == {1, 3}


def test_only_answered_entries_expire_or_go_with_a_reset():
    index = SpeculativeIndex()
    index.add_pending([1])
    index.expire_at([index.add_pending([2])], 5.0)
    index.expire_at([index.add_pending([3])], 8.0)
    index.drop_expired(5.0)
    assert (set(index.pending), index.next_expiry_s) == ({1, 3}, 8.0)
    index.drop_answered()
    assert set(index.pending) == {1}


def test_a_request_may_end_after_the_index_was_cleared():
    index = SpeculativeIndex()
    before = index.add_pending([1])
    index.presume([2], capacity_blocks=4)
    index.clear()
    index.add_pending([1])
    index.drop_pending([before])
    assert (set(index.pending), index.presumed) == ({1}, {})
