"""Finds tool calls in a reply as its text arrives. A whole reply takes the same route, so it equals its stream.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` anywhere in a reply. Llama 3 makes the
reply itself `{"name": ..., "parameters": {...}}`, with `;` between calls. Mistral makes it `[TOOL_CALLS]` and a list of
such objects. Whatever turns out to be no call is text.
"""

import json
import re
import uuid
from collections.abc import Callable, Collection

from msgspec import Struct

from ..rendering.tokenizer import Tokenizer

HERMES = "hermes"
LLAMA3 = "llama3_json"
MISTRAL = "mistral"
OPEN_TAG = "<tool_call>"
CLOSE_TAG = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
MISTRAL_TAG = "[TOOL_CALLS]"

_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_MAX_HEADER_CHARS = 1024


class CallDelta(Struct):
    """More of a call's arguments. A call's first delta has its id and name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


def detect_format(tokenizer: Tokenizer) -> str:
    tags = {HERMES: OPEN_TAG, LLAMA3: PYTHON_TAG, MISTRAL: MISTRAL_TAG}
    return next((name for name, tag in tags.items() if tokenizer.token_id(tag) is not None), HERMES)


class _Nesting:
    """Follows the depth of braces in JSON, outside its strings."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def step(self, char: str) -> int:
        """1 if the character opens an object, -1 if it closes one, and otherwise 0."""
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped = char == "\\"
            self._in_string = char != '"'
        elif char in "{}":
            change = 1 if char == "{" else -1
            self.depth += change
            return change
        else:
            self._in_string = char == '"'
        return 0


class ToolCallParser:
    """A state machine over a reply's characters, which splits them into text and tool call deltas.

    Once a call's name is known its arguments stream as they come, so a reply that is cut short may end inside a call.
    """

    def __init__(self, call_format: str, names: Collection[str], parallel: bool = True) -> None:
        self.calls = 0
        self._parallel = parallel
        self._hermes = call_format == HERMES
        self._mistral = call_format == MISTRAL
        self._names = names
        self._state: Callable[[str], None] = self._in_text if self._hermes else self._before_object
        self._held: list[str] = []  # what may yet prove to belong to a call
        self._partial = ""  # the start of what may be a tag
        self._nesting = _Nesting()
        self._object_start = 0  # in `_held`
        self._text: list[str] = []
        self._deltas: list[CallDelta] = []

    @property
    def finished(self) -> bool:
        """Whether the reply may have only one call, and that one is whole."""
        return not self._parallel and self._state == self._after_call

    def push(self, text: str, *, last: bool = False) -> tuple[str, list[CallDelta]]:
        """The text and the calls that can be sent now."""
        for char in text:
            if self.finished:
                break
            self._state(char)
        if last and self._state != self._after_call:
            self._release()
        ready = "".join(self._text)
        deltas = self._deltas
        self._text = []
        self._deltas = []
        return ready, deltas

    def _in_text(self, char: str) -> None:
        if not self._hermes:
            self._text.append(char)
        elif self._continues(OPEN_TAG, char):
            if not self._partial:
                self._state = self._before_object
        elif self._partial:
            self._release()
            self._in_text(char)
        else:
            self._held.append(char)
            if not char.isspace():
                self._release()

    def _before_object(self, char: str) -> None:
        if not self._hermes and self._continues(MISTRAL_TAG if self._mistral else PYTHON_TAG, char):
            return
        if self._partial == "[":  # it opens the list, and not the tag
            self._partial = ""
        if self._partial or not (char.isspace() or char == "{"):
            self._release()
            self._in_text(char)
        elif char == "{":
            self._state = self._in_object
            self._nesting = _Nesting()
            self._object_start = len(self._held)
            self._in_object(char)
        else:
            self._held.append(char)

    def _in_object(self, char: str) -> None:
        self._held.append(char)
        change = self._nesting.step(char)
        if change > 0 and len(self._held) - self._object_start <= _MAX_HEADER_CHARS:
            header = _HEADER.fullmatch("".join(self._held[self._object_start :]))
            if header and self._is_tool(header[1]):
                self._begin_call(header[1], "{", self._in_arguments)
        elif self._nesting.depth == 0:
            if call := self._whole_call("".join(self._held[self._object_start :])):
                self._begin_call(*call, self._after_call)
            else:
                self._release()

    def _in_arguments(self, char: str) -> None:
        if not self._deltas:
            self._deltas.append(CallDelta(self.calls - 1, ""))
        self._deltas[-1].arguments += char
        if self._nesting.step(char) and self._nesting.depth == 1:
            self._state = self._after_arguments

    def _after_arguments(self, char: str) -> None:
        if (char == "<" and self._hermes) or (self._nesting.step(char) and self._nesting.depth == 0):
            self._state = self._after_call
            if char == "<":  # the model left out the last brace
                self._after_call(char)

    def _after_call(self, char: str) -> None:
        if self._hermes and self._continues(CLOSE_TAG, char):
            if not self._partial:
                self._held.clear()
        elif self._partial or not (char.isspace() or char in (",]" if self._mistral else ";")):
            unread = self._partial + char
            self._held = []
            self._partial = ""
            self._state = self._in_text if self._hermes else self._before_object
            for each in unread:
                self._state(each)

    def _continues(self, tag: str, char: str) -> bool:
        """Holds the character if it is the tag's next. No partial tag remains once it is the last."""
        if not tag.startswith(self._partial + char):
            return False
        self._held.append(char)
        self._partial = "" if self._partial + char == tag else self._partial + char
        return True

    def _release(self) -> None:
        self._text += self._held
        self._held = []
        self._partial = ""
        self._state = self._in_text

    def _begin_call(self, name: str, arguments: str, state: Callable[[str], None]) -> None:
        digits = uuid.uuid4().hex
        call_id = digits[:9] if self._mistral else f"call_{digits[:24]}"  # Mistral's templates take no other length
        self._deltas.append(CallDelta(self.calls, arguments, call_id, name))
        self.calls += 1
        self._held = []
        self._state = state

    def _is_tool(self, name: str) -> bool:
        """Without tags, only the name tells a call from an answer in JSON."""
        return self._hermes or name in self._names

    def _whole_call(self, text: str) -> tuple[str, str] | None:
        """The name and arguments of a call whose members came in another order or form."""
        try:
            call = json.loads(text)
            name = call.get("name")
            arguments = call.get("arguments", call.get("parameters", {}))
            if not (isinstance(name, str) and name and self._is_tool(name) and isinstance(arguments, dict | str)):
                return None
            spelled = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            (name + spelled).encode()  # an escape may have spelt half of a surrogate pair
        except (ValueError, RecursionError):
            return None
        return name, spelled
