"""Turns a YAML or JSON file, however it was saved, into text for the parser."""

import codecs
import json
import re
from pathlib import Path

_ESCAPE_OR_ODD = re.compile(
    r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\.|[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]",
)
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")


class YamlError(Exception):
    """A fault in a document. It quotes no value, since any of them may be a secret."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line  # from 1, or 0 for the document as a whole
        self.message = message


def read_text(path: Path, max_bytes: int) -> str:
    """With LF line ends and no BOM. Raises OSError for a file that cannot be read."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise YamlError(0, f"the file is over the limit of {max_bytes / (1 << 20):g} MiB")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise YamlError(line, "this is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith(codecs.BOM_UTF16_LE) or data[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if data.startswith((codecs.BOM_UTF16_BE, b"\0")) else "utf-8"


def as_yaml(text: str) -> str:
    """JSON is YAML but for its tabs and a few characters in strings, which are respelled on the same lines."""
    if _is_json(text):
        return _ESCAPE_OR_ODD.sub(_yaml_escape, text.replace("\t", " "))
    text = text.removesuffix("\x1a")  # the end-of-file mark of DOS tools
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise YamlError(line, f"YAML does not allow the control character U+{ord(control[0]):04X}")
    return text


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _yaml_escape(match: re.Match[str]) -> str:
    if len(match[0]) == 2:
        return match[0]
    character = json.loads(f'"{match[0]}"')
    return f"\\U{ord(character):08x}"
