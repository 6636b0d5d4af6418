"""Writes a request's output rules as a grammar in llguidance's dialect of Lark.

JSON and calls are spaced as chat templates write them, so that the turn hits the cache when it returns. A model that
could choose its own spacing might also never stop writing it.
"""

import json
from collections.abc import Callable

from .output_rules import OutputRules, Schema
from .reasoning import CLOSE_THOUGHT, OPEN_THOUGHT, Thinking
from .tool_calls import CLOSE_TAG, HERMES, LLAMA3, MISTRAL_TAG, OPEN_TAG, PYTHON_TAG

_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_ANY = "(?s:.*)"


class Grammar:
    """`special_id` gives a tag's token, if it is a special one: those match no text, and must be named."""

    def __init__(self, special_id: Callable[[str], int | None], tool_format: str | None) -> None:
        self._special_id = special_id
        self._tool_format = tool_format

    def write(self, rules: OutputRules, thinking: Thinking) -> str:
        calls = bool(rules.tools and self._tool_format)
        replies = ["calls"] if calls else []
        lines = self._calls(rules) if calls else []
        if not rules.must_call:
            replies.append("answer")
            lines += self._free_text() if rules.answer is None else [f"answer: {_json(rules.answer)}"]
        opening = ""
        if thinking is not Thinking.OFF:
            lines += self._text_until("thought", CLOSE_THOUGHT)
            opening = "thought /\\n{1,2}/?"
            if thinking is Thinking.OPTIONAL:
                opening = f"({self._tag(OPEN_THOUGHT)} {opening})?"
        return "\n".join([f"start: {opening} ({' | '.join(replies)})", *lines])

    def _calls(self, rules: OutputRules) -> list[str]:
        key = "parameters" if self._tool_format == LLAMA3 else "arguments"
        # In JSON's own lexemes: the lexer takes the longest match, and a longer one would hide an answer in JSON.
        openings = [("{", '"name"', ": ", _literal(name), ", ", _literal(key), ": ") for name in rules.tools]
        choices = [f"{' '.join(map(_literal, opening))} arguments{number}" for number, opening in enumerate(openings)]
        lines = [f"arguments{number}: {_json(schema)}" for number, schema in enumerate(rules.tools.values())]
        lines.append(f'call: ({" | ".join(choices)}) "}}"')

        def more(rule: str) -> str:
            return f"({rule})*" if rules.is_parallel else ""

        if self._tool_format == HERMES:
            opening = self._tag(OPEN_TAG)
            lines.append(f'tagged: "\\n" call "\\n" {self._tag(CLOSE_TAG)}')
            lines.append("further: " + more(f'"\\n" {opening} tagged'))
            return [*lines, f"calls: {opening} tagged further"]
        if self._tool_format == LLAMA3:
            return [*lines, f"calls: {self._tag(PYTHON_TAG)}? call " + more('"; " call')]
        return [*lines, f'calls: {self._tag(MISTRAL_TAG)} " "? "[" call ' + more('", " call') + ' "]"']

    def _free_text(self) -> list[str]:
        """Any text but what `ToolCallParser` would take for a call. In Hermes's format, calls may follow it."""
        if self._tool_format == HERMES:
            return [*self._text_until("preface", OPEN_TAG), "answer: PREFACE? | preface tagged further"]
        return [
            "answer: TEXT?",
            f"TEXT: /(?s:.+)/ & ~/\\s*(\\[?\\s*\\{{|\\[TOOL_CALLS\\]|<\\|python_tag\\|>){_ANY}/",
        ]

    def _text_until(self, rule: str, tag: str) -> list[str]:
        """`rule` is any text and then the tag. The same in capitals is any text without the tag."""
        without = f"{rule.upper()}: /(?s:.+)/ & ~(/{_ANY}/ {_literal(tag)} /{_ANY}/)"
        if self._special_id(tag) is None:
            return [without, f"{rule}[lazy]: /{_ANY}/ {_literal(tag)}"]
        return [without, f"{rule}: {rule.upper()}? {self._tag(tag)}"]

    def _tag(self, tag: str) -> str:
        token = self._special_id(tag)
        return _literal(tag) if token is None else f"<[{token}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(schema | _SPACING, ensure_ascii=False)
