"""The rules for snapshots, gaps and resuming, without a socket or a clock."""

import pytest

from router.fleet.feeds.sync import FeedSync, SnapshotTotals
from router.scheduling.index import BlockIndex, FeedGapError
from tests.support.index_owner import Owner
from worker.protocol.feed import Announcement, Change, Load, Snapshot, Status
from worker.protocol.hashing import pack_hashes

WORKER = Announcement("w", "http://w", ("m",), 16, 1024)


def status(seq, epoch="old"):
    return Status(WORKER, Load(), epoch=epoch, seq=seq)


def change(seq, epoch="old"):
    """It adds the block whose hash is its own number."""
    return Change(device=pack_hashes([seq]), epoch=epoch, seq=seq)


def page(block, *, first, last):
    return Snapshot(pack_hashes([block]), b"", first, last, epoch="new", seq=20)


@pytest.fixture
def owner():
    return Owner(BlockIndex("old", 5))


@pytest.fixture
def sync(owner):
    sync = FeedSync(owner)
    sync.start()
    return sync


def test_only_an_index_of_the_feeds_epoch_is_resumed(owner):
    assert FeedSync(owner).start() == ("old", 5)
    assert FeedSync(owner).start("old") == ("old", 5)
    assert FeedSync(owner).start("new") is None
    assert FeedSync(Owner()).start() is None


def test_a_stream_resumes_and_ignores_repeats_and_unknown_messages(owner, sync):
    for message in (status(7), change(6), change(6), None, change(7), status(7), status(7)):
        sync.receive(message)
    assert (owner.index.seq, set(owner.index.tiers), owner.following) == (7, {6, 7}, True)
    assert len(owner.statuses) == 3


def test_a_snapshot_replaces_the_index_only_once_it_is_whole(owner, sync):
    sync.receive(status(20, "new"))
    sync.receive(page(100, first=True, last=False))
    assert (owner.index.epoch, sync.is_loading, owner.following) == ("old", True, False)
    sync.receive(page(101, first=False, last=True))
    sync.receive(change(21, "new"))
    assert (owner.index.epoch, set(owner.index.tiers), owner.following) == ("new", {100, 101, 21}, True)


def test_a_snapshot_that_starts_again_drops_its_earlier_pages(owner, sync):
    sync.receive(page(100, first=True, last=False))
    sync.receive(page(101, first=True, last=True))
    assert set(owner.index.tiers) == {101}


@pytest.mark.parametrize("wrong", [change(7), change(6, "new")], ids=["skips a number", "another epoch"])
def test_a_gap_leaves_the_index_for_another_source_to_resume(owner, sync, wrong):
    with pytest.raises(FeedGapError):
        sync.receive(wrong)
    assert FeedSync(owner).start() == ("old", 5)
    assert not owner.index.blocks


def test_a_change_before_any_snapshot_is_a_gap():
    sync = FeedSync(Owner())
    sync.start()
    with pytest.raises(FeedGapError):
        sync.receive(change(1))


def test_a_second_status_shows_a_lost_last_change(sync):
    sync.receive(status(6))
    with pytest.raises(FeedGapError, match="after 5"):
        sync.receive(status(6))


def test_a_stream_that_is_behind_but_advances_has_no_gap(owner, sync):
    for message in (status(9), change(6), status(9), change(7), status(9)):
        sync.receive(message)
    assert (owner.index.seq, sync.is_behind) == (7, True)


def test_fetched_changes_must_reach_the_announced_number(owner, sync):
    sync.expect(7)
    sync.apply(change(6))
    with pytest.raises(FeedGapError, match="after 6"):
        sync.confirm()
    assert not owner.following
    sync.apply(change(7))
    sync.confirm()
    assert owner.following


def test_nothing_is_applied_once_the_owner_has_dropped_the_index(owner, sync):
    dropped = owner.index
    owner.index = None
    sync.receive(change(6))
    with pytest.raises(FeedGapError):
        sync.apply(change(6))
    assert (sync.is_superseded, dropped.seq) == (True, 5)


def scan_while_changing(sync, replayed):
    """Block 100 is there at change 20. The scan also sees the block of change 21, and misses that of change 22."""
    sync.begin_snapshot("new", 20)
    sync.add_page(pack_hashes([100, 21]), b"")
    sync.expect(22)
    for seq in replayed:
        sync.replay(change(seq, "new"))


def test_a_snapshot_that_was_scanned_while_it_changed_is_mended_by_replay(owner, sync):
    scan_while_changing(sync, [21, 22])
    sync.finish_snapshot(SnapshotTotals(22, 3, 0))
    assert (owner.index.seq, set(owner.index.tiers)) == (22, {100, 21, 22})


@pytest.mark.parametrize(("replayed", "blocks"), [([21], 2), ([21, 22], 4)], ids=["a change is gone", "sizes differ"])
def test_a_snapshot_that_does_not_add_up_is_not_installed(owner, sync, replayed, blocks):
    scan_while_changing(sync, replayed)
    with pytest.raises(FeedGapError):
        sync.finish_snapshot(SnapshotTotals(22, blocks, 0))
    assert owner.index.epoch == "old"
