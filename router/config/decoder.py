"""Fills the schema's structs from a YAML tree, as their types direct, and goes on after each mistake."""

import re
from dataclasses import dataclass
from typing import Any

from msgspec import inspect

from worker.files.text_values import text_to_bool, text_to_number
from worker.files.yaml_pins import read_pin
from worker.files.yaml_tree import CURLY_QUOTES_HINT, Items, Members, Node, Scalar, in_curly_quotes
from worker.protocol.errors import RequestError, SetupError
from worker.protocol.pins import NamedPin

from .expansion import Expander
from .problems import Spot, nearest
from .scalars import expected, read_scalar
from .schema import FleetFile
from .spellings import SHORTHANDS, SWITCHES, VERBATIM, is_secret, refine, split_list


@dataclass(slots=True)
class _Expanded(Scalar):
    """Text that is final: what a variable held is never expanded again."""


def choices(kind: inspect.Type) -> list[inspect.Type]:
    """The types that a field may have, null aside."""
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return [each for each in kinds if not isinstance(each, inspect.NoneType)]


def field_paths(kind: inspect.Type, prefix: str = "") -> dict[str, tuple[type, inspect.Field]]:
    """Every field under a type, by its dotted path, with the struct that has it."""
    kind = choices(kind)[0]
    if isinstance(kind, inspect.VarTupleType):
        return field_paths(kind.item_type, prefix)
    paths = {}
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            paths[prefix + field.name] = (kind.cls, field)
            paths |= field_paths(field.type, f"{prefix}{field.name}.")
    return paths


FIELDS = field_paths(inspect.type_info(FleetFile))


class Decoder:
    """A value that is absent or wrong decodes as None. Without an expander, text and paths are taken as they are."""

    def __init__(self, expander: Expander | None) -> None:
        self._expander = expander
        self.folder = expander.folder if expander else None

    def field(self, section: type, field: inspect.Field, node: Node, spot: Spot) -> Any:
        spot.hidden |= is_secret(section, field.name)
        value = self._value(section, field.name, field.type, node, spot)
        if value is None and field.required and not spot.broken:
            spot.report("needs a value")
        return value

    def _value(self, section: type, name: str, kind: inspect.Type, node: Node, spot: Spot) -> Any:
        kinds = choices(kind)
        try:
            if isinstance(kinds[0], inspect.StructType) and kinds[0].cls is NamedPin:
                return read_pin(node)
            if isinstance(node, Scalar):
                return self._from_scalar(section, name, kinds, node, spot)
            if isinstance(node, Members) and isinstance(kinds[0], inspect.StructType):
                return self.section(kinds[0], node, spot)
            if isinstance(node, Members) and isinstance(kinds[0], inspect.DictType):
                return self._mapping(section, name, kinds[0].value_type, node, spot)
            if isinstance(node, Items) and isinstance(kinds[0], inspect.VarTupleType):
                return self._entries(section, name, kinds[0].item_type, node.items, spot)
            found = "a list" if isinstance(node, Items) else "a mapping"
            hint = "; put quotes around it, or remove the space after its colon" if name == "sources" else ""
            spot.report(f"must be {expected(kinds[0])}, not {found}{hint}")
        except (SetupError, RequestError) as error:
            spot.report(str(error)[:500])
        return None

    def _from_scalar(self, section: type, name: str, kinds: list[inspect.Type], node: Scalar, spot: Spot) -> Any:
        text = node.text
        _refuse_curly_quotes(node, text)
        if self._expander and "${" in text and name not in VERBATIM and not isinstance(node, _Expanded):
            spot.hidden = True
            text = self._expander.expand(text)
        is_number = text_to_number(text) is not None
        kind = kinds[0] if is_number else kinds[-1]  # a port is a number or a name
        if isinstance(kind, inspect.StructType) and kind.cls in SWITCHES and not is_number:  # `local: 1` is a count
            switch = True if node.bare and not node.text else text_to_bool(text)
            if switch is not None:
                return kind.cls() if switch else None
        if node.null or not text.strip():
            return None
        if isinstance(kind, inspect.StructType):
            return self.section(kind, _spelled_out(kind, text, node.line), spot)
        if isinstance(kind, inspect.VarTupleType):
            if isinstance(kind.item_type, inspect.StructType):
                raise SetupError(f"must be {expected(kind)}")
            parts: list[Node] = []
            for part in split_list(name, text):
                _refuse_curly_quotes(node, part)
                parts.append(_Expanded(node.line, part, False))
            return self._entries(section, name, kind.item_type, parts, spot)
        value = read_scalar(text if name in VERBATIM else text.strip(), kind, spot)
        return refine(section, name, value, spot, self.folder) if isinstance(value, str) else value

    def _entries(self, section: type, name: str, kind: inspect.Type, nodes: list[Node], spot: Spot) -> tuple[Any, ...]:
        entries: list[Any] = []
        for index, node in enumerate(nodes):
            child = spot.child(index, node.line)
            entry = self._value(section, name, kind, node, child)
            if entry is not None:
                spot.children[len(entries)] = child
                entries.append(entry)
            elif not child.broken and not child.hidden:  # `${EXTRA:-}` is an entry that may be left out
                child.report("this entry is empty")
            spot.broken |= child.broken
        return tuple(entries)

    def _mapping(self, section: type, name: str, kind: inspect.Type, node: Members, spot: Spot) -> dict[str, Any]:
        values = {}
        for key, member in node.values.items():
            child = spot.children[key] = spot.child(key, node.key_lines[key])
            value = self._value(section, name, kind, member, child)
            if value is not None:
                values[key] = value
            elif not child.broken:
                child.report("needs a value")
        return values

    def section(self, kind: inspect.StructType, node: Members, spot: Spot) -> Any:
        fields = {field.name: field for field in kind.fields}
        values: dict[str, Any] = {}
        for key, member in node.values.items():
            line = node.key_lines[key]
            if key in fields:
                child = spot.children[key] = spot.child(key, line)
                if (value := self.field(kind.cls, fields[key], member, child)) is not None:
                    values[key] = value
                spot.broken |= child.broken
            elif not (kind.cls is FleetFile and key.startswith("x-")):
                _report_unknown(kind, key, member, Spot(spot.findings, spot.label, line))
                spot.broken = True
                if (near := nearest(key, fields)) and near not in node.values:  # nor is it missing, then
                    spot.children[near] = spot.child(near, line)
                    spot.children[near].broken = True
        for name, field in fields.items():
            if field.required and name not in values:
                if name not in spot.children:
                    spot.report(f"the key {name!r} is missing")
                    spot.children[name] = spot.child(name, spot.line)
                    spot.children[name].broken = True
                values[name] = () if isinstance(field.type, inspect.VarTupleType) else ""
        return kind.cls(**values)


