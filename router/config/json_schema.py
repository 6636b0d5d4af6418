"""The fleet file's JSON Schema, for editors: the declared fields, with the short forms that the decoder takes."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import inspect

from worker.protocol.pins import NamedPin

from .declaration import Field, Format, alternatives, fields_of, members_of, plain_text
from .fleet_file import FILE_VERSION, SETTINGS_BY_KEY, FleetFile
from .policy_names import OUR_POLICIES

Schema = dict[str, Any]

_REFERENCE = {"$ref": "#/definitions/reference"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def json_schema() -> Schema:
    fields = fields_of(FleetFile)
    schema = _section(FleetFile, fields)
    schema["properties"]["version"] = {"description": _description(fields["version"]), "const": FILE_VERSION}
    reference = {"description": "${NAME}, ${NAME:-default} or ${file:PATH}", "type": "string", "pattern": r"\$\{.+\}"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "warmroute fleet file",
        **schema,
        "patternProperties": {"^x-": {"description": "Ignored: a place for anchors."}},
        "definitions": {"reference": reference},
    }


def _section(struct: type, fields: Mapping[str, Field]) -> Schema:
    properties = {}
    for name, field in fields.items():
        if struct is NamedPin:  # nothing is expanded in a pin, so its fields are just what their types say
            value = msgspec.json.schema(NamedPin)["$defs"]["NamedPin"]["properties"][name]
        else:
            value = _value(field.type, field)
        properties[name] = {"description": _description(field)} | value | _default(field)
    section = {"type": "object", "properties": properties, "additionalProperties": False}
    required = [name for name, field in fields.items() if field.required]
    if required:
        section["required"] = required
    return section


def _description(field: Field) -> str:
    text = plain_text(field.setting.text)
    text = f"{text[0].upper()}{text[1:]}."
    if field.setting.default_text:
        text += f" Default: {plain_text(field.setting.default_text)}."
    return text


def _default(field: Field) -> Schema:
    default = SETTINGS_BY_KEY[field.setting.key].default if field.setting.key else field.default
    if not isinstance(default, str | int | float | tuple) or default in ("", ()):
        return {}
    return {"default": list(default) if isinstance(default, tuple) else default}


def _value(kind: inspect.Type, field: Field) -> Schema:
    if field.setting.format is Format.POLICY:  # the enum lets an editor complete our policies' names
        return {"anyOf": [{"enum": list(OUR_POLICIES)}, _REFERENCE, {"type": "string"}]}
    forms = [form for alternative in alternatives(kind) for form in _forms(alternative, field)]
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _forms(kind: inspect.Type, field: Field) -> list[Schema]:
    """Each way in which a value of this type may be written."""
    if isinstance(kind, inspect.StructType):
        return _section_forms(kind, field)
    if isinstance(kind, inspect.VarTupleType):
        entries = {"type": "array", "items": _value(kind.item_type, field)}
        if isinstance(kind.item_type, inspect.StructType):
            return [entries]
        return [entries, {"type": ["string", "number"]}]
    if isinstance(kind, inspect.DictType):
        return [{"type": "object", "additionalProperties": _value(kind.value_type, field)}]
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        bounds = {word: getattr(kind, name) for name, word in _BOUNDS.items() if getattr(kind, name) is not None}
        return [{"type": "integer" if isinstance(kind, inspect.IntType) else "number", **bounds}, _REFERENCE]
    if isinstance(kind, inspect.LiteralType):
        return [{"enum": list(kind.values)}, _REFERENCE]
    if isinstance(kind, inspect.BoolType):
        return [{"type": "boolean"}, _REFERENCE]
    return [{"type": ["string", "number"]}]  # an editor takes the name `1.10` for a number


def _section_forms(kind: inspect.StructType, field: Field) -> list[Schema]:
    members = members_of(field)
    forms = [_section(kind.cls, members)]
    short_form = field.setting.short_form
    if len(short_form) == 1:
        member = members[short_form[0]]
        forms += _forms(member.type, member)
    elif short_form:
        forms.append({"type": "string", "pattern": r":|\$\{"})
    if field.setting.switch:
        forms.append({"type": ["boolean", "null"]})
    return forms
