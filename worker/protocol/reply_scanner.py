"""What a reply says, in OpenAI's chat and completions, its Responses API, and Anthropic's Messages.

An engine sends its status before it computes anything, so a 200 proves little. Nothing here raises.
"""

import re
from typing import Any

import msgspec
from msgspec import Struct

from .stream_events import DONE, USAGE_MARK, EventCutter, Usage, data_lines, name_and_data, split_events

Document = dict[str, Any]

_DATA = b"data:"
# Once there is output, an event without any of these bytes is more output, and is not parsed.
_CHOICE_MARKS = (USAGE_MARK, DONE, b"error", b'_reason":"', b'_reason": "')
_TYPED_MARKS = (USAGE_MARK, b"error", b"ping", b"message_", b".completed", b".incomplete", b".failed")
_PREAMBLES = frozenset(
    "message_start content_block_stop response.created response.queued response.in_progress "
    "response.content_part.added response.reasoning_part.added response.reasoning_summary_part.added".split()
)
_ENDS = frozenset(("message_stop", "response.completed", "response.incomplete"))
_TEXT_KINDS = ("text", "thinking", "message", "reasoning")  # of a block or an item whose content follows in deltas
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 503,
}
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')
_MAX_MESSAGE_CHARS = 1000


class Failure(Struct):
    """An error that a worker put in a reply whose status said success."""

    status: int  # that the error names, or 500
    message: str  # the worker's own, which may quote the prompt: it is for the client alone
    shown: bytes = b""  # the event or the body, in a form that the makers' SDKs show as a failure, if there is one


class StreamScanner:
    """Follows one stream: cuts it into events, counts them, fills in `usage`, and tells how far the answer has come.

    A stream opens with a preamble (a bare role, `response.created`, `message_start`), which says nothing. Then comes
    output: text, reasoning, a refusal, a tool call, audio, or anything unknown. It stops at an end marker or an error.
    """

    def __init__(self, usage: Usage, choices: int = 1) -> None:
        self.began_choice = False  # it has had a bare role or `message_start`
        self.has_output = False  # or has said properly that there is none
        self.opens_with_tool_call = False
        self.done = False  # it has had its end marker
        self.failure: Failure | None = None
        self.progressed = False  # the last chunk was more than a preamble, a comment or a ping
        self.was_plain = False  # it held only more output: no usage, no finish and no end
        self.events = 0  # about one for each token
        self.response: Document = {}  # as `response.created` gave it
        self._unfinished_choices = choices
        self._usage = usage
        self._cutter = EventCutter()
        self._marks: tuple[bytes, ...] = _CHOICE_MARKS
        self._last_events = b""
        self._reads_errors = True

    def ignore_errors(self) -> None:
        """For a stream of an unknown kind, whose errors may be no more than news."""
        self._reads_errors = False
        self.has_output = True

    @property
    def overflowed(self) -> bool:
        return self._cutter.overflowed

    @property
    def said_all(self) -> bool:
        """Whether the answer is whole if the stream ends here. Some servers finish each choice, and send no marker."""
        return self.has_output and (self.done or self._unfinished_choices <= 0)

    @property
    def next_sequence_number(self) -> int:
        numbers = _SEQUENCE_NUMBER.findall(self._last_events)
        return int(numbers[-1]) + 1 if numbers else 0

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that `chunk` completes, byte for byte, up to an error."""
        events = self._cutter.feed(chunk)
        count = events.count(_DATA)
        if not count:
            self.was_plain = False
            self.progressed = self.has_output and self._cutter.is_inside_data
            return b"" if self.failure else events
        self.events += count
        self.progressed = True
        self.was_plain = self.has_output and not (self.failure or self._is_marked(events))
        if not self.was_plain:
            events = self._read(events)
        self._last_events = events or self._last_events
        return events

    def finish(self) -> bytes:
        """Returns the unfinished event, once the stream has ended. Its complete lines still count."""
        rest = self._cutter.finish()
        lines = rest + b"\n" if rest.endswith(DONE) else rest[: rest.rfind(b"\n") + 1]
        if any(data_lines(lines)):
            self.events += lines.count(_DATA)
            self._read(lines)
        return b"" if self.failure else rest

    def _is_marked(self, events: bytes) -> bool:
        for mark in self._marks:  # noqa: SIM110 (it runs for each token, and a generator costs more)
            if events.find(mark) >= 0:  # on bytes, `find` is faster than `in`
                return True
        return False

    def _read(self, events: bytes) -> bytes:
        only_pings = True
        read_bytes = 0
        for event in split_events(events):
            name, data = name_and_data(event)
            if self.has_output and not self._is_marked(event):
                only_pings &= not data
            elif data and not self.failure:
                only_pings &= self._read_event(event, name, data) == "ping"
            if self.failure:
                events = events[:read_bytes]
                break
            read_bytes += len(event)
        self.progressed = self.has_output and not only_pings
        return events

    def _read_event(self, event: bytes, name: str, data: bytes) -> str:
        """Returns the event's type, or "" in a stream of choices."""
        if data == DONE:
            self.done |= self._marks is _CHOICE_MARKS
            return ""
        document = _parsed(data)
        kind = document.get("type")
        if not isinstance(kind, str):
            kind = name
        if self._reads_errors and not self.done:
            self.failure = _failure_in(event, name, kind, document)
        if self.failure:
            return kind
        if USAGE_MARK in data:
            self._usage.read(data)
        if kind == "ping":
            return kind
        if "choices" in document:
            self._read_choices(document)
        elif kind.startswith(("response.", "message_", "content_block_")):
            self._read_typed(kind, document)
        else:
            self.has_output = True
        return kind

    def _read_choices(self, document: Document) -> None:
        choices = document["choices"]
        if not (choices and isinstance(choices, list)):
            self.has_output = True
            return
        for choice in map(_members, choices):
            delta = _members(choice.get("delta"))
            if delta.get("role"):
                self.began_choice = True
            if choice.get("finish_reason") == "error" and self._reads_errors:
                self.failure = Failure(500, "the worker met an error in generating")
                return
            if choice.get("finish_reason"):
                self._unfinished_choices -= 1
            says_more = any(value for name, value in delta.items() if name != "role")
            if says_more or choice.get("text") or choice.get("token_ids") or choice.get("finish_reason"):
                self._note_output(is_tool_call=bool(delta.get("tool_calls") or delta.get("function_call")))

    def _read_typed(self, kind: str, document: Document) -> None:
        if kind == "response.created":
            self.response = _members(document.get("response"))
            self._marks = _TYPED_MARKS
        elif kind == "message_start":
            self.began_choice = True
            self._marks = _TYPED_MARKS
        elif kind in ("content_block_start", "response.output_item.added"):
            opened = _members(document.get("content_block") or document.get("item"))
            if opened.get("type") not in _TEXT_KINDS:
                self._note_output(is_tool_call=True)
            elif opened.get("text") or opened.get("thinking"):
                self._note_output()
        elif kind not in _PREAMBLES and not _is_empty(document.get("delta")):
            self._marks = _TYPED_MARKS
            self.done |= kind in _ENDS
            self._note_output()

    def _note_output(self, *, is_tool_call: bool = False) -> None:
        if not self.has_output:
            self.opens_with_tool_call = is_tool_call
        self.has_output = True


