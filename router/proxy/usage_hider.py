"""Removes the usage event from a stream, where the router asked for it and the client did not."""

import re
from typing import Any

import msgspec

from worker.protocol.stream_events import USAGE_MARK, sole_data, split_events

_FINISHED = re.compile(rb'"finish_reason": ?"')
_FINGERPRINT = "system_fingerprint"


class UsageHider:
    """Gives a client the stream that it would have had, if the router had not asked for usage.

    The event that holds only usage is taken out. vLLM moves its `system_fingerprint` to that event from the one that
    finishes the reply, so the finishing event is held until the next, and gets it back.
    """

    def __init__(self) -> None:
        self._finishing = b""

    @property
    def holds(self) -> bool:
        return bool(self._finishing)

    def edit(self, events: bytes) -> bytes:
        """Takes whole events, and returns what the client may have now. Call `release` at the end of the stream."""
        if self._finishing or USAGE_MARK in events or _FINISHED.search(events):
            return b"".join(map(self._edit_event, split_events(events)))
        return events

    def release(self) -> bytes:
        """Returns the finishing event, if it is still held back."""
        held = self._finishing
        self._finishing = b""
        return held

    def _edit_event(self, event: bytes) -> bytes:
        fields = _only_usage(event) if USAGE_MARK in event else None
        held = self.release()
        if fields is not None:
            return _with_fingerprint(held, fields.get(_FINGERPRINT))
        if _FINISHED.search(event) and _FINGERPRINT.encode() not in event:
            self._finishing = event
            return held
        return held + event


def _only_usage(event: bytes) -> dict[str, Any] | None:
    """The members of an event that holds usage and nothing else that a client needs, or None."""
    try:
        fields = msgspec.json.decode(sole_data(event) or b"", type=dict[str, Any])
    except (ValueError, RecursionError):
        return None
    has_more = fields.get("choices") or fields.get("sglext") or fields.get("error")
    return fields if fields.get("usage") and not has_more else None


def _with_fingerprint(event: bytes, fingerprint: object) -> bytes:
    members, brace, end = event.rpartition(b"}")
    if fingerprint is None or not brace:
        return event
    return members + b"," + msgspec.json.encode({_FINGERPRINT: fingerprint})[1:] + end
