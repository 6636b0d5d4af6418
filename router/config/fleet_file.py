"""The fleet file's shape, version 1: `FleetSpec`, and the keys that the fields of `RouterSettings` name."""

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import defstruct

from .declaration import Section, Setting, fields_of, with_members
from .router_settings import FILE_SECTIONS, SETTINGS
from .schema import FleetSpec, ModelSpec

FILE_VERSION = 1


def _file_struct() -> Any:
    """Every setting's default here is None, which means that the file does not give it."""
    top_level: list[Any] = [("version", Annotated[int, Setting("the version of the file's format")])]
    sections: dict[str, list[Any]] = {name: [] for name in FILE_SECTIONS}
    for field in SETTINGS.values():
        if field.setting.key:
            section, _, name = field.setting.key.rpartition(".")
            keys = sections[section] if section else top_level
            keys.append((name, Annotated[field.annotation | None, field.setting], None))
    for name, keys in sections.items():
        struct = defstruct(f"{name.title()}Section", keys, bases=(Section,), frozen=True)
        top_level.append((name, Annotated[struct, FILE_SECTIONS[name]], struct()))
    for name, field in fields_of(FleetSpec).items():
        top_level.append((name, Annotated[field.annotation, field.setting], field.default))
    return defstruct("FileKeys", top_level, bases=(Section,), frozen=True, kw_only=True)


class FleetFile(_file_struct(), frozen=True):  # type: ignore[misc, call-arg]
    """A decoded fleet file. Its attributes are its keys, as in `file.listen.port`."""

    if TYPE_CHECKING:
        models: tuple[ModelSpec, ...]

    def value_at(self, key: str) -> Any:
        """For a dotted key, such as "listen.port". None if the file does not give it."""
        value: Any = self
        for name in key.split("."):
            value = getattr(value, name)
        return value


# Every key of the file by its dotted path, such as "models.pools.weight".
FILE_KEYS = with_members(fields_of(FleetFile))
# The fields of `RouterSettings` that the file can give, by the same paths. These have the real defaults.
SETTINGS_BY_KEY = {field.setting.key: field for field in SETTINGS.values() if field.setting.key}
