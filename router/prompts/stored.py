"""Which requests make or use something that an engine stores, such as a response or a video job. Pure.

A route that is not known to be stateless is taken to store, so a new engine's jobs are kept apart from the start.
"""

import re
from typing import Any

import msgspec
from msgspec import Struct

from worker.protocol.errors import RequestError
from worker.protocol.stream_events import data_lines

from ..scheduling.request import NO_USE, StoredId, StoredUse

RESPONSES = "responses"
FILES = "files"
CONVERSATIONS = "conversations"
_STATELESS = frozenset(
    "chat completions messages embeddings rerank score classify pooling tokenize detokenize moderations audio "
    "decisions systemone generate".split()
)
# A GET of one of these lists every client's items, and the next segment of a path is an item's id.
_COLLECTIONS = frozenset(
    "responses conversations files uploads batches videos images meshes vector_stores threads assistants "
    "containers".split()
)
_ACTIONS = frozenset("generations edits variations sync".split())
_STATELESS_ACTIONS = frozenset("input_tokens compact render".split())
_SHARED_READS = (["audio", "voices"], ["actions", "metadata"])
_ID_FIELDS = {"previous_response_id": RESPONSES, "conversation": CONVERSATIONS, "input_file_id": FILES}
_VERSION = re.compile(r"^(/inference)?/v[0-9]+(?=/.)")
_START_BYTES = 4096
_UP_TO_ID = re.compile(rb'\s*\{[^{\[]*?"id"\s*:\s*"[^"]*"')
_CHOSEN_ID_FIELDS = ("request_id", "rid", "id")


def stored_use(method: str, path: str, fields: dict[str, Any]) -> StoredUse:
    """Which stored items a request names, and whether it creates one. `path` is such as /v1/responses/ID."""
    segments = _VERSION.sub("", path).strip("/").split("/")
    collection = segments[0].lower()
    item = segments[1] if len(segments) > 1 else None
    if method != "POST":
        if item is None or segments in _SHARED_READS:
            return StoredUse(lists=collection in _COLLECTIONS and method in ("GET", "HEAD"))
        return StoredUse(collection, (StoredId(collection, item),))
    if collection in _STATELESS:
        return NO_USE
    named = _named_in_body(fields)
    if item in _STATELESS_ACTIONS:
        return StoredUse(named=named)
    if item is not None and item not in _ACTIONS and collection in _COLLECTIONS:
        named = (StoredId(collection, item), *named)
    if collection != RESPONSES:
        return StoredUse(collection, named, creates=True, starts_job=True)
    in_background = fields.get("background") not in (None, False)
    creates = item is None and (in_background or fields.get("store") is not False)
    return StoredUse(collection if creates else "", named, creates, starts_job=in_background)


def refuse_chosen_id(fields: dict[str, Any]) -> None:
    """An engine stores the result under an id that its client chose, over anyone else's of that id."""
    for name in _CHOSEN_ID_FIELDS:
        if fields.get(name) is not None:
            message = f"`{name}` would name the stored result for every tenant: leave it out, and use the reply's `id`"
            raise RequestError(message, code="unsupported_parameter", param=name)


def _named_in_body(fields: dict[str, Any]) -> tuple[StoredId, ...]:
    named = []
    for name, collection in _ID_FIELDS.items():
        value = fields.get(name)
        if isinstance(value, dict):
            value = value.get("id")
        if value not in (None, ""):
            named.append(StoredId(collection, str(value)))
    return tuple(named)


class _Item(Struct):
    id: Any = None


class _Document(_Item):
    response: _Item | str | None = None
    output_file_id: Any = None
    error_file_id: Any = None


def ids_in(document: bytes, collection: str) -> list[StoredId]:
    """The stored ids that one JSON reply or event gives its client."""
    try:
        found = msgspec.json.decode(document, type=_Document)
    except (ValueError, RecursionError):
        return []
    item = found.response if isinstance(found.response, _Item) else found
    pairs = (collection, item.id), (FILES, found.output_file_id), (FILES, found.error_file_id)
    return [StoredId(kind, value) for kind, value in pairs if isinstance(value, str)]


def ids_in_start(parts: list[bytes], collection: str) -> list[StoredId]:
    """For a JSON reply that is too large to hold, given its first pieces. Engines write the id before the content."""
    found = _UP_TO_ID.match(b"".join(parts), 0, _START_BYTES)
    return ids_in(found[0] + b"}", collection) if found else []


def ids_in_events(events: bytes, collection: str) -> list[StoredId]:
    """The ids in the first of these server-sent events that has any."""
    for data in data_lines(events):
        if found := ids_in(data, collection):
            return found
    return []