def _refuse_curly_quotes(node: Scalar, text: str) -> None:
    if node.bare and in_curly_quotes(text):
        raise SetupError(CURLY_QUOTES_HINT)


def _spelled_out(kind: inspect.StructType, text: str, line: int) -> Members:
    names = SHORTHANDS.get(kind.cls, ())
    parts = text.rsplit(":", len(names) - 1)
    if len(parts) != len(names):
        shorthand = "true, or " if kind.cls in SWITCHES else ":".join(names).upper() + ", or " if names else ""
        raise SetupError(f"must be {shorthand}{expected(kind)}")
    values: dict[str, Node] = {name: _Expanded(line, part, False) for name, part in zip(names, parts, strict=True)}
    return Members(line, values, dict.fromkeys(names, line))


def _report_unknown(kind: inspect.StructType, key: str, value: Node, spot: Spot) -> None:
    names = [field.name for field in kind.fields]
    # `{api_key:abc}` and `{api_key: a,bc}` each make a key out of a secret.
    if not re.fullmatch(r"[\w -]{1,60}", key) or (
        isinstance(value, Scalar) and value.null and any(is_secret(kind.cls, name) for name in names)
    ):
        message = "unknown key (look for a missing space after a colon, a comma outside quotes, or a stray character)"
    else:
        message = f"unknown key {key!r}"
    homes = [path.rpartition(".")[0] for path, (cls, field) in FIELDS.items() if field.name == key]
    if homes and f"{key}s" not in names:
        places = " or ".join(f"under `{home}`" if home else "at the top level" for home in homes[:3])
        spot.report(f"{message}; it belongs {places}")
    elif near := nearest(key, names):
        spot.report(f"{message}; did you mean {near!r}?")
    else:
        spot.report(f"{message}; the keys here are {', '.join(names)}")
