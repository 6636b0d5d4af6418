import pytest

from worker.files.text_values import text_to_bool, text_to_number


@pytest.mark.parametrize(
    ("words", "value"), [("true Yes oN 1", True), ("FALSE no Off 0", False), ("y n 2 1.0 null maybe", None)]
)
def test_booleans(words, value):
    assert {text_to_bool(word) for word in words.split()} == {value}


@pytest.mark.parametrize(
    ("words", "value"),
    [("1000 1_000 1e3 1E+3 +1000. 01000 .1e4", 1000), ("nan inf -Infinity 1e999 0x10 12:30 1,000 1__0 60s", None)],
)
def test_numbers(words, value):
    assert {text_to_number(word) for word in words.split()} == {value}
