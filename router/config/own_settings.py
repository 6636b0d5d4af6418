"""The parts of a fleet file that each router reads for itself, and that `apply` therefore cannot carry.

They hold secrets, so a command and a router compare them by digests.
"""

import hashlib
from collections.abc import Mapping

import msgspec
from msgspec.structs import asdict

from .schema import FleetFile, Section

ACCESS = "access"
OWN_SECTIONS = tuple(name for name in FleetFile.__struct_fields__ if name not in ("version", "models"))


def setting_digests(file: FleetFile) -> dict[str, str]:
    """Of each setting that the file gives, by its dotted name. `access` counts as one, since what it lacks matters."""
    settings: dict[str, object] = {}
    for name in OWN_SECTIONS:
        section = getattr(file, name)
        if isinstance(section, Section) and name != ACCESS:
            settings |= {f"{name}.{key}": value for key, value in asdict(section).items() if value is not None}
        elif msgspec.to_builtins(section):
            settings[name] = section
    return {name: hashlib.sha256(msgspec.json.encode(value)).hexdigest() for name, value in settings.items()}


def differing(applied: Mapping[str, object], running: Mapping[str, str]) -> list[str]:
    """A file of nothing but models differs in nothing. Any other also speaks for `access` by leaving it out."""
    names = {*applied, ACCESS} if applied else set()
    return sorted(name for name in names if applied.get(name) != running.get(name))
