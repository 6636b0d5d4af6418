"""A deliberate difference is declared to users, and cannot outlive its cause."""

from pathlib import Path

import pytest

from tests.compat.differences import DELIBERATE, Difference, problems
from tests.compat.versions import CHECKOUT

pytestmark = pytest.mark.compat


def test_each_deliberate_difference_is_in_the_changelog():
    def mentioned(words):
        return words in " ".join((CHECKOUT / "CHANGELOG.md").read_text().split())

    assert [each for each in DELIBERATE if not (each.changelog and mentioned(each.changelog))] == []


def test_each_deliberate_difference_names_a_test_that_compares_facts():
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert [each for each in DELIBERATE if f"def {each.test.partition('[')[0]}(assert_kept" not in source] == []


def test_an_entry_excuses_only_its_own_fact_in_its_own_test():
    entries = [Difference("this", "port =", "ports"), Difference("other", "host =", "hosts")]
    found = problems("this", {"port = 1", "host = a"}, {"port = 2", "host = b", "new = 0"}, entries)
    assert found == ["no longer true: host = a"]


def test_an_entry_fails_once_its_difference_is_gone():
    [line] = problems("this", {"port = 1"}, {"port = 1"}, [Difference("this", "port =", "ports")])
    assert line.startswith("no longer a difference")
