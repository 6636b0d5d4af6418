"""Images, audio and video in a chat. Their tokens depend on the engine's processor, so the exact prompt ends there.

Each one is replaced by a mark: a text that names it by a digest, and that a template carries into the prompt.
"""

import json
import re
import struct
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

from xxhash import xxh3_128_hexdigest

from ..net.fields import required
from .unrenderable import not_renderable

_KIND_BY_PART_TYPE = {
    "image_url": "image",
    "input_image": "image",
    "image_embeds": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio_embeds": "audio",
    "video_url": "video",
    "video_embeds": "video",
}
_MARK_PREFIX = "WARMROUTE_MEDIA_"
_MARK = re.compile(_MARK_PREFIX + "([0-9a-f]{32})")
_BEYOND_VOCABULARIES = 1 << 31


class Mark(str):
    """The placeholder text for one image, audio or video. `kind` says which of the three."""

    kind: str


def mark_media(body: dict[str, Any]) -> dict[str, Any] | None:
    """A copy of a chat body with a text part in place of each media part, or None if it has no media."""
    messages = list(required(body, "messages", list))
    found = False
    for index, message in enumerate(messages):
        parts = message.get("content") if isinstance(message, dict) else None
        if isinstance(parts, list) and any(map(_kind, parts)):
            messages[index] = message | {"content": [_marked(part) for part in parts]}
            found = True
    return body | {"messages": messages} if found else None


def without_marks(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages as the engine shows them to a template that takes parts: a media part has only its type."""

    def shown(part: dict[str, Any]) -> dict[str, Any]:
        return {"type": part["text"].kind} if isinstance(part.get("text"), Mark) else part

    return [
        message | {"content": list(map(shown, message["content"]))} if isinstance(message["content"], list) else message
        for message in messages
    ]


def split_at_media(marked: str, engines: str, encode: Callable[[str], bytes]) -> tuple[str, bytes]:
    """The text that is certain, and stand-in tokens for all the rest.

    A template may move media forwards or word a prompt differently for them, so the certain text also ends where
    the `marked` prompt parts from the `engines` own.
    """
    first = _MARK.search(marked)
    if first is None:
        raise not_renderable("The chat template leaves the request's media out.", "messages")
    certain = marked[: first.start()]
    if not engines.startswith(certain):
        certain = commonprefix([certain, engines])  # noqa: RUF071 (these are not paths)
    pieces = _MARK.split(marked[len(certain) :])
    return certain, b"".join(_words(piece) if index % 2 else encode(piece) for index, piece in enumerate(pieces))


def _kind(part: object) -> str | None:
    if not isinstance(part, dict):
        return None
    # An engine may also take a part without a type, by its key.
    names = list(part) if part.get("type") is None else [str(part["type"])]
    return next((_KIND_BY_PART_TYPE[name] for name in names if name in _KIND_BY_PART_TYPE), None)


def _marked(part: Any) -> object:
    kind = _kind(part)
    if kind is None:
        return part
    # Clients move `cache_control` to the newest message on every turn.
    identity = {key: value for key, value in part.items() if key not in ("cache_control", "prompt_cache_breakpoint")}
    mark = Mark(_MARK_PREFIX + xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode()))
    mark.kind = kind
    return {"type": "text", "text": mark}


def _words(digest: str) -> bytes:
    return struct.pack("<4I", *(word | _BEYOND_VOCABULARIES for word in struct.unpack("<4I", bytes.fromhex(digest))))
