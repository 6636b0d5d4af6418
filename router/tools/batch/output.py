"""A batch's output file, which is also the record of what has been done."""

import fcntl
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from worker.files.text_files import FILE_MARKS
from worker.protocol.errors import SetupError

from .rows import ID_PREFIX, INVALID_ROW, Row
from .store import RowStore

_ROW_START = b'{"id":"' + ID_PREFIX.encode()


class _Response(Struct):
    status_code: int = 200


class _Error(Struct):
    code: object = None


class _Result(Struct):
    custom_id: str | None
    response: _Response | None
    error: _Error | None = None
    id: str | None = None

    @property
    def failed(self) -> bool:
        return self.response is None or self.response.status_code >= 300


class Output:
    """Opening it marks its rows as done in `store`. Raises SetupError, and then leaves the file as it was."""

    def __init__(self, path: Path, store: RowStore) -> None:
        self._path = path
        self._file = _open_alone(path)
        try:
            self._resume(store)
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        self._file.close()

    def write(self, row: Row, response: dict[str, Any] | None, code: str | None = None, problem: str = "") -> None:
        error = {"code": code, "message": f"line {row.line}: {problem}", "line": row.line} if code else None
        result = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        self._append(msgspec.json.encode(result) + b"\n")

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            raise SetupError(f"cannot write {self._path}: {error.strerror}; run the same command to go on") from None

    def _resume(self, store: RowStore) -> None:
        """Drops a torn last line, and the errors of bad rows that have been mended since."""
        dropped: set[int] = set()
        outdated = known = 0
        line = b"\n"
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            text = line.decode(errors="replace").strip().strip(FILE_MARKS)
            result = _parse(text)
            own_id = result.id if result and (result.id or "").startswith(ID_PREFIX) else None
            found = store.line_of(own_id, result.custom_id) if result else None
            is_torn = not (result or line.endswith(b"\n")) and (known or _ROW_START.startswith(line[: len(_ROW_START)]))
            if result and found is not None:
                known += 1
                store.mark_done(found, result.failed)
            elif result and result.error and result.error.code == INVALID_ROW:
                outdated = outdated or number
                dropped.add(number)
            elif is_torn:
                self._file.truncate(self._file.tell() - len(line))
                line = b"\n"
            elif text:
                raise self._foreign(number)
        if outdated and not known:
            raise self._foreign(outdated)
        if not line.endswith(b"\n"):
            self._append(b"\n")
        if dropped:
            self._drop_lines(dropped)

    def _foreign(self, number: int) -> SetupError:
        return SetupError(f"{self._path}, line {number}, is no result of this input: choose another --output")

    def _drop_lines(self, numbers: set[int]) -> None:
        path = self._path.resolve()
        staged = path.with_name(f".{path.name}.new")
        with _open_alone(staged) as kept:
            kept.truncate(0)
            self._file.seek(0)
            kept.writelines(line for number, line in enumerate(self._file, 1) if number not in numbers)
            kept.flush()
            os.fchmod(kept.fileno(), stat.S_IMODE(path.stat().st_mode))
            os.fsync(kept.fileno())
            staged.replace(path)
        self._file.close()
        self._file = _open_alone(path)


def _open_alone(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():
        raise SetupError(f"--output must be a file, which a later run can read, and {path} is none")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise SetupError(f"another batch is writing {path}") from None
    return file


def _parse(text: str) -> _Result | None:
    try:
        return msgspec.json.decode(text, type=_Result)
    except (ValueError, RecursionError):
        return None
