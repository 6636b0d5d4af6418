"""The file that carries one rank's map across a restart of the sidecar. `docs/api.md` gives its format."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct
from xxhash import xxh3_64, xxh3_64_hexdigest

from ..protocol.errors import SetupError
from .churn import ChurnCounts
from .engine_report import Process
from .mirror import Mirror, MirrorRules, SavedMirror
from .sequence import Position
from .settings import SidecarSettings

STATE_VERSION = 1

_LABEL = b"warmroute-sidecar-state "
_FIRST_LINE = _LABEL + f"{STATE_VERSION} {sys.byteorder}\n".encode()
_LENGTH_BYTES = 4
_CHECKSUM_BYTES = 8
_BUFFER_BYTES = 1 << 18


class StateError(Exception):
    """A state file that cannot be used."""


class Header(Struct):
    """The file's first record, in JSON. Its field names, and those of its parts, are the stored format."""

    position: Position
    process: Process
    adapters: dict[str, str | None]
    churn: ChurnCounts
    mirror: SavedMirror


def state_folder(chosen: Path | None) -> Path:
    """The default is private to the user, since others can write to the temporary folder."""
    folder = chosen.expanduser() if chosen else Path(tempfile.gettempdir()) / f"warmroute-sidecar-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if not chosen and not (stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()):
            raise SetupError(f"{folder} is not this user's own folder: remove it, or give --state-dir")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"cannot write to {folder} ({error.strerror}): give a writable --state-dir") from None
    return folder


def state_path(folder: Path, settings: SidecarSettings, rank: int) -> Path:
    identity = f"{settings.engine.name} {settings.engine_url} {settings.events}"
    engine = xxh3_64_hexdigest(identity.encode(errors="replace"))
    return folder / f"{engine}-{rank}.state"


def write_state(path: Path, header: Header, records: list[bytes]) -> None:
    draft = path.with_suffix(".draft")
    checksum = xxh3_64()
    try:
        draft.unlink(missing_ok=True)  # one that someone else has put there would keep its owner and its mode
        with open(draft, "xb", _BUFFER_BYTES, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_FIRST_LINE)
            for record in chain([msgspec.json.encode(header)], records):
                for part in (len(record).to_bytes(_LENGTH_BYTES, "little"), record):
                    file.write(part)
                    checksum.update(part)
            file.write(checksum.digest())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def read_state(path: Path, rules: MirrorRules) -> tuple[Header, Mirror] | None:
    """None if there is no file."""
    try:
        with path.open("rb", _BUFFER_BYTES) as file:
            records = _records(file, _checked_end(file))
            header = msgspec.json.decode(next(records), type=Header)
            return header, Mirror.restore(rules, header.mirror, records)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StateError(error.strerror) from None
    except (ValueError, StopIteration) as error:
        raise StateError(str(error) or "it is incomplete") from None


def _checked_end(file: BinaryIO) -> int:
    """Where the records end. Leaves the file where they start."""
    line = file.readline(100)
    if line != _FIRST_LINE:
        if not line.startswith(_LABEL):
            raise StateError("it is not a state file")
        found = line.removeprefix(_LABEL).decode(errors="replace").strip()
        raise StateError(f"it has format {found!r}; this release reads version {STATE_VERSION}")
    end = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
    checksum = xxh3_64()
    while part := file.read(max(0, min(_BUFFER_BYTES, end - file.tell()))):
        checksum.update(part)
    if file.read() != checksum.digest():
        raise StateError("it is damaged")
    file.seek(len(line))
    return end


def _records(file: BinaryIO, end: int) -> Iterator[bytes]:
    while file.tell() < end:
        yield file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little"))
