"""The limits on how much a JSON body holds, which are checked without parsing it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.net import json_size
from worker.net.json_size import USUAL_BODY_BYTES, check_json_size
from worker.protocol.errors import RequestError

MAX_VALUES, MAX_CONTAINERS = 2_097_152, 262_144
TEXT = st.text('a"\\,:{}[] \n', max_size=6)
VALUES = st.recursive(TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)


def marks(value):
    if isinstance(value, dict):
        return "{" + ",".join(":" + marks(each) for each in value.values())
    return "[" + ",".join(map(marks, value)) if isinstance(value, list) else ""


@settings(derandomize=True, max_examples=80, deadline=None)
@given(VALUES, st.integers(1, 9))
def test_nothing_inside_a_string_counts_wherever_the_pieces_end(value, piece_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "PIECE_BYTES", piece_bytes)
        assert b"".join(json_size._marks_outside_strings(json.dumps(value).encode())).decode() == marks(value)


@pytest.mark.parametrize(("item", "limit"), [(b"1", MAX_VALUES), (b"[]", MAX_CONTAINERS), (b"{}", MAX_CONTAINERS)])
def test_a_body_passes_below_a_limit_and_is_told_of_it_beyond(item, limit):
    below, beyond = (b'{"a":[' + b",".join([item] * count) + b"]}" for count in (limit - 2, limit + 1))
    check_json_size(below)
    check_json_size(beyond, 2 * USUAL_BODY_BYTES)
    with pytest.raises(RequestError, match=f"limit of {limit}"):
        check_json_size(beyond)


def test_a_prompt_may_hold_any_amount_of_json_as_text():
    check_json_size(json.dumps({"prompt": '{"a":[1,2]},' * 600_000}).encode())
