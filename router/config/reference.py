"""Prints docs/configuration.md from the declared fields. `make reference` runs it."""

from collections.abc import Iterable, Iterator

from msgspec import inspect

from .declaration import Field, alternatives, fields_of, members_of, with_members
from .fleet_file import FILE_KEYS, FILE_VERSION
from .router_settings import FILE_SECTIONS, SETTINGS
from .schema import FleetSpec
from .setting_flags import flags_of

INTRODUCTION = f"""\
# Configuration

<!-- Written by `make reference` from the fields in router/config. Change those, and not this page. -->

Every setting of `warmroute router` and `warmroute up`, and every key of [the fleet file](rollouts.md#the-fleet-file),
which starts with `version: {FILE_VERSION}`. The workers' and the other commands' flags are under
[commands](api.md#commands).

## Router settings

These belong to one router, and `warmroute apply` does not carry them. A flag wins over its variable, that over the
file, and the file over the default. A flag's variable is `WARMROUTE_<FLAG>`, such as `WARMROUTE_REDIS_URL`, and
separates several values by commas. Names that end in `_s` or `-s` are seconds.

| Note | Means |
|---|---|
| restart | A change in the file takes effect at the next start. Any other key does so as soon as the file is saved |
| not empty | An empty value, as from an empty Secret, is an error, since it would open a port or join two fleets |
| not `up` | `warmroute up` does not take the flag or read its variable. It does read the key, if there is one |"""

FLEET_INTRODUCTION = """\
## The fleet

These keys have no flags. Routers share them through Redis, and [roll out](rollouts.md) a change step by step."""

# A bound this high only keeps a number from overflowing, and would tell a reader nothing.
UNSHOWN_BOUND = 1e6


def reference_page() -> str:
    return "\n\n".join([INTRODUCTION, *_router_settings(), FLEET_INTRODUCTION, *_fleet_spec()]) + "\n"


def _router_settings() -> Iterator[str]:
    by_section: dict[str, list[Field]] = {name: [] for name in ("", *FILE_SECTIONS)}
    for field in SETTINGS.values():
        section = (field.setting.key or "").rpartition(".")[0]
        by_section[section].append(field)
    for section, fields in by_section.items():
        if section:
            yield f"### `{section}`"
            yield _sentence(FILE_SECTIONS[section].text)
        else:
            yield "### General"
        yield _table(["Flag", "Key", "Takes", "Default", "Meaning", "Notes"], map(_setting_row, fields))
        for field in fields:
            if members_of(field):
                yield _keys_table(str(field.setting.key), with_members(members_of(field)))


def _fleet_spec() -> Iterator[str]:
    """A table for each top-level key, and one for each list or section directly beneath it."""
    for name, top in fields_of(FleetSpec).items():
        yield from _heading(name)
        yield _keys_table(name, members_of(top))
        for member in members_of(top).values():
            if members_of(member):
                path = f"{name}.{member.name}"
                yield from _heading(path)
                yield _keys_table(path, with_members(members_of(member)))


def _heading(path: str) -> list[str]:
    return [f"### `{path}`", _sentence(FILE_KEYS[path].setting.text)]


def _setting_row(field: Field) -> list[str]:
    setting = field.setting
    flags = ", ".join(f"`{flag}`" for flag in flags_of(setting))
    key = f"`{setting.key}`" if setting.key else ""
    meaning = setting.text
    if setting.off_flag:
        meaning += f". `{setting.off_flag}` turns this off"
    notes = {"restart": setting.needs_restart, "not empty": setting.guard, "not `up`": setting.router_only}
    applying = ", ".join(note for note, applies in notes.items() if applies)
    return [flags, key, _takes(field), _default(field), meaning, applying]


def _keys_table(parent: str, fields: dict[str, Field]) -> str:
    rows = ([f"`{path}`", _takes(field), _default(field), field.setting.text] for path, field in fields.items())
    return _table([f"Key under `{parent}`", "Takes", "Default", "Meaning"], rows)


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (headings, *rows)]
    lines.insert(1, "|" + "---|" * len(headings))
    return "\n".join(lines)


def _sentence(text: str) -> str:
    start = 1 if text.startswith("[") else 0
    return f"{text[:start]}{text[start].upper()}{text[start + 1 :]}."


def _takes(field: Field) -> str:
    if field.choices:
        return ", ".join(f"`{value}`" for value in field.choices)
    return ", or ".join(map(_type_text, alternatives(field.type)))


def _type_text(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        return _range_text(kind)
    if isinstance(kind, inspect.BoolType):
        return "true, false"
    if isinstance(kind, inspect.CollectionType):
        return "a list"
    if isinstance(kind, inspect.StructType | inspect.DictType):
        return "a mapping"
    return "text"


def _range_text(kind: inspect.IntType | inspect.FloatType) -> str:
    text = "an integer" if isinstance(kind, inspect.IntType) else "a number"
    if kind.ge is not None:
        text += f" from {kind.ge:g}"
    if kind.gt is not None:
        text += f" above {kind.gt:g}"
    if kind.le is not None and kind.le < UNSHOWN_BOUND:
        text += f" to {kind.le:g}"
    return text


def _default(field: Field) -> str:
    if field.setting.default_text:
        return field.setting.default_text
    if field.required:
        return "required"
    return _value_text(field.default)


def _value_text(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float):
        return f"{value:g}"
    if not value:
        return "none"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_value_text, value))}]"
    return value if isinstance(value, str) else ""  # a section's defaults are those of its keys


if __name__ == "__main__":
    print(reference_page(), end="")
