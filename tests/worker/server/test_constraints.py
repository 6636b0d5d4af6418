"""What each grammar admits, and that the parsers read whatever it admits as it was meant."""

import json
import random

import jsonschema
import pytest

from tests.support.tagged_model import write_tagged
from worker.protocol.errors import RequestError
from worker.rendering.tokenizer import Tokenizer
from worker.server import constraints
from worker.server.constraints import GrammarCompiler
from worker.server.output_rules import MAX_SCHEMA_BYTES, output_rules
from worker.server.reasoning import Thinking
from worker.server.tool_calls import HERMES, LLAMA3, MISTRAL, ToolCallParser

END = 2
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}},
    {"type": "function", "function": {"name": "weather_now", "strict": True}},
]
GOOD, BAD = '{"city": "東京"}', '{"city": "Rome"}'
CALLS = {
    HERMES: ('<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>', "%s", "\n"),
    LLAMA3: ('{"name": "weather", "parameters": %s}', "<|python_tag|>%s", "; "),
    MISTRAL: ('{"name": "weather", "arguments": %s}', "[TOOL_CALLS] [%s]", ", "),
}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


class Model:
    def __init__(self, folder):
        self.definition = (folder / "tokenizer.json").read_text()
        self.tokenizer = Tokenizer(self.definition)
        self._compilers = {}

    async def constraint(self, body, call_format=HERMES, thinking=Thinking.OFF):
        if call_format not in self._compilers:
            self._compilers[call_format] = GrammarCompiler(self.definition, self.tokenizer, 49152, [END], call_format)
        return (await self._compilers[call_format].constraints(output_rules(body, True), thinking, 2))[1]

    async def admits(self, text, *arguments):
        constraint = await self.constraint(*arguments)
        mask = constraint.mask
        for token in self.tokenizer.encode(text):
            if not mask[token // 8] >> token % 8 & 1:
                return False
            mask = constraint.advance(token)
        return bool(mask[0] >> END & 1)


@pytest.fixture(scope="module", params=["special", "added", "spelled"])
def model(request, smollm2, tmp_path_factory):
    tags = [] if request.param == "spelled" else TAGS
    return Model(write_tagged(smollm2, tmp_path_factory.mktemp("model"), tags, request.param == "special"))


@pytest.fixture(scope="module")
def plain(smollm2):
    return Model(smollm2)


@pytest.mark.parametrize("call_format", CALLS)
async def test_calls_fit_their_schemas(model, call_format):
    call, whole, separator = CALLS[call_format]
    one, two, bad = (whole % separator.join(call % each for each in own) for own in ([GOOD], [GOOD] * 2, [BAD]))
    named = {"type": "function", "function": {"name": "weather"}}
    for options, admitted in [
        ({"tool_choice": "required"}, [one, two]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [one]),
        ({"tool_choice": named}, [one]),
        ({"tool_choice": named | {"function": {"name": "weather_now"}}}, []),
        ({}, [one, two, "Dry, a < b."]),
        (schema_format(CITY), [one, two, GOOD]),
    ]:
        for text in (one, two, bad, "Dry, a < b.", *([GOOD] if options or call_format != HERMES else [])):
            assert await model.admits(text, {"tools": TOOLS} | options, call_format) == (text in admitted), (
                options,
                text,
            )
    parser = ToolCallParser(call_format, {"weather"})
    text, deltas = parser.push(two, last=True)
    assert (text, parser.calls, "".join(delta.arguments for delta in deltas)) == ("", 2, GOOD * 2)


async def test_text_may_come_before_a_strict_call(model):
    for arguments in (GOOD, BAD):
        assert await model.admits("I see.\n" + CALLS[HERMES][0] % arguments, {"tools": TOOLS}) == (arguments == GOOD)


async def test_reasoning_is_free_and_the_answer_is_not(model):
    thought = "\nNot {json} <at> all\n</think>\n\n"
    for thinking, admitted in [
        (Thinking.OFF, [GOOD]),
        (Thinking.OPTIONAL, [GOOD, f"<think>{thought}{GOOD}"]),
        (Thinking.BEGUN, [thought + GOOD]),
    ]:
        for text in (GOOD, BAD, thought + GOOD, thought + BAD, f"<think>{thought}{GOOD}"):
            if not (thinking is Thinking.BEGUN and text.startswith("<think>")):
                assert await model.admits(text, schema_format(CITY), HERMES, thinking) == (text in admitted)
    for arguments in (GOOD, BAD):
        text = f"<think>{thought}" + CALLS[HERMES][0] % arguments
        assert await model.admits(text, {"tools": TOOLS}, HERMES, Thinking.OPTIONAL) == (arguments == GOOD)


@pytest.mark.parametrize("seed", range(5))
async def test_a_random_walk_through_the_masks_fits_the_schema(plain, seed):
    schema = {"type": "array", "items": {"$ref": "#/$defs/city"}, "maxItems": 3, "minItems": 1, "$defs": {"city": CITY}}
    constraint, rng, tokens = await plain.constraint(schema_format(schema)), random.Random(seed), []
    while tokens[-1:] != [END]:
        mask = constraint.advance(tokens[-1]) if tokens else constraint.mask
        tokens.append(
            rng.choice([8 * at + bit for at, byte in enumerate(mask) if byte for bit in range(8) if byte >> bit & 1])
        )
    jsonschema.validate(json.loads(plain.tokenizer.decode(tokens)), schema)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (schema_format({"type": "strin"}), "Invalid type: strin$"),
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format({"$ref": "http://127.0.0.1:1/schema"}), "cannot be enforced"),
        (schema_format({"$ref": "#"}), "cannot be enforced"),
        (schema_format({"description": "x" * MAX_SCHEMA_BYTES}), "the limit is 131072"),
        (schema_format("object"), "json_schema.schema` must be an object"),
        ({"response_format": {"type": "yaml"}}, "text, json_object or json_schema"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": TOOLS, "tool_choice": "any"}, "auto, none, required"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not among"),
    ],
)
async def test_a_schema_or_a_choice_that_cannot_be_kept_is_refused_by_its_cause(plain, body, message):
    with pytest.raises(RequestError, match=message) as refusal:
        await plain.constraint(body)
    assert refusal.value.status == 400


async def test_a_long_chain_of_references_does_not_overflow_the_stack(plain):
    links = {str(number): {"items": {"$ref": f"#/$defs/{number + 1}"}} for number in range(3000)}
    assert await plain.admits("[[]]", schema_format({"$ref": "#/$defs/0", "$defs": links | {"3000": {}}}))


async def test_a_schema_that_compiles_slowly_is_refused(plain, monkeypatch):
    monkeypatch.setattr(constraints, "COMPILE_TIMEOUT_S", 0)
    with pytest.raises(RequestError, match="to compile"):
        await plain.constraint(schema_format(CITY))
