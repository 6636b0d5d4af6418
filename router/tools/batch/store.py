"""A batch's rows, in a temporary database, so that memory does not grow with the file."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

from worker.files.text_files import FILE_MARKS, NOT_TEXT, text_stream
from worker.protocol.errors import SetupError

from .rows import Row, bad_row, parse_row

MAX_LINE_CHARS = 64 << 20
_SCHEMA = """
CREATE TABLE rows (line INTEGER PRIMARY KEY, id TEXT UNIQUE, custom_id TEXT UNIQUE, url TEXT, problem TEXT, key BLOB);
CREATE TABLE bodies (line INTEGER PRIMARY KEY, body BLOB);
CREATE TABLE done (line INTEGER PRIMARY KEY, failed INTEGER);
"""


class RowStore:
    """SQLite keeps it in a file without a name, under `TMPDIR` or /var/tmp, which goes however the process ends."""

    def __init__(self) -> None:
        self.total = 0
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def read(self, path: Path) -> None:
        """Raises SetupError for a file that cannot be read, that repeats an id, or that has no sound row."""
        first_bad = None
        has_sound_row = False
        for row in _rows_in(path):
            self._add(path, row)
            has_sound_row |= row.problem is None
            first_bad = first_bad or (row if row.problem else None)
        if not has_sound_row:
            cause = f"line {first_bad.line}: {first_bad.problem}" if first_bad else "it is empty"
            raise SetupError(f"{path} has no row with custom_id, method, url and body; {cause}")

    def line_of(self, row_id: str | None, custom_id: str | None) -> int | None:
        """Of the row that a result belongs to. One that another program wrote has only a `custom_id`."""
        column, value = ("id", row_id) if row_id else ("custom_id", custom_id)
        found = self._database.execute(f"SELECT line FROM rows WHERE {column} = ?", (value,)).fetchone()
        return int(found[0]) if found else None

    def mark_done(self, line: int, failed: bool) -> None:
        self._database.execute("INSERT OR IGNORE INTO done VALUES (?, ?)", (line, failed))

    def count_done(self) -> tuple[int, int]:
        """All of them, and those that failed."""
        done, failed = self._database.execute("SELECT count(*), total(failed) FROM done").fetchone()
        return done, int(failed)

    def pending(self) -> Iterator[Row]:
        """Rows that share a prefix come one after another."""
        query = "SELECT line, id, custom_id, url, problem FROM rows WHERE line NOT IN (SELECT line FROM done)"
        for line, row_id, custom_id, url, problem in self._database.execute(f"{query} ORDER BY key, line"):
            [body] = self._database.execute("SELECT body FROM bodies WHERE line = ?", (line,)).fetchone()
            yield Row(line, row_id, custom_id, url, body, problem=problem)

    def _add(self, path: Path, row: Row) -> None:
        try:
            values = row.line, row.id, row.custom_id, row.url, row.problem, row.key
            self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)
        except sqlite3.IntegrityError:
            earlier = self.line_of(None, row.custom_id)
            message = f"{path}, line {row.line}: the custom_id {row.custom_id!r} is also on line {earlier}"
            raise SetupError(f"{message}, so nothing was sent") from None
        self._database.execute("INSERT INTO bodies VALUES (?, ?)", (row.line, row.body))
        self.total += 1


def _rows_in(path: Path) -> Iterator[Row]:
    number = 0
    try:
        with path.open("rb") as file, text_stream(file) as text:
            while whole_line := text.readline(MAX_LINE_CHARS):
                number += 1
                if len(whole_line) == MAX_LINE_CHARS and not whole_line.endswith("\n"):
                    while (rest := text.readline(MAX_LINE_CHARS)) and not rest.endswith("\n"):
                        pass
                    yield bad_row(number, "", None, f"it is over the limit of {MAX_LINE_CHARS} characters")
                elif line := whole_line.strip().strip(FILE_MARKS).strip():
                    yield parse_row(number, line)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path}, line {number + 1} or later: {NOT_TEXT}, and not compressed") from None
