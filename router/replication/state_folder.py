"""The private folder in which a router keeps its state, and atomic writes into it."""

import contextlib
import errno
import os
import re
import sqlite3
import tempfile
from hashlib import blake2b
from pathlib import Path

from worker.protocol.redis_layout import DEFAULT_FLEET

_OWN_FILE = re.compile(r"(state|stored|trace|usage)[-.].*|lost\+found")


def state_home() -> Path:
    """`$XDG_STATE_HOME/warmroute`. The XDG specification says to ignore a relative path in that variable."""
    named = os.environ.get("XDG_STATE_HOME", "")
    base = named if os.path.isabs(named) else os.path.expanduser("~/.local/state")
    return Path(base, "warmroute")


def default_folder(fleet_file: Path | None, port: int, fleet: str | None) -> Path:
    """Each fleet file has its own state folder. A router without a file has one for its port."""
    name = f"file-{path_digest(fleet_file)}" if fleet_file else f"port-{port}"
    return state_home() / (name if fleet in (None, DEFAULT_FLEET) else f"{name}-{fleet}")


def path_digest(path: Path) -> str:
    """A link to the file is not followed, since a mounted ConfigMap's target changes with each update."""
    return blake2b(os.fsencode(os.path.abspath(path)), digest_size=8).hexdigest()


def make_private(folder: Path) -> None:
    """Raises OSError. A folder that holds other files too, such as /tmp, keeps its mode."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if all(_OWN_FILE.fullmatch(name) for name in os.listdir(folder)):
        with contextlib.suppress(OSError):  # a mounted volume may belong to root
            folder.chmod(0o700)


def open_database(path: Path, schema: str) -> sqlite3.Connection:
    """A SQLite file that only this user can read. Raises OSError or sqlite3.Error."""
    make_private(path.parent)
    if not path.exists():  # closing a file would drop the locks that another connection of this process has on it
        os.close(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    elif path.is_symlink():
        raise OSError(errno.ELOOP, "it is a symbolic link")
    connection = sqlite3.connect(path)
    connection.executescript(schema)
    return connection


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash at any point, the file holds either all that it held before or all of `data`."""
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)  # one that someone else has put there would keep its owner and its mode
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    _sync_folder(path.parent)


def write_once(path: Path, data: bytes) -> bytes:
    """Returns what the file holds: `data`, unless another process has written it first."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{path.name}.") as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
    _sync_folder(path.parent)
    return path.read_bytes()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
