import pytest

from router.config.schema import PoolSpec
from router.fleet.member import Member
from router.fleet.pool import Pool
from router.scheduling.index import BlockIndex
from worker.protocol.feed import FeedPosition


@pytest.mark.parametrize(("indexed", "kept"), [("old", False), ("new", True)])
def test_a_health_check_with_a_new_epoch_drops_only_an_older_index(indexed, kept):
    member = Member("http://127.0.0.1:1", Pool("m", PoolSpec(), lambda: None))
    member.note_position(FeedPosition("w", "old", 0))
    member.view.kv_cache.install(BlockIndex(indexed, 0), 0.0)
    member.note_position(FeedPosition("w", "new", 0))
    assert (member.view.kv_cache.index is not None) == kept
