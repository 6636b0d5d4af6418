"""What a request's `response_format`, `tool_choice` and strict tools allow its reply to be."""

from typing import Any

import msgspec
from msgspec import Struct

from ..net.fields import expect, objects, optional, required
from ..protocol.errors import RequestError

MAX_SCHEMA_BYTES = 128 << 10  # of all that one request is held to

Schema = dict[str, Any]
_ANY_OBJECT: Schema = {"type": "object"}
_NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}


class OutputRules(Struct, frozen=True):
    """A reply is an answer, or calls of `tools`."""

    param: str  # the field that an error names
    answer: Schema | None  # None: any text
    tools: dict[str, Schema]  # each one's arguments, by its name
    must_call: bool = False
    is_parallel: bool = True


def output_rules(body: dict[str, Any], chat: bool) -> OutputRules | None:
    """None if the reply is free. `body` is a chat's or a completion's. Raises RequestError."""
    answer = _answer_schema(optional(body, "response_format", dict) or {})
    functions = _functions(body) if chat else {}
    choice = body.get("tool_choice")
    is_parallel = body.get("parallel_tool_calls") is not False
    if choice not in (None, "auto", "none"):
        names = _forced_names(choice, functions)
        tools = {name: _arguments(functions[name]) for name in names}
        rules = OutputRules("tools", None, tools, True, is_parallel and choice == "required")
    else:
        offered = {} if choice == "none" else functions
        if answer is None and not any(function.get("strict") for function in offered.values()):
            return None
        tools = {name: _arguments(each) if each.get("strict") else _ANY_OBJECT for name, each in offered.items()}
        rules = OutputRules("tools" if answer is None else "response_format", answer, tools, False, is_parallel)
    _check_size(rules)
    return rules


def _answer_schema(form: dict[str, Any]) -> Schema | None:
    match form.get("type"):
        case "text":
            return None
        case None if not any(form.values()):
            return None
        case "json_object":
            return _ANY_OBJECT
        case "json_schema":
            named = required(form, "json_schema", dict, "response_format")
            return required(named, "schema", dict, "response_format.json_schema")
    raise RequestError("`response_format.type` must be text, json_object or json_schema", param="response_format")


def _functions(body: dict[str, Any]) -> dict[str, dict[str, Any]]:
    functions = [(where, required(tool, "function", dict, where)) for where, tool in objects(body, "tools")]
    return {required(function, "name", str, f"{where}.function"): function for where, function in functions}


def _forced_names(choice: object, functions: dict[str, dict[str, Any]]) -> list[str]:
    if choice != "required" and not (isinstance(choice, dict) and choice.get("type") == "function"):
        message = "`tool_choice` must be auto, none, required, or one function"
        raise RequestError(message, param="tool_choice", code="unsupported_parameter")
    if not functions:
        raise RequestError("`tool_choice` asks for a call, and the request has no `tools`", param="tool_choice")
    if choice == "required":
        return list(functions)
    function = required(expect(choice, dict, "tool_choice"), "function", dict, "tool_choice")
    name = required(function, "name", str, "tool_choice.function")
    if name not in functions:
        raise RequestError(f"`tool_choice` names {name[:100]!r}, which is not among the `tools`", param="tool_choice")
    return [name]


def _arguments(function: dict[str, Any]) -> Schema:
    parameters = optional(function, "parameters", dict)
    return parameters | _ANY_OBJECT if parameters else _NO_ARGUMENTS


def _check_size(rules: OutputRules) -> None:
    try:
        size_bytes = len(msgspec.json.encode([rules.answer, rules.tools]))
    except (ValueError, RecursionError, OverflowError) as error:
        raise RequestError(f"the schema in `{rules.param}` is not valid JSON: {error}", param=rules.param) from None
    if size_bytes > MAX_SCHEMA_BYTES:
        message = f"the schemas in `{rules.param}` have {size_bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}"
        raise RequestError(message, param=rules.param, code="schema_too_large")
