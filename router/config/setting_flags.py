"""Makes flags, and so variables, from the fields of `RouterSettings`."""

import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import NODEFAULT, inspect

from .declaration import Field, Format, Setting, alternatives, plain_text
from .flag_parser import Parser
from .flag_types import checked, fleet_name, keyword, number, number_above, secret, whole
from .policy_names import spelled
from .router_settings import SETTINGS
from .web_addresses import origin, route_path


def add_router_flags(parser: Parser, *, for_up: bool = False) -> None:
    for field in _fields(for_up):
        _add_flags(parser, field, field.default)


def add_shared_flag(parser: Parser, attribute: str, default: object = NODEFAULT) -> None:
    """Gives a worker or a sidecar the flag of one of the router's settings, such as `redis_url`."""
    field = SETTINGS[attribute]
    _add_flags(parser, field, field.default if default is NODEFAULT else default)


def given_flags(args: Namespace, *, for_up: bool = False) -> dict[str, Any]:
    """The settings that flags or variables gave, by names such as `no_warming`."""
    names = {argument_name(flag) for field in _fields(for_up) for flag in flags_of(field.setting)}
    return {name: getattr(args, name) for name in names & args.given}


def flags_of(setting: Setting) -> list[str]:
    return [flag for flag in (setting.flag, setting.off_flag) if flag]


def argument_name(flag: str) -> str:
    """`queue_size` for `--queue-size`."""
    return flag.removeprefix("--").replace("-", "_")


def _fields(for_up: bool) -> list[Field]:
    return [field for field in SETTINGS.values() if not (for_up and field.setting.router_only)]


def _add_flags(parser: Parser, field: Field, default: object) -> None:
    setting = field.setting
    kind = alternatives(field.type)[0]
    if setting.flag and isinstance(kind, inspect.BoolType):
        parser.switch(setting.flag, _help(setting.text))
    elif setting.flag:
        parser.flag(
            setting.flag,
            _help(setting.text),
            default,
            default_text=setting.default_text and _help(setting.default_text),
            many=isinstance(kind, inspect.CollectionType),
            guard=setting.guard,
            type=_converter(setting, kind),
            choices=field.choices or None,
            metavar=_metavar(setting, kind),
        )
    if setting.off_flag:
        parser.switch(setting.off_flag, _help(setting.off_text or f"do not {setting.text}"))


def _help(markdown: str) -> str:
    return plain_text(markdown).replace("%", "%%")  # argparse formats the text with %


def _converter(setting: Setting, kind: inspect.Type) -> Callable[[str], object]:
    if isinstance(kind, inspect.IntType):
        return whole(kind.ge or 0, math.inf if kind.le is None else kind.le)
    if isinstance(kind, inspect.FloatType):
        high = math.inf if kind.le is None else kind.le
        return number(kind.ge or 0, high) if kind.gt is None else number_above(kind.gt, high)
    if isinstance(kind, inspect.LiteralType):
        return keyword
    if isinstance(kind, inspect.CustomType) and kind.cls is Path:
        return Path
    if setting.format is Format.TOKEN and setting.guard:
        return secret
    if setting.format is Format.FLEET_NAME:
        return fleet_name
    if setting.format is Format.POLICY:
        return spelled
    if setting.format is Format.ORIGIN:
        return checked(origin)
    if setting.format is Format.ROUTE_PATH:
        return checked(route_path)
    return str


def _metavar(setting: Setting, kind: inspect.Type) -> str | None:
    if setting.metavar:
        return setting.metavar
    if setting.format is Format.FILE:
        return "FILE"
    if isinstance(kind, inspect.IntType):
        return "N"
    if isinstance(kind, inspect.FloatType):
        return "S" if str(setting.flag).endswith("-s") else "NUMBER"
    return None
