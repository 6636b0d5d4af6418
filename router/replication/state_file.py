"""A router's state file: what it has confirmed to an operator, kept across restarts and an emptied Redis."""

import asyncio
import errno
import fcntl
import logging
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from worker.protocol.errors import RequestError, SetupError
from worker.protocol.pins import NamedPin
from worker.protocol.versioned import decode_versioned

from ..config.access import Proof
from .revisions import State
from .state_folder import make_private, write_atomically

log = logging.getLogger("warmroute.state")

FILE_VERSION = 1
PIN_VERSION = 1
RETRY_S = 5.0


class FleetPin(Struct):
    """A pin as it is stored, in Redis and in the state file."""

    pin: NamedPin
    expires_at: float | None = None  # Unix time
    version: int = PIN_VERSION
    id: str | None = None  # random, and new each time that the name is added. An earlier release gives none

    def has_lapsed(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class SavedPins(Struct, frozen=True):
    """`origin` and `revision` are those of the hash in Redis that the pins were last read from or written to."""

    by_name: dict[str, FleetPin] = {}
    origin: str = ""
    revision: int = 0
    removed: tuple[str, ...] = ()  # the ids of the pins that this router has lately removed


class Saved(Struct, frozen=True, kw_only=True):
    """The content of the state file. Its field names are a released format."""

    version: int = FILE_VERSION
    redis: str | None = None  # the address of the fleet that this router has joined; never with a password
    proof: Proof = Proof.NONE  # the strictest client authentication since the fleet file last allowed open access
    revisions: State = State()
    pins: SavedPins = SavedPins()


class _OnDisk(Saved, frozen=True, kw_only=True):
    """`Saved` with required fields. Without them, any JSON object would decode as an empty state."""

    version: int
    revisions: State
    pins: SavedPins


class StateFile:
    """Reads the state file at the start, and rewrites it atomically on each change.

    Without a folder it keeps everything in memory, for a router that lives only as long as a demo or a test.

    A router holds a lock on its file. A second one that is started from the same fleet file begins with a copy, in a
    file of its own that is named after its port.
    """

    def __init__(self, folder: Path | None = None, port: int = 0) -> None:
        self.folder = folder
        self.saved = Saved()  # what the file should hold
        self.problem: str | None = None  # why the last write failed, if it did
        self._path: Path | None = None
        self._lock: int | None = None
        self._writer = ThreadPoolExecutor(1, "state")  # one thread, so that writes land in order
        self._saving = asyncio.Lock()
        self._stopped = False
        self._failed_s = -math.inf
        if folder:
            self._open(folder, port)

    def release(self) -> None:
        """Leaves the file to the router that takes over while this one drains."""
        self._stopped = True
        self._writer.shutdown()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    async def confirm(self, **parts: Any) -> None:
        """For a change that nothing else keeps. Raises RequestError, with nothing changed, if it cannot be written."""
        async with self._saving:
            wanted = replace(self.saved, **parts)
            if not await self._write(wanted):
                message = f"this change would be lost at a restart, since {self.problem}"
                raise RequestError(f"{message}; give --state-dir or --redis-url", status=503, code="state_unwritable")
            self.saved = wanted

    async def keep(self, **parts: Any) -> None:
        """For a change that stands whether or not it can be written now. A later call tries again."""
        async with self._saving:
            wanted = replace(self.saved, **parts)
            retry_due = self.problem is not None and time.monotonic() - self._failed_s > RETRY_S
            if wanted != self.saved or retry_due:
                self.saved = wanted
                await self._write(wanted)

    def _open(self, folder: Path, port: int) -> None:
        shared = folder / "state.json"
        own = folder / f"state-{port}.json"
        self._path = own if os.path.exists(own) else shared
        self.saved = _read(self._path)
        try:
            make_private(folder)
            if self._path == shared and not self._take_lock(folder):
                self._path = own
        except OSError as error:
            self._note_failure(error)

    def _take_lock(self, folder: Path) -> bool:
        self._lock = os.open(folder / "state.lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    async def _write(self, saved: Saved) -> bool:
        if self._path is None:
            return True
        if self._stopped:
            self.problem = "the router is stopping"
            return False
        try:
            await asyncio.get_running_loop().run_in_executor(self._writer, _store, self._path, saved)
        except OSError as error:
            self._note_failure(error)
            return False
        self.problem = None
        return True

    def _note_failure(self, error: OSError) -> None:
        problem = f"{self._path} cannot be written ({error.strerror})"
        if problem != self.problem:
            log.warning(
                "%s: only Redis can keep revisions, pins and drains; give --state-dir a writable folder", problem
            )
        self.problem = problem
        self._failed_s = time.monotonic()


def _store(path: Path, saved: Saved) -> None:
    make_private(path.parent)
    write_atomically(path, msgspec.json.encode(saved))


def _read(path: Path) -> Saved:
    """A file that is there but cannot be used stops the start: to go on would undo what it holds."""
    remedy = "restore it, or move it away to start without its revisions, pins and drains"
    try:
        found = decode_versioned(path.read_bytes(), _OnDisk, FILE_VERSION)
    except ValueError as error:
        raise SetupError(f"cannot use the state file {path} ({error}): {remedy}") from None
    except OSError as error:
        if error.errno == errno.ENOENT or not os.path.exists(path):
            return Saved()
        raise SetupError(f"cannot read the state file {path} ({error.strerror}): {remedy}") from None
    return Saved(**msgspec.structs.asdict(found))
