"""The parts of a fleet file that each router reads for itself, and that `apply` therefore cannot carry.

They hold secrets, so a command and a router compare them by digests.
"""

import hashlib
from collections.abc import Mapping

import msgspec

from .fleet_file import SETTINGS_BY_KEY, FleetFile

ACCESS = "access"
OWN_SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in SETTINGS_BY_KEY))


def setting_digests(file: FleetFile) -> dict[str, str]:
    """Of each setting that the file gives, by its key. `access` counts as one, since a key that it lacks matters."""
    keys = [key for key in SETTINGS_BY_KEY if not key.startswith(f"{ACCESS}.")]
    digests = {}
    for key in (*keys, ACCESS):
        encoded = msgspec.json.encode(file.value_at(key))
        if encoded not in (b"null", b"{}"):
            digests[key] = hashlib.sha256(encoded).hexdigest()
    return digests


def differing(applied: Mapping[str, object], running: Mapping[str, str]) -> list[str]:
    """The keys that `applied` would change.

    A file of nothing but models changes none. Any other file that leaves out `access` asks for that to be removed.
    """
    if not applied:
        return []
    return sorted(key for key in {*applied, ACCESS} if applied.get(key) != running.get(key))
