"""Fills the declared structs from a YAML tree, and goes on after each mistake so that all are reported."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import inspect

from worker.files.text_values import text_to_bool, text_to_number
from worker.files.yaml_pins import read_pin
from worker.files.yaml_tree import CURLY_QUOTES_HINT, Items, Members, Node, Scalar, in_curly_quotes
from worker.protocol.errors import RequestError, SetupError
from worker.protocol.pins import NamedPin

from .declaration import Field, Format, Setting, alternatives, fields_of
from .expansion import Expander
from .fleet_file import FILE_KEYS, FleetFile
from .formats import normalize, split_list
from .problems import Location, nearest
from .scalars import expected, read_scalar


@dataclass(slots=True)
class _Expanded(Scalar):
    """Text that is final: what a variable held is never expanded again."""


class Decoder:
    """A value that is absent or wrong decodes as None. Without an expander, text and paths are taken as they are."""

    def __init__(self, expander: Expander | None) -> None:
        self._expander = expander
        self._folder = expander.folder if expander else None

    def field(self, field: Field, node: Node, where: Location) -> Any:
        where.redacted |= field.setting.secret
        value = self._value(field.setting, field.type, node, where)
        if value is None and field.required and not where.invalid:
            where.report("needs a value")
        return value

    def section(self, struct: Any, node: Members, where: Location) -> Any:
        fields = fields_of(struct)
        values: dict[str, Any] = {}
        for key, member in node.values.items():
            if key in fields:
                child = where.children[key] = where.child(key, node.key_lines[key])
                value = self.field(fields[key], member, child)
                if value is not None:
                    values[key] = value
                where.invalid |= child.invalid
            elif not (struct is FleetFile and key.startswith("x-")):
                _report_unknown(fields, key, node, where)
        for name, field in fields.items():
            if field.required and name not in values:
                if name not in where.children:
                    where.report(f"the key {name!r} is missing")
                    _mark_reported(where, name, where.line)
                values[name] = () if isinstance(field.type, inspect.VarTupleType) else ""
        return struct(**values)

    def _value(self, setting: Setting, declared: inspect.Type, node: Node, where: Location) -> Any:
        kinds = alternatives(declared)
        kind = kinds[0]
        try:
            if isinstance(kind, inspect.StructType) and kind.cls is NamedPin:
                return read_pin(node)
            if isinstance(node, Scalar):
                return self._from_scalar(setting, kinds, node, where)
            if isinstance(node, Members) and isinstance(kind, inspect.StructType):
                return self.section(kind.cls, node, where)
            if isinstance(node, Members) and isinstance(kind, inspect.DictType):
                return self._mapping(setting, kind.value_type, node, where)
            if isinstance(node, Items) and isinstance(kind, inspect.VarTupleType):
                return self._entries(setting, kind.item_type, node.items, where)
            message = f"must be {expected(kind)}, not {'a list' if isinstance(node, Items) else 'a mapping'}"
            if setting.format is Format.SESSION_SOURCE:  # YAML reads `header: x` as a mapping
                message += "; put quotes around it, or remove the space after its colon"
            where.report(message)
        except (SetupError, RequestError) as error:
            where.report(str(error)[:500])
        return None

    def _from_scalar(self, setting: Setting, kinds: list[inspect.Type], node: Scalar, where: Location) -> Any:
        text = node.text
        verbatim = setting.format is Format.TEMPLATE
        _refuse_curly_quotes(node, text)
        if self._expander and "${" in text and not verbatim and not isinstance(node, _Expanded):
            where.redacted = True
            text = self._expander.expand(text)
        is_number = text_to_number(text) is not None
        kind = kinds[0] if is_number else kinds[-1]  # a Kubernetes port is a number or a name
        if setting.switch and isinstance(kind, inspect.StructType) and not is_number:  # `local: 1` is a count
            switch = True if node.bare and not node.text else text_to_bool(text)
            if switch is not None:
                return kind.cls() if switch else None
        if node.null or not text.strip():
            return None
        if isinstance(kind, inspect.StructType):
            return self.section(kind.cls, _long_form(setting, kind, text, node.line), where)
        if isinstance(kind, inspect.VarTupleType):
            return self._entries(setting, kind.item_type, _split_entries(setting, kind, text, node), where)
        value = read_scalar(text if verbatim else text.strip(), kind, where)
        if isinstance(value, str):
            return normalize(setting.format, value, where, self._folder)
        return value

    def _entries(self, setting: Setting, kind: inspect.Type, nodes: list[Node], where: Location) -> tuple[Any, ...]:
        entries: list[Any] = []
        for index, node in enumerate(nodes):
            child = where.child(index, node.line)
            entry = self._value(setting, kind, node, child)
            if entry is not None:
                where.children[len(entries)] = child
                entries.append(entry)
            elif not child.invalid and not child.redacted:  # `${EXTRA:-}` is an entry that may be left out
                child.report("this entry is empty")
            where.invalid |= child.invalid
        return tuple(entries)

    def _mapping(self, setting: Setting, kind: inspect.Type, node: Members, where: Location) -> dict[str, Any]:
        values = {}
        for key, member in node.values.items():
            child = where.children[key] = where.child(key, node.key_lines[key])
            value = self._value(setting, kind, member, child)
            if value is not None:
                values[key] = value
            elif not child.invalid:
                child.report("needs a value")
        return values


def _refuse_curly_quotes(node: Scalar, text: str) -> None:
    if node.bare and in_curly_quotes(text):
        raise SetupError(CURLY_QUOTES_HINT)


def _split_entries(setting: Setting, kind: inspect.VarTupleType, text: str, node: Scalar) -> list[Node]:
    """For a list that was written as one string."""
    if isinstance(kind.item_type, inspect.StructType):
        raise SetupError(f"must be {expected(kind)}")
    entries: list[Node] = []
    for part in split_list(setting.format, text):
        _refuse_curly_quotes(node, part)
        entries.append(_Expanded(node.line, part, False))
    return entries


def _long_form(setting: Setting, kind: inspect.StructType, text: str, line: int) -> Members:
    """For a section that was written as a scalar, such as `dns: engines:8000`."""
    names = setting.short_form
    parts = text.rsplit(":", len(names) - 1)
    if len(parts) == len(names):
        values: dict[str, Node] = {name: _Expanded(line, part, False) for name, part in zip(names, parts, strict=True)}
        return Members(line, values, dict.fromkeys(names, line))
    if setting.switch:
        raise SetupError(f"must be true, or {expected(kind)}")
    if names:
        raise SetupError(f"must be {':'.join(names).upper()}, or {expected(kind)}")
    raise SetupError(f"must be {expected(kind)}")


def _mark_reported(where: Location, key: str, line: int) -> None:
    """Keeps later checks from reporting the same mistake about `key` again."""
    where.children[key] = where.child(key, line)
    where.children[key].invalid = True


def _report_unknown(fields: Mapping[str, Field], key: str, section: Members, where: Location) -> None:
    line = section.key_lines[key]
    if _may_be_a_secret(fields, key, section.values[key]):
        message = "unknown key (look for a missing space after a colon, a comma outside quotes, or a stray character)"
    else:
        message = f"unknown key {key!r}"
    near = nearest(key, fields)
    parents = [path.rpartition(".")[0] for path, field in FILE_KEYS.items() if field.name == key]
    if parents and f"{key}s" not in fields:
        places = " or ".join(f"under `{parent}`" if parent else "at the top level" for parent in parents[:3])
        advice = f"it belongs {places}"
    elif near:
        advice = f"did you mean {near!r}?"
    else:
        advice = f"the keys here are {', '.join(fields)}"
    Location(where.diagnostics, where.label, line).report(f"{message}; {advice}")
    where.invalid = True
    if near and near not in section.values:  # the key that was meant is not also reported as missing
        _mark_reported(where, near, line)


def _may_be_a_secret(fields: Mapping[str, Field], key: str, value: Node) -> bool:
    """The typos `{api_key:abc}` and `{api_key: a,bc}` each make a key out of a secret."""
    if not re.fullmatch(r"[\w -]{1,60}", key):
        return True
    has_no_value = isinstance(value, Scalar) and value.null
    return has_no_value and any(field.setting.secret for field in fields.values())
