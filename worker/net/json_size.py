"""Bounds what a JSON body costs once it is parsed. A few bytes of text make a list or a number ten times their size."""

from collections.abc import Iterator

from ..protocol.errors import RequestError

# The limits follow the largest body that is allowed, and are never below those for this one.
USUAL_BODY_BYTES = 64 << 20
BYTES_PER_VALUE = 32
BYTES_PER_CONTAINER = 256
PIECE_BYTES = 256 << 10  # other threads run between two pieces
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'",:[{'))


def check_json_size(body: bytes, max_body_bytes: int = USUAL_BODY_BYTES) -> None:
    """Raises RequestError for too many lists and objects, or keys and values. It parses nothing."""
    basis_bytes = max(max_body_bytes, USUAL_BODY_BYTES)
    max_values = basis_bytes // BYTES_PER_VALUE
    max_containers = basis_bytes // BYTES_PER_CONTAINER
    if len(body) <= 2 * max_containers:
        return
    values = containers = 0
    for marks in _marks_outside_strings(body):
        values += len(marks)
        containers += marks.count(b"[") + marks.count(b"{")
        if containers > max_containers:
            raise _too_many(max_containers, "lists and objects")
        if values > max_values:
            raise _too_many(max_values, "keys and values")


def _marks_outside_strings(body: bytes) -> Iterator[bytes]:
    """The brackets, commas and colons of each piece. One of them stands before every key and value."""
    in_string = False
    start = 0
    while start < len(body):
        piece = body[start : start + PIECE_BYTES]
        start += len(piece)
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            if piece.endswith(b"\\"):  # it escapes the first byte of the next piece
                start += 1
        runs = piece.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        yield b"".join(runs[in_string::2])
        if len(runs) % 2 == 0:
            in_string = not in_string


def _too_many(limit: int, things: str) -> RequestError:
    return RequestError(
        f"the body's JSON has more {things} than the limit of {limit}", status=413, code="body_too_large"
    )
