"""Turns the bytes of any file that a user gives into text. It imports no third-party library, for `--help`."""

import io
import json
from pathlib import Path

from ..protocol.errors import SetupError

NOT_TEXT = "this is not UTF-8 or UTF-16 text: save it as UTF-8"
# Joining files leaves these at their edges: each part's BOM, and the Ctrl-Z that Windows' `copy a+b` appends.
FILE_MARKS = "\ufeff\x1a"


class TextError(Exception):
    """A fault in a document. It quotes no value, since any of them may be a secret."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line  # from 1, or 0 for the document as a whole
        self.message = message

    def in_file(self, name: object) -> SetupError:
        place = f"{name}, line {self.line}" if self.line else name
        return SetupError(f"{place}: {self.message}")


def text_stream(file: io.BufferedReader) -> io.TextIOWrapper:
    """With LF line ends. JSON's rule for telling UTF-8, UTF-16 and UTF-32 apart is also YAML's, and suits any text."""
    return io.TextIOWrapper(file, encoding=json.detect_encoding(file.peek(4)))


def decode_text(data: bytes) -> str:
    """Raises TextError."""
    try:
        return text_stream(io.BufferedReader(io.BytesIO(data))).read().strip(FILE_MARKS)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        raise TextError(before.count("\n") + 1, NOT_TEXT) from None


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Raises OSError or TextError, for callers that report them in their own way."""
    with path.open("rb") as file:
        data = file.read(-1 if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(data) > max_bytes:
        raise TextError(0, f"the file is over the limit of {max_bytes / (1 << 20):g} MiB")
    return decode_text(data)


def load_text(path: Path, max_bytes: int | None = None) -> str:
    """Raises SetupError, which names the file."""
    try:
        return read_text(path, max_bytes)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except TextError as error:
        raise error.in_file(path) from None
