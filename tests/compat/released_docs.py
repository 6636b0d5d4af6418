"""Reads what the release promised from its own docs, which `install_release.sh` keeps beside it.

Call these only inside tests: the other suites import this package too, and have no release installed.
"""

import re

from tests.compat.versions import RELEASE_VENV

RELEASE_FILES = RELEASE_VENV / "release"


def page(name):
    return (RELEASE_FILES / "docs" / name).read_text()


def all_pages():
    return "\n".join(path.read_text() for path in sorted(RELEASE_FILES.glob("**/*.md")))


def section(name, heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", page(name), re.M | re.S)[1]


def table(name, heading):
    """The rows of a section's tables. Each cell is the list of the code spans in it."""
    rows = re.findall(r"^\|(.*`.*)\|$", section(name, heading), re.M)
    assert rows, f"{name} has no table under {heading!r}"
    return [[re.findall(r"`(.*?)`", cell) for cell in re.split(r"(?<!\\)\|", row)] for row in rows]


def first_column(name, heading):
    return {span for row in table(name, heading) for span in row[0]}


def code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", all_pages(), re.M | re.S)


def metrics(server):
    """The labels of each metric of a "router", "worker" or "sidecar"."""
    heading = f"Of a {server}"
    prefix = re.search(r"The prefix is `(\w+)`", section("monitoring.md", heading))[1]
    return {prefix + name: set(labels) for names, labels, _ in table("monitoring.md", heading) for name in names}


def session_sources():
    """The names that make a session by default, under "header", "body" and "cookie"."""
    rows = re.findall(r"^\| (header|body|cookie) \|(.*)", section("sessions.md", "What names a session"), re.M)
    return {kind: re.findall(r"`(.*?)`", names) for kind, names in rows}
