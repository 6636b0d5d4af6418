"""What is wrong with a fleet file, and where."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from worker.protocol.errors import SetupError

MAX_PROBLEMS = 200


class Problem(Struct, frozen=True):
    """One error or warning, as `warmroute check` prints it."""

    file: str
    line: int  # from 1, or 0 for the file as a whole
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


class FleetFileError(SetupError):
    """Every error of one reading of a file."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("\n".join(map(str, self.problems)))


class UnreadableFileError(FleetFileError):
    """The file could not be opened, so nothing is known of what it says."""


class TooManyProblemsError(Exception):
    """Ends a reading that has found MAX_PROBLEMS errors."""


@dataclass
class Diagnostics:
    """Collects the errors and warnings of one reading."""

    file: str
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def add(self, line: int, message: str) -> None:
        if len(self.errors) == MAX_PROBLEMS:
            raise TooManyProblemsError
        self.errors.append(Problem(self.file, line, message))


@dataclass(slots=True)
class Location:
    """Where a value was written. Its children have the names and indexes of the decoded value's parts."""

    diagnostics: Diagnostics
    label: str  # such as models[0].pools[1].weight
    line: int
    redacted: bool = False  # no error may show the value: it is a secret, or came from a variable or a file
    invalid: bool = False  # an error has been reported here or beneath, so the value is only a placeholder
    children: dict[str | int, "Location"] = field(default_factory=dict)

    def child(self, key: str | int, line: int) -> "Location":
        label = f"{self.label}[{key}]" if isinstance(key, int) else f"{self.label}.{key}".lstrip(".")
        return Location(self.diagnostics, label, line, self.redacted)

    def at(self, key: str | int) -> "Location":
        """The child. One that the file left out is placed on this location's line."""
        return self.children.get(key) or self.child(key, self.line)

    def show(self, value: object) -> str:
        """The value as an error may quote it, which is without a URL's password and query."""
        if self.redacted:
            return "the value given"
        text = str(value).rpartition("@")[2].partition("?")[0]
        return repr(text if len(text) <= 60 else text[:57] + "...")

    def report(self, message: str) -> None:
        self.invalid = True
        self.diagnostics.add(self.line, f"{self.label}: {message}" if self.label else message)

    def warn(self, message: str) -> None:
        self.diagnostics.warnings.append(Problem(self.diagnostics.file, self.line, f"{self.label}: {message}"))

    def suggestion(self, word: str, names: Iterable[str]) -> str:
        """The end of an error about a misspelled `word`. It is empty if nothing is near, or the word is redacted."""
        near = None if self.redacted else nearest(word, names)
        return f"; did you mean {near!r}?" if near else ""


def nearest(word: str, names: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word[:60].lower().strip(), list(names), n=1)
    return matches[0] if matches else None
