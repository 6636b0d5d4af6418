"""One line of a batch file, and the key by which rows that share a prefix sort next to each other. Pure."""

import re
from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest, xxh32_digest

ID_PREFIX = "batch_req_"
INVALID_ROW = "invalid_row"
KEY_CHUNK_BYTES = 64
MAX_ID_CHARS = 1024
# The members that decide a prompt, in the order in which they do.
_PREFIX_MEMBERS = "model cache_salt lora_path tools system instructions messages input prompt text input_ids".split()
_PATH = re.compile(r"/(?!/)[!-~]*")


class Row(Struct):
    """`id` is a digest of what it asks, by which an output is known to be this input's."""

    line: int
    id: str
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    key: bytes = b""
    problem: str | None = None  # why it cannot be sent


def parse_row(number: int, text: str) -> Row:
    try:
        decoded = msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        return bad_row(number, text, None, f"it is not a JSON object: {error}")
    fields = {name.strip().lower(): value for name, value in decoded.items()}
    custom_id, url, body = fields.get("custom_id"), fields.get("url"), fields.get("body")
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_ID_CHARS):
        return bad_row(number, text, None, f"`custom_id` must be text of 1 to {MAX_ID_CHARS} characters")
    if problem := _problem(fields.get("method", "POST"), url, body):
        return bad_row(number, text, custom_id, problem)
    assert isinstance(url, str) and isinstance(body, dict)
    digest = xxh3_64_hexdigest(msgspec.json.encode([custom_id, url, body], order="sorted"))
    return Row(number, ID_PREFIX + digest, custom_id, url, msgspec.json.encode(body), _sort_key(url, body))


def bad_row(number: int, text: str, custom_id: str | None, problem: str) -> Row:
    digest = xxh3_64_hexdigest(f"{number} {text}".encode())
    return Row(number, ID_PREFIX + digest, custom_id, problem=problem)


def _problem(method: object, url: object, body: object) -> str | None:
    if not isinstance(method, str) or method.upper() != "POST":
        return "`method` must be POST"
    if not (isinstance(url, str) and _PATH.fullmatch(url)):
        return "`url` must be a route's path, such as /v1/chat/completions"
    if not isinstance(body, dict):
        return "`body` must be a JSON object"
    return "a batch cannot stream: leave out `stream`" if body.get("stream") else None


def _sort_key(url: str, body: dict[str, Any]) -> bytes:
    """A short hash of each piece of the prompt. Sorted by it, the rows are in the order of a walk over their trie."""
    prompt = msgspec.json.encode([url, *map(body.get, _PREFIX_MEMBERS)], order="sorted")
    return b"".join(
        xxh32_digest(prompt[at : at + KEY_CHUNK_BYTES])[:2] for at in range(0, len(prompt), KEY_CHUNK_BYTES)
    )
