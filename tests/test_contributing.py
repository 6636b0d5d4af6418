"""CONTRIBUTING.md names only files and definitions that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "CONTRIBUTING.md").read_text()


def found(path):
    return next((each for each in (ROOT / path, ROOT / "router" / path) if each.exists()), None)


def test_each_file_exists():
    paths = re.findall(r"`([\w/]+\.py|[\w/]+/)`", PAGE)
    assert len(paths) > 20 and [path for path in paths if not found(path)] == []


def test_each_definition_is_in_its_file():
    hops = re.findall(r"`([\w/]+\.py)`: `([\w.]+)`", PAGE)
    assert len(hops) > 15
    for path, name in hops:
        for part in name.split("."):
            assert re.search(rf"(class|def) {part}\b", found(path).read_text()), f"{path} has no {name}"