class _Whole(Struct):
    usage: Any = None
    meta_info: Any = None  # has the counts on SGLang's /generate
    error: Any = None
    status: Any = None
    object: Any = None
    message: Any = None
    code: Any = None


def read_whole(body: bytes, usage: Usage) -> Failure | None:
    """For a reply that is not streamed. It fills in `usage`. JSON that Python's servers allow, such as NaN, passes."""
    try:
        whole = msgspec.json.decode(body, type=_Whole)
    except (ValueError, RecursionError):
        return None
    if whole.status == "failed":
        return _failure(whole.error, shown=body)
    if whole.error:
        return _failure(whole.error)
    if whole.object == "error":
        return _failure({"message": whole.message, "code": whole.code})
    counts = whole.usage or whole.meta_info
    if isinstance(counts, dict):
        usage.take(counts)
    return None


def is_cut_json(body: bytes) -> bool:
    """Whether a JSON body stops before its end."""
    try:
        msgspec.json.decode(body, type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error) or not body.rstrip().endswith((b"}", b"]"))
    return False


def _failure_in(event: bytes, name: str, kind: str, document: Document) -> Failure | None:
    """OpenAI's SDK raises on an `error` member, and Anthropic's on an event that is named so."""
    response = _members(document.get("response"))
    if kind == "response.failed":
        failure = _failure(response.get("error"))
        shown = document | {"error": _members(response.get("error")) | {"message": failure.message}}
        failure.shown = b"event: response.failed\ndata: " + msgspec.json.encode(shown) + b"\n\n"
        return failure
    if response.get("status") == "failed":
        return _failure(response.get("error"))
    if document.get("error"):
        is_shown = name == "error" or not kind
        return _failure(document["error"], shown=event if is_shown else b"")
    if "error" in (name, kind, document.get("object")):
        return _failure(document)
    return None


def _failure(error: object, shown: bytes = b"") -> Failure:
    members = _members(error)
    code = members.get("code")
    if type(code) is int and 400 <= code < 600:
        status = code
    else:
        status = _STATUS_OF_NAME.get(str(code)) or _STATUS_OF_NAME.get(str(members.get("type")), 500)
    message = members.get("message") if members else error
    text = message if isinstance(message, str) and message else "the worker reported an error"
    return Failure(status, text[:_MAX_MESSAGE_CHARS], shown)


def _parsed(data: bytes) -> Document:
    try:
        return _members(msgspec.json.decode(data))
    except (ValueError, RecursionError):
        return {}


def _members(value: object) -> Document:
    return value if isinstance(value, dict) else {}


def _is_empty(delta: object) -> bool:
    """A delta with no text, as an engine sends for a token that is part of a character."""
    if isinstance(delta, dict) and delta.get("type") in ("text_delta", "thinking_delta"):
        return not (delta.get("text") or delta.get("thinking"))
    return delta == ""
