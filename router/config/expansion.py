"""Fills in `${NAME}`, `${NAME:-default}` and `${file:PATH}`."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from worker.files.text_files import TextError, read_text
from worker.protocol.errors import SetupError

MAX_VALUE_BYTES = 1 << 20
MAX_TOTAL_CHARS = 16 << 20
OPEN_COST_CHARS = 4096  # what opening a file counts toward that total, however short the file is
_REFERENCE = re.compile(r"\$\$\{|\$\{([^{}]*)\}|\$\{")
_VARIABLE = re.compile(r"([A-Za-z_][A-Za-z0-9_]{0,200})(?::-(.*))?", re.DOTALL)

OnRead = Callable[[Path], None]


class Expander:
    """Fills in the references of one reading of one file. What it fills in is not expanded again.

    `on_read` is called with each file that a value is taken from, before it is read and even if it is missing.
    """

    def __init__(self, folder: Path, on_read: OnRead | None = None) -> None:
        self.folder = folder
        self._on_read = on_read
        self._chars = 0

    def expand(self, text: str) -> str:
        return _REFERENCE.sub(self._replacement, text)

    def _replacement(self, match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if self._chars > MAX_TOTAL_CHARS:
            raise SetupError(f"variables and files add more than {MAX_TOTAL_CHARS:,} characters in all")
        reference = match[1] or ""
        if reference.startswith("file:") and not reference.startswith("file:-"):
            value = self._file(reference.removeprefix("file:").strip())
            self._chars += OPEN_COST_CHARS
        else:
            value = _variable(reference)
        self._chars += len(value)
        return value

    def _file(self, name: str) -> str:
        path = self.folder / os.path.expanduser(name) if name.isprintable() else self.folder
        if self._on_read:
            self._on_read(path)
        if not os.path.isfile(path):  # a pipe would block the reader
            raise SetupError(f"there is no file {name[:200]!r}")
        try:
            value = read_text(path, MAX_VALUE_BYTES).strip()
        except OSError as error:
            raise SetupError(f"cannot read {name!r}: {error.strerror}") from None
        except TextError as error:
            raise SetupError(f"cannot read {name!r}: {error.message}") from None
        if not value:
            raise SetupError(f"the file {name!r} is empty")
        return value


def _variable(reference: str) -> str:
    match = _VARIABLE.fullmatch(reference)
    if not match:
        raise SetupError("write ${NAME}, ${NAME:-default} or ${file:PATH}; for a plain ${, write $${")
    name, default = match.groups()
    if value := os.environ.get(name, "").strip():
        return value
    if default is None:
        state = "empty" if name in os.environ else "not set"
        remedy = "set it before the start, or use ${file:PATH}, which a running router can read"
        raise SetupError(f"the variable {name} is {state}; {remedy}")
    return default
