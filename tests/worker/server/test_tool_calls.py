import random

import pytest

from worker.server.tool_calls import HERMES, LLAMA3, ToolCallParser

ARGUMENTS = r'{"q": "a } \" </tool_call> \\", "in": {"é": [1, {}]}}'
CALL = f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA_CALL = f'{{"name": "find", "parameters": {ARGUMENTS}}}'
FIND = ["find", ARGUMENTS]


def parse(call_format, parts):
    parser, text, calls = ToolCallParser(call_format, {"find", "now"}), "", []
    for number, part in enumerate(parts, 1):
        more, deltas = parser.push(part, last=number == len(parts))
        text += more
        for delta in deltas:
            if delta.name:
                calls.append([delta.name, ""])
            calls[delta.index][1] += delta.arguments
    return text, calls


@pytest.mark.parametrize(
    ("call_format", "reply", "text", "calls"),
    [
        (HERMES, CALL, "", [FIND]),
        (HERMES, f"Let me see <{CALL}\n{CALL}\nDone. ", "Let me see <Done. ", [FIND, FIND]),
        (HERMES, f"Looking.\n\n{CALL}\n", "Looking.", [FIND]),
        (HERMES, '<tool_call>{"arguments": {"a":1}, "name": "other"}</tool_call>', "", [["other", '{"a": 1}']]),
        (HERMES, '<tool_call>{"name": "now"}<tool_call>{"name": "now", "arguments": "{}"}', "", [["now", "{}"]] * 2),
        (HERMES, '<tool_call>{"name": "now", "arguments": {}</tool_call>ok', "ok", [["now", "{}"]]),
        (HERMES, '<tool_call>{"name": "find", "arguments": {"q": "cut', "", [["find", '{"q": "cut']]),
        (LLAMA3, LLAMA_CALL, "", [FIND]),
        (LLAMA3, f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}\n", "", [FIND, FIND]),
        (LLAMA3, ' {"type": "function", "name": "now", "parameters": {}}', "", [["now", "{}"]]),
        *(
            (call_format, reply, reply, [])
            for call_format, reply in [
                (HERMES, "a <tool> b <tool_call> is a tag <tool_ca"),
                (HERMES, ' <tool_call>{"name": 3}</tool_call> <tool_call>{oops} <tool_call>{"na'),
                (HERMES, r'<tool_call>{"name": "\ud800"}'),
                (HERMES, LLAMA_CALL),
                (LLAMA3, '{"name": "Ada", "parameters": {"age": 36}} is JSON'),
                (LLAMA3, f"Call it like {LLAMA_CALL}"),
                (LLAMA3, " <b>"),
            ]
        ),
    ],
)
def test_a_reply_parses_the_same_however_it_is_cut(call_format, reply, text, calls):
    cuts = sorted(random.Random(0).sample(range(len(reply)), len(reply) // 4))
    ragged = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for parts in ([reply], list(reply), ragged):
        assert parse(call_format, parts) == (text, calls)


def test_text_and_arguments_are_sent_as_they_come():
    parser = ToolCallParser(HERMES, {"find"})
    assert parser.push("So <to") == ("So", [])
    assert parser.push('ol_call>{"name": "find", "arguments": {"q')[1][0].arguments == '{"q'
