"""Reads a request's body as its Content-Encoding and Content-Type describe it, within limits on its size and shape."""

import zlib
from collections.abc import Mapping
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any

from worker.net.http import too_large
from worker.protocol.errors import RequestError

MAX_JSON_DEPTH = 128
MAX_MESSAGES = 16_384
FORM = "multipart/form-data"
MAX_FORM_PARTS = 1024
MAX_PART_HEAD_BYTES = 8192
MAX_FORM_TEXT_BYTES = 4096
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def decoded(headers: Mapping[str, str], body: bytes, limit_bytes: int) -> bytes:
    encoding = headers.get("Content-Encoding", "identity").strip().lower()
    if encoding == "identity":
        return body
    if encoding not in _WINDOW_BITS:
        raise RequestError(f"Content-Encoding {encoding!r} is not supported; use gzip, deflate or none", status=415)
    try:
        plain = zlib.decompressobj(_WINDOW_BITS[encoding]).decompress(body, limit_bytes + 1)
    except zlib.error:
        raise RequestError(f"the body is not valid {encoding}") from None
    if len(plain) > limit_bytes:
        raise too_large(limit_bytes)
    return plain


def content_label(headers: Mapping[str, str]) -> Message:
    """The Content-Type header, in a form that parses its parameters, such as a form's boundary."""
    label = Message()
    label["Content-Type"] = headers.get("Content-Type", "")
    return label


def is_json(label: Message) -> bool:
    return label.get_content_subtype().rpartition("+")[2] == "json"


class Form:
    """The short text fields of a multipart form. Its files are skipped, and never copied."""

    def __init__(self, label: Message, body: bytes) -> None:
        self._body = body
        self._spans: dict[str, slice] = {}
        delimiter = f"\r\n--{label.get_boundary('')}".encode(errors="replace")
        first = delimiter.lstrip()
        start = len(first) if body.startswith(first) else self._after(delimiter, 0)
        for _ in range(MAX_FORM_PARTS + 1):
            if body.startswith(b"--", start):
                return
            end = self._after(delimiter, start)
            self._read_part(start, end - len(delimiter))
            start = end
        raise RequestError(f"the form has more parts than the limit of {MAX_FORM_PARTS}")

    def fields(self) -> dict[str, str]:
        return {name: self._body[span].decode(errors="replace") for name, span in self._spans.items()}

    def with_field(self, name: str, value: str) -> bytes:
        span = self._spans[name]
        return b"".join((self._body[: span.start], value.encode(), self._body[span.stop :]))

    def _after(self, delimiter: bytes, start: int) -> int:
        found = self._body.find(delimiter, start)
        if found < 0:
            raise RequestError(f"the body is labelled {FORM}, but is not a whole form with that boundary")
        return found + len(delimiter)

    def _read_part(self, start: int, end: int) -> None:
        head_end = self._body.find(b"\r\n\r\n", start, min(end, start + MAX_PART_HEAD_BYTES))
        if head_end < 0:
            raise RequestError(f"a part of the form has no headers, or over {MAX_PART_HEAD_BYTES} bytes of them")
        head = BytesHeaderParser().parsebytes(self._body[start:head_end].lstrip())
        name = head.get_param("name", header="Content-Disposition")
        value_start = head_end + 4
        if isinstance(name, str) and head.get_filename() is None:
            self._spans[name] = slice(value_start, min(end, value_start + MAX_FORM_TEXT_BYTES))


def check_shape(fields: dict[str, Any], body: bytes) -> None:
    """Raises RequestError for a body with too many messages, or nested too deeply."""
    if len(body) < MAX_MESSAGES:
        opening_brackets = len(body) - len(body.translate(None, b"[{"))
        if opening_brackets < MAX_JSON_DEPTH:
            return
    for name in ("messages", "input", "prompt"):
        items = fields.get(name)
        if type(items) is list and len(items) > MAX_MESSAGES and type(items[0]) is not int:
            message = f"`{name}` has {len(items)} entries, and the limit is {MAX_MESSAGES}"
            raise RequestError(message, code="too_many_messages", param=name)
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise too_deep()


def too_deep() -> RequestError:
    return RequestError(f"the body's JSON is nested deeper than the limit of {MAX_JSON_DEPTH}", code="invalid_json")
