"""The fleet file's JSON Schema, for editors: the structs, with the shorthands that the reader takes."""

from typing import Any

import msgspec
from msgspec import inspect

from worker.protocol.pins import NamedPin

from .decoder import choices
from .descriptions import DESCRIPTIONS
from .policy_names import OUR_POLICIES
from .schema import FILE_VERSION, FleetFile
from .spellings import SHORTHANDS, SWITCHES

Schema = dict[str, Any]

_REFERENCE = {"$ref": "#/definitions/reference"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def json_schema() -> Schema:
    kind = inspect.type_info(FleetFile)
    assert isinstance(kind, inspect.StructType)
    schema = _section(kind, "")
    schema["properties"]["version"] = {"description": DESCRIPTIONS["version"], "const": FILE_VERSION}
    reference = {"description": "${NAME}, ${NAME:-default} or ${file:PATH}", "type": "string", "pattern": r"\$\{.+\}"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "warmroute fleet file",
        **schema,
        "patternProperties": {"^x-": {"description": "Ignored: a place for anchors."}},
        "definitions": {"reference": reference},
    }


def _section(kind: inspect.StructType, prefix: str) -> Schema:
    # Nothing is expanded in a pin, so its fields are just what their types say.
    exact = msgspec.json.schema(NamedPin)["$defs"]["NamedPin"]["properties"] if kind.cls is NamedPin else {}
    properties = {}
    for field in kind.fields:
        path = prefix + field.name
        schema = dict(exact.get(field.name) or _value(field.type, path))
        if isinstance(field.default, str | int | float | tuple) and field.default not in ("", ()):
            schema["default"] = list(field.default) if isinstance(field.default, tuple) else field.default
        properties[field.name] = ({"description": DESCRIPTIONS[path]} if path in DESCRIPTIONS else {}) | schema
    required = [field.name for field in kind.fields if field.required]
    section = {"type": "object", "properties": properties, "additionalProperties": False}
    return section | ({"required": required} if required else {})


def _value(kind: inspect.Type, path: str) -> Schema:
    if path == "models.policy":
        return {"anyOf": [{"enum": list(OUR_POLICIES)}, _REFERENCE, {"type": "string"}]}
    forms = [form for choice in choices(kind) for form in _forms(choice, path)]
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _forms(kind: inspect.Type, path: str) -> list[Schema]:
    if isinstance(kind, inspect.StructType):
        forms = [_section(kind, path + ".")]
        if names := SHORTHANDS.get(kind.cls):
            [first] = [field.type for field in kind.fields if field.name == names[0]]
            forms += _forms(first, path) if len(names) == 1 else [{"type": "string", "pattern": r":|\$\{"}]
        return forms + ([{"type": ["boolean", "null"]}] if kind.cls in SWITCHES else [])
    if isinstance(kind, inspect.VarTupleType):
        entries = {"type": "array", "items": _value(kind.item_type, path)}
        return (
            [entries] if isinstance(kind.item_type, inspect.StructType) else [entries, {"type": ["string", "number"]}]
        )
    if isinstance(kind, inspect.DictType):
        return [{"type": "object", "additionalProperties": _value(kind.value_type, path)}]
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        bounds = {word: getattr(kind, name) for name, word in _BOUNDS.items() if getattr(kind, name) is not None}
        return [{"type": "integer" if isinstance(kind, inspect.IntType) else "number", **bounds}, _REFERENCE]
    if isinstance(kind, inspect.LiteralType):
        return [{"enum": list(kind.values)}, _REFERENCE]
    if isinstance(kind, inspect.BoolType):
        return [{"type": "boolean"}, _REFERENCE]
    return [{"type": ["string", "number"]}]  # an editor takes the name `1.10` for a number
