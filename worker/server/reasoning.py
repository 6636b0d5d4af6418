"""Parts a reply's reasoning from its answer as the text arrives.

The model writes `<think>…</think>` at the start of its reply, or its template has written the opening tag already. The
line ends around the tags are dropped, since a template puts them back when the turn returns.
"""

from enum import Enum, auto

OPEN_THOUGHT = "<think>"
CLOSE_THOUGHT = "</think>"


class Thinking(Enum):
    """What the prompt leaves to the model."""

    OFF = auto()
    OPTIONAL = auto()
    BEGUN = auto()

    @classmethod
    def after(cls, prompt_end: str) -> "Thinking":
        text = prompt_end.rstrip()
        return cls.BEGUN if text.endswith(OPEN_THOUGHT) else cls.OFF if text.endswith(CLOSE_THOUGHT) else cls.OPTIONAL


class _Place(Enum):
    START = auto()
    THOUGHT = auto()
    ANSWER = auto()


class ReasoningParser:
    """The result does not depend on where the text is cut."""

    def __init__(self, thinking: Thinking) -> None:
        self._place = _Place.START
        self._has_begun = thinking is Thinking.BEGUN
        self._held = ""
        self._is_after_tag = False

    @property
    def is_thinking(self) -> bool:
        return self._place is _Place.THOUGHT or (self._place is _Place.START and self._has_begun)

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that can be sent now."""
        self._held += text
        if self._place is _Place.START:
            self._read_start(last)
        reasoning = self._read_thought(last) if self._place is _Place.THOUGHT else ""
        if self._place is not _Place.ANSWER:
            return reasoning, ""
        self._drop_line_ends()
        return reasoning, self._take(len(self._held))

    def _read_start(self, last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(OPEN_THOUGHT):
            self._enter(_Place.THOUGHT, start.removeprefix(OPEN_THOUGHT))
        elif last or not OPEN_THOUGHT.startswith(start):
            self._place = _Place.THOUGHT if self._has_begun else _Place.ANSWER
            self._is_after_tag = self._has_begun

    def _read_thought(self, last: bool) -> str:
        self._drop_line_ends()
        thought, tag, rest = self._held.partition(CLOSE_THOUGHT)
        if tag:
            self._enter(_Place.ANSWER, rest)
            return thought.rstrip("\n")
        if last:
            return self._take(len(thought))
        before, bracket, partial = thought.rpartition("<")
        sure = before if bracket and CLOSE_THOUGHT.startswith(bracket + partial) else thought
        return self._take(len(sure.rstrip("\n")))

    def _enter(self, place: _Place, rest: str) -> None:
        self._place = place
        self._held = rest
        self._is_after_tag = True

    def _drop_line_ends(self) -> None:
        if self._is_after_tag:
            self._held = self._held.lstrip("\n")
            self._is_after_tag = not self._held

    def _take(self, chars: int) -> str:
        taken = self._held[:chars]
        self._held = self._held[chars:]
        return taken
