"""Reads the pins that a worker makes at start-up."""

import contextlib
import json
from pathlib import Path

import yaml

from ..protocol.errors import RequestError, SetupError
from ..protocol.pins import NamedPin, parse_pin

PIN_FILE_VERSION = 1
MAX_FILE_BYTES = 16 << 20


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[object, object]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                if key.value == "name" and isinstance(value, yaml.ScalarNode):  # `no` and `1.10` are names too
                    value.tag = "tag:yaml.org,2002:str"
        return dict(super().construct_mapping(node, deep))


def read_pin_file(path: Path) -> list[NamedPin]:
    document = _read_document(path)
    if not isinstance(document, dict) or set(document) != {"version", "pins"} or not isinstance(document["pins"], list):
        raise SetupError(f"{path} must have exactly two keys: `version: {PIN_FILE_VERSION}` and the list `pins`")
    if str(document["version"]) != str(PIN_FILE_VERSION):
        raise SetupError(f"{path} has version {document['version']!r}; this release reads version {PIN_FILE_VERSION}")
    pins: dict[str, NamedPin] = {}
    for number, entry in enumerate(document["pins"], 1):
        try:
            pin = parse_pin(entry)
        except RequestError as error:
            raise SetupError(f"{path}, pin {number}: {error}") from None
        if pins.setdefault(pin.name, pin) is not pin:
            raise SetupError(f"{path}, pin {number}: the name {pin.name!r} is already used")
    return list(pins.values())


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(members := dict(pairs)) < len(pairs):
        raise yaml.MarkedYAMLError(problem="an object repeats a key")
    return members


def _read_document(path: Path) -> object:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise SetupError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        with contextlib.suppress(ValueError):  # JSON may be indented with tabs, which YAML forbids
            return json.loads(data, object_pairs_hook=_without_repeats)
        return yaml.load(data, _Loader)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; the file has non-breaking spaces, which YAML does not read as spaces" if b"\xc2\xa0" in data else ""
        raise SetupError(f"{path}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
