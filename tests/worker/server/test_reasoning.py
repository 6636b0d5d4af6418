import random
from itertools import pairwise

import pytest

from worker.server.reasoning import ReasoningParser, Thinking

OPTIONAL, BEGUN = Thinking.OPTIONAL, Thinking.BEGUN


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "answer"),
    [
        (OPTIONAL, "<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", "Hm.\n\nSo.", "Yes.\n"),
        (OPTIONAL, "\n<think>\n\n</think>\n\n Yes", "", " Yes"),
        (OPTIONAL, "<think>a < b </th <</think></think>", "a < b </th <", "</think>"),
        (OPTIONAL, "<think>cut short\n</thi", "cut short\n</thi", ""),
        (OPTIONAL, "\nSay <think>x</think>", "", "\nSay <think>x</think>"),
        (OPTIONAL, "<thin", "", "<thin"),
        (OPTIONAL, " ", "", " "),
        (BEGUN, "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (BEGUN, "<think>\nHm.</think>Yes.", "Hm.", "Yes."),
        (BEGUN, "\n</think>Yes.", "", "Yes."),
    ],
)
def test_a_reply_parts_alike_wherever_its_text_is_cut(thinking, text, reasoning, answer):
    rng = random.Random(text)
    for count in (0, 1, 2, 3, 5, len(text)):
        cuts = [0, *sorted(rng.sample(range(len(text)), min(count, len(text)))), len(text)]
        parser = ReasoningParser(thinking)
        parts = [parser.push(text[start:end]) for start, end in pairwise(cuts)]
        parts.append(parser.push("", last=True))
        assert tuple(map("".join, zip(*parts, strict=True))) == (reasoning, answer)


@pytest.mark.parametrize(
    ("end", "thinking"),
    [("assistant\n", OPTIONAL), ("assistant\n<think>\n", BEGUN), ("<think>\n\n</think>\n\n", Thinking.OFF)],
)
def test_the_prompts_end_says_whether_reasoning_follows(end, thinking):
    assert Thinking.after(end) is thinking
