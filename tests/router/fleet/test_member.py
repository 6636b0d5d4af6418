"""What a member makes of the events that are reported to it."""

import ast
import re
from pathlib import Path

import pytest

import router
from router.config.schema import PoolSpec
from router.fleet.lifecycle import Event
from router.fleet.member import Member
from router.fleet.pool import Pool
from router.scheduling.index import BlockIndex
from tests.support.placing import tokenized
from tests.support.traffic import tokens
from worker.protocol.feed import FeedPosition


@pytest.fixture
def member():
    return Member("http://127.0.0.1:1", Pool("m", PoolSpec(), lambda: None))


@pytest.mark.parametrize(("indexed", "kept"), [("old", False), ("new", True)])
def test_a_health_check_with_a_new_epoch_drops_only_an_older_index(member, indexed, kept):
    member.note_position(FeedPosition("w", "old", 0))
    member.note_snapshot(BlockIndex(indexed, 0), 0.0)
    member.note_position(FeedPosition("w", "new", 0))
    assert (member.view.kv_cache.index is not None) == kept


def test_a_failure_is_a_problem_only_once_the_worker_is_down(member):
    member.note_check_passed()
    assert not member.note_failure(Event.CHECK_FAILED, "slow")
    assert member.problems == []
    assert member.note_failure(Event.CHECK_FAILED_AGAIN, "slow again")
    assert not member.note_failure(Event.CHECK_FAILED_AGAIN, "still slow")
    assert member.problems == ["still slow"]


@pytest.mark.parametrize(("position", "matched_tokens"), [(None, 0), (FeedPosition("w", "epoch", 0), 96)])
def test_a_worker_that_goes_down_keeps_its_blocks_only_if_a_feed_would_show_a_restart(member, position, matched_tokens):
    request = tokenized(tokens(1, 100))
    member.note_position(position)
    member.note_check_passed()
    member.note_prefill(request, 0.0)
    member.note_failure(Event.REQUEST_REFUSED, "refused")
    assert member.view.match(request, 0.0).tokens == matched_tokens


def test_no_other_module_assigns_to_a_members_state():
    package = Path(router.__file__).parent
    writes = []
    for path in [*package.glob("fleet/**/*.py"), *package.glob("warmup/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                owner = ast.unparse(node.value)
                if re.match(r"(self\._)?(member|view|kv_cache)\b", owner) or ".view" in owner:
                    writes.append(path.name)
    assert set(writes) == {"member.py"}
