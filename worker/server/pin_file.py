"""Reads the pins that a worker makes at start-up."""

from pathlib import Path

from ..files.text_files import TextError, load_text
from ..files.yaml_pins import read_pin
from ..files.yaml_tree import CURLY_QUOTES_HINT, Items, Members, Node, Scalar, in_curly_quotes, parse_tree
from ..protocol.errors import RequestError, SetupError
from ..protocol.pins import NamedPin

PIN_FILE_VERSION = 1
MAX_FILE_BYTES = 16 << 20


def read_pin_file(path: Path) -> list[NamedPin]:
    document = _read_document(path)
    members = document.values if isinstance(document, Members) else {}
    version = members.get("version")
    entries = members.get("pins")
    if len(members) != 2 or not isinstance(version, Scalar) or not isinstance(entries, Items):
        raise SetupError(f"{path} must have exactly two keys: `version: {PIN_FILE_VERSION}` and the list `pins`")
    if in_curly_quotes(version.text):
        raise SetupError(f"{path}, line {version.line}: the version {CURLY_QUOTES_HINT}")
    if version.text != str(PIN_FILE_VERSION):
        raise SetupError(f"{path} has version {version.text[:20]}; this release reads version {PIN_FILE_VERSION}")
    pins: dict[str, NamedPin] = {}
    for number, entry in enumerate(entries.items, 1):
        try:
            pin = read_pin(entry)
        except RequestError as error:
            raise SetupError(f"{path}, pin {number}: {error}") from None
        if pins.setdefault(pin.name, pin) is not pin:
            raise SetupError(f"{path}, pin {number}: the name {pin.name!r} is already used")
    return list(pins.values())


def _read_document(path: Path) -> Node:
    try:
        document, faults = parse_tree(load_text(path, MAX_FILE_BYTES), MAX_FILE_BYTES)
        if faults:
            raise faults[0]
    except TextError as error:
        raise error.in_file(path) from None
    return document
