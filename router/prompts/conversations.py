"""Recognises a returning conversation by the start of its body, so that its middle is not parsed or tokenized again.

The middle messages are cut out, and only the short body that is left is rendered. If the chat template renders each
message without regard to distant ones, the short conversation's text ends as the whole one's does. So the prompt is the
remembered tokens, followed by the tokens of that end. Only digests and tokens are kept, and no text.
"""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from worker.protocol.errors import RequestError
from worker.rendering.locality import HEAD_MESSAGES
from worker.rendering.renderer import MAX_ROUTED_CHARS, Prompt

from ..fleet.pool import TokenizationProfile
from .bodies import MAX_MESSAGES

MIN_BODY_BYTES = 8 << 10
MAX_BODY_BYTES = MAX_ROUTED_CHARS // 2
KEPT_BYTES = 64 << 20
LANDMARK_BYTES = 512  # a remembered body is keyed by a hash of its last aligned span of this length
SEARCHED_BYTES = 128 << 10  # from the body's end
END_MESSAGES = 2  # kept at the end; or one more, so that an even number is cut and roles still alternate
MIN_CUT_MESSAGES = 6  # beyond what is cut already


class ChangedError(Exception):
    """What was remembered does not hold for this request, so its whole body must be read."""


class _Lead(Struct):
    """A prefix that ends at a special token: its text in the short conversation, and its tokens in the whole one."""

    chars: int
    digest: int
    tokens: bytes


class _Start(Struct):
    """A remembered body, up to the end of its last message. The conversation's next turn starts with those bytes."""

    landmark: int
    size_bytes: int
    digest: int
    cut: tuple[int, int]  # the offsets at which the middle starts and ends
    cut_messages: int
    leads: dict[TokenizationProfile, _Lead]

    @property
    def cost_bytes(self) -> int:
        return sum(len(lead.tokens) + 1024 for lead in self.leads.values())


class _Messages(Struct):
    messages: list[msgspec.Raw]


class Known(Struct):
    """A body whose start is remembered. `short` is that body with its middle messages cut out."""

    start: _Start
    short: bytes

    def prompts(self, tokenization: TokenizationProfile, fields: dict[str, Any]) -> list[Prompt]:
        """`fields` are those of the short body."""
        lead = self.start.leads.get(tokenization)
        renderer = tokenization.renderer
        if not (renderer and lead):
            raise ChangedError
        chat = renderer.local_chat(fields, tokenization.engine.chat)
        if not chat or len(fields["messages"]) + self.start.cut_messages > MAX_MESSAGES:
            raise ChangedError
        if chat.digest(lead.chars) != lead.digest or not renderer.chunks.cuts_at(chat.text, lead.chars):
            raise ChangedError
        return [Prompt(lead.tokens + renderer.chunks.encode(chat.text[lead.chars :], chat.salt))]


class Conversations:
    """The remembered conversations, within `KEPT_BYTES`. Thread-safe.

    A body is found only within its own `scope`, so that no tenant can learn of another's prompts by timing.
    """

    def __init__(self) -> None:
        self._starts: OrderedDict[int, _Start] = OrderedDict()
        self._used_bytes = 0
        self._lock = threading.Lock()

    def find(self, body: bytes, scope: str) -> Known | None:
        if not (self._starts and MIN_BODY_BYTES <= len(body) <= MAX_BODY_BYTES):
            return None
        view = memoryview(body)
        seed = xxh3_64_intdigest(scope.encode())
        for end in range(len(body), max(LANDMARK_BYTES, len(body) - SEARCHED_BYTES), -LANDMARK_BYTES):
            start = self._starts.get(_landmark(view, end, seed))
            if start and xxh3_128_intdigest(view[: start.size_bytes], seed) == start.digest:
                return Known(start, b"".join((view[: start.cut[0]], view[start.cut[1] :])))
        return None

    def remember(
        self,
        body: bytes,
        scope: str,
        known: Known | None,
        fields: dict[str, Any],
        tokens: Mapping[TokenizationProfile, bytes],
    ) -> None:
        """`fields` are what was read: those of the short body, if this one was `known`."""
        messages = fields["messages"]
        cut_messages = (len(messages) - HEAD_MESSAGES - END_MESSAGES) // 2 * 2
        if cut_messages < MIN_CUT_MESSAGES or not MIN_BODY_BYTES <= len(body) <= MAX_BODY_BYTES:
            return
        kept = messages[:HEAD_MESSAGES] + messages[HEAD_MESSAGES + cut_messages :]
        try:
            leads = {tokenization: _lead(tokenization, fields, kept, whole) for tokenization, whole in tokens.items()}
            cut_start, cut_end, end = _offsets(known.short if known else body, kept)
        except (ChangedError, RequestError):
            return
        if known:
            already_cut_bytes = len(body) - len(known.short)
            cut_end += already_cut_bytes
            end += already_cut_bytes
            cut_messages += known.start.cut_messages
        view = memoryview(body)
        seed = xxh3_64_intdigest(scope.encode())
        digest = xxh3_128_intdigest(view[:end], seed)
        start = _Start(_landmark(view, end, seed), end, digest, (cut_start, cut_end), cut_messages, leads)
        with self._lock:
            if known:
                self._forget(known.start.landmark)
            self._forget(start.landmark)
            self._starts[start.landmark] = start
            self._used_bytes += start.cost_bytes
            while self._used_bytes > KEPT_BYTES:
                self._forget(next(iter(self._starts)))

    def _forget(self, landmark: int) -> None:
        if start := self._starts.pop(landmark, None):
            self._used_bytes -= start.cost_bytes


def _landmark(body: memoryview, end: int, seed: int) -> int:
    end -= end % LANDMARK_BYTES
    return xxh3_64_intdigest(body[end - LANDMARK_BYTES : end], seed ^ end)


def _lead(tokenization: TokenizationProfile, fields: dict[str, Any], kept: list[Any], tokens: bytes) -> _Lead:
    renderer = tokenization.renderer
    chat = renderer.local_chat(fields, tokenization.engine.chat, kept) if renderer else None
    if not (renderer and chat):
        raise ChangedError
    chars = renderer.chunks.last_cut(chat.text)
    if chars < 0:
        raise ChangedError
    rest = renderer.chunks.encode(chat.text[chars:], chat.salt)
    if not tokens.endswith(rest):
        raise ChangedError
    return _Lead(chars, chat.digest(chars), tokens[: -len(rest)])


def _offsets(body: bytes, kept: list[Any]) -> tuple[int, int, int]:
    """The offsets in `body` at which the cut starts, the cut ends, and the last message ends."""
    try:
        raw = msgspec.json.decode(body, type=_Messages).messages
        first = 0
        last = len(body)
        for message in raw[:HEAD_MESSAGES]:
            first = body.index(bytes(message), first) + len(message)
        ends = []
        for message in reversed(raw[HEAD_MESSAGES - len(kept) - 1 :]):
            last = body.rindex(bytes(message), 0, last)
            ends.append(last + len(message))
        # A message's bytes may also occur elsewhere in the body, so the offsets are checked.
        if msgspec.json.decode(body[:first] + body[ends[-1] :]).get("messages") == kept:
            return first, ends[-1], ends[0]
    except ValueError:
        pass
    raise ChangedError
