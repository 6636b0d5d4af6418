"""How a setting is declared, and how the declarations are read back.

A setting is one field of a struct. The field gives its type, bounds and default, and `Setting` gives the rest:

    admin_port: Annotated[ListenPort, Setting("the admin port", flag="--admin-port", key="listen.admin_port")] = 29000
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from msgspec import NODEFAULT, Meta, Struct, inspect, structs

Name = Annotated[str, Meta(min_length=1, max_length=200)]
Port = Annotated[int, Meta(ge=1, le=65535)]
ListenPort = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Timeout = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=1 << 40)]
Limit = Annotated[int, Meta(ge=1)]


class Section(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A mapping in the fleet file.

    Its JSON has the fields in their order and leaves out those at their defaults. Routers compare digests of that
    JSON, so to rename or move a field, or to change its default, breaks a fleet of mixed versions.
    """


class Format(Enum):
    """What a text value is. formats.py checks and normalizes the fleet file's values accordingly."""

    TEXT = auto()
    TOKEN = auto()  # a key or a bearer token
    FILE = auto()
    MODEL_SOURCE = auto()  # a folder if there is one of that name, and otherwise a hub name
    TEMPLATE = auto()  # a file if there is one of that name, and otherwise Jinja text, in which `${` means nothing
    SHELL_WORD = auto()
    SERVER_URL = auto()
    REDIS_URL = auto()
    HOST_NAME = auto()
    KUBERNETES_NAME = auto()
    FLEET_NAME = auto()
    POLICY = auto()
    SESSION_SOURCE = auto()
    ORIGIN = auto()
    ROUTE_PATH = auto()


@dataclass(frozen=True, eq=False)
class Setting:
    """What a field's type and default do not say."""

    text: str  # the description, in Markdown; links start from docs/
    default_text: str | None = None  # shown in place of the default, such as "64 MiB" or "the model's"
    format: Format = Format.TEXT

    # For a field of `RouterSettings`. In `FleetSpec`, a field's name is its key.
    key: str | None = None  # in the fleet file, such as "listen.port"
    flag: str | None = None  # "--admin-port" also reads WARMROUTE_ADMIN_PORT
    metavar: str | None = None
    off_flag: str | None = None  # the switch that sets a boolean to false
    off_text: str | None = None  # the help for `off_flag`, where "do not" before `text` would mislead
    router_only: bool = False  # `warmroute up` does not take the flag
    guard: bool = False  # it keeps something closed or apart, so an empty value, as from an empty Secret, is an error
    needs_restart: bool = False  # a reload of the fleet file cannot change it

    # For a field that is a section.
    short_form: tuple[str, ...] = ()  # the fields that one scalar gives: ("name", "port") for `dns: NAME:PORT`
    switch: bool = False  # `true`, or the key alone, gives the section with its defaults
    members: Mapping[str, "Setting"] | None = None  # describes the fields of a struct that the worker package declares

    @property
    def secret(self) -> bool:
        """Whether errors must leave the value out."""
        return self.format in (Format.TOKEN, Format.REDIS_URL)


@dataclass(frozen=True, eq=False)
class Field:
    """A declared field, as read from its struct."""

    name: str
    annotation: Any  # with its bounds, and without its `Setting`
    type: inspect.Type
    default: Any
    setting: Setting

    @property
    def required(self) -> bool:
        return self.default is NODEFAULT

    @property
    def choices(self) -> tuple[str, ...]:
        """The values of a `Literal`, in their declared order. Any other type has none."""
        for hint in (self.annotation, *get_args(self.annotation)):
            if get_origin(hint) is Literal:
                return get_args(hint)
        return ()


@cache
def fields_of(struct: type[Struct]) -> dict[str, Field]:
    """Those that have a `Setting`, by name."""
    hints = get_type_hints(struct, include_extras=True)
    fields = {}
    for info in structs.fields(struct):
        annotation, setting = _split(hints[info.name])
        if setting is not None:
            fields[info.name] = _field(info, annotation, setting)
    return fields


def members_of(field: Field) -> dict[str, Field]:
    """The fields of a section, or of each entry in a list of sections. Any other field has none."""
    kind = alternatives(field.type)[0]
    if isinstance(kind, inspect.VarTupleType):
        kind = kind.item_type
    if not isinstance(kind, inspect.StructType):
        return {}
    described = field.setting.members
    if described is None:
        return fields_of(kind.cls)
    return {info.name: _field(info, info.type, described[info.name]) for info in structs.fields(kind.cls)}


def with_members(fields: Mapping[str, Field], prefix: str = "") -> dict[str, Field]:
    """The fields and all that are beneath them, by dotted path, such as `models.pools.weight`."""
    paths = {}
    for name, field in fields.items():
        paths[prefix + name] = field
        paths |= with_members(members_of(field), f"{prefix}{name}.")
    return paths


def alternatives(kind: inspect.Type) -> list[inspect.Type]:
    """The types that a value may have, null aside."""
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return [each for each in kinds if not isinstance(each, inspect.NoneType)]


def plain_text(markdown: str) -> str:
    """A description without links or backticks, for `--help` and for editors."""
    return re.sub(r"\[([^]]+)\]\([^)]*\)", r"\1", markdown).replace("`", "")


def _split(hint: Any) -> tuple[Any, Setting | None]:
    """Separates a type hint from its `Setting`, which comes last."""
    *bounds, setting = getattr(hint, "__metadata__", [None])
    if not isinstance(setting, Setting):
        return hint, None
    if bounds:
        return Annotated[hint.__origin__, *bounds], setting
    return hint.__origin__, setting


def _field(info: structs.FieldInfo, annotation: Any, setting: Setting) -> Field:
    default = info.default if info.default_factory is NODEFAULT else info.default_factory()
    return Field(info.name, annotation, inspect.type_info(annotation), default, setting)
