"""What is wrong with a fleet file, and where."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from worker.protocol.errors import SetupError

MAX_PROBLEMS = 200


class Problem(Struct, frozen=True):
    file: str
    line: int  # from 1, or 0 for the file as a whole
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


class FleetFileError(SetupError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("\n".join(map(str, self.problems)))


class UnreadableFileError(FleetFileError):
    """The file could not be opened, so nothing is known of what it says."""


class TooManyProblemsError(Exception):
    pass


@dataclass
class Findings:
    file: str
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def add(self, line: int, message: str) -> None:
        if len(self.errors) == MAX_PROBLEMS:
            raise TooManyProblemsError
        self.errors.append(Problem(self.file, line, message))


@dataclass(slots=True)
class Spot:
    """Where a value was written. Its children have the names and indexes of the decoded value's parts."""

    findings: Findings
    label: str
    line: int
    hidden: bool = False  # it is a secret, or came from a variable or a file
    broken: bool = False  # it or a part of it could not be read, so that its value is only a stand-in
    children: dict[str | int, "Spot"] = field(default_factory=dict)

    def child(self, key: str | int, line: int) -> "Spot":
        label = f"{self.label}[{key}]" if isinstance(key, int) else f"{self.label}.{key}".lstrip(".")
        return Spot(self.findings, label, line, self.hidden)

    def at(self, key: str | int) -> "Spot":
        """The child, or for one that was left out, its place on this spot's line."""
        return self.children.get(key) or self.child(key, self.line)

    def show(self, value: object) -> str:
        if self.hidden:
            return "the value given"
        # A URL's password and query stay out too.
        text = str(value).rpartition("@")[2].partition("?")[0]
        return repr(text if len(text) <= 60 else text[:57] + "...")

    def report(self, message: str) -> None:
        self.broken = True
        self.findings.add(self.line, f"{self.label}: {message}" if self.label else message)

    def warn(self, message: str) -> None:
        self.findings.warnings.append(Problem(self.findings.file, self.line, f"{self.label}: {message}"))


def nearest(word: str, names: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word[:60].lower().strip(), list(names), n=1)
    return matches[0] if matches else None
