"""The only changes that the router makes to a request's body: whole top-level members, spliced in."""

import re
from collections.abc import Container, Iterator, Mapping

import msgspec

from worker.protocol.errors import RequestError

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_PIECE = re.compile(_STRING + rb"|[{}\[\],:]", re.DOTALL)
_NESTED_PIECE = re.compile(rb'(?:[^"{}\[\]]++|' + _STRING + rb")*+[{}\[\]]", re.DOTALL)  # up to the next bracket
_EMPTY = re.compile(rb"\s*}")


def splice(body: bytes, fields: Container[str], members: Mapping[str, object]) -> bytes:
    """`body`, a JSON object whose members are named in `fields`, with `members` set and every other byte kept."""
    for name, value in members.items():
        encoded = msgspec.json.encode(value)
        if name not in fields:
            start = body.index(b"{") + 1
            comma = b"" if _EMPTY.match(body, start) else b","
            body = b"".join((body[:start], msgspec.json.encode(name), b":", encoded, comma, body[start:]))
            continue
        spans = [(start, end) for key, start, end in _members(body) if key == name]
        if len(spans) > 1:  # the router and the engine might each read a different one
            raise RequestError(f"the body has `{name}` twice", param=name)
        start, end = spans[0]
        body = body[:start] + encoded + body[end:]
    return body


def member_names(body: bytes) -> set[str]:
    return {name for name, _, _ in _members(body)}


def _members(body: bytes) -> Iterator[tuple[str, int, int]]:
    """Each top-level key, and where its value starts and ends."""
    depth = 0
    key = b""
    start = 0  # of the present value; 0 while a key is expected
    position = 0
    while piece := _NESTED_PIECE.match(body, position) if depth > 1 else _PIECE.search(body, position):
        position = piece.end()
        last = body[position - 1]
        if depth == 1:
            if last == ord(":"):
                start = piece.end()
            elif last in b",}" and start:
                yield msgspec.json.decode(key), start, piece.start()
                start = 0
            elif not start:
                key = piece.group()
        if last in b"{[":
            depth += 1
        elif last in b"}]":
            depth -= 1
