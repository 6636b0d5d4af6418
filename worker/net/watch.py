"""Reads settings again when one of their files changes, or on request."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from ..protocol.errors import SetupError

log = logging.getLogger("warmroute.config")

INTERVAL_S = 0.3

_Identity = tuple[int, ...] | None


class FileWatch:
    """Polls files every 0.3 s, and reloads once a changed file has stopped changing.

    It resolves each path anew, so a replaced file or a mounted Secret's swapped link counts as an edit.
    """

    def __init__(self) -> None:
        self.error: str | None = None  # of the latest reading
        self.asked = asyncio.Event()
        self._read: dict[Path, _Identity] = {}  # each file as it was when it was last read
        self._lock = asyncio.Lock()

    def note(self, path: Path) -> None:
        """Call it just before reading a file, so that no later change is missed."""
        self._read[path] = _identity(path)

    async def run(self, load: Callable[[], Awaitable[None]]) -> None:
        """`load` raises SetupError for settings that it cannot use."""
        seen = self._identities()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_S):
                    await self.asked.wait()
            before = seen
            seen = self._identities()
            being_written = seen != before
            if self.asked.is_set() or (seen != self._read and not being_written):
                self.asked.clear()
                await self._reload(load)

    async def catch_up(self, load: Callable[[], Awaitable[None]]) -> None:
        """For a caller that must not act on settings that have just been changed."""
        async with self._lock:  # a reading may be under way
            changed = self._identities() != self._read
        if changed:
            await self._reload(load)

    def _identities(self) -> dict[Path, _Identity]:
        return {path: _identity(path) for path in list(self._read)}

    async def _reload(self, load: Callable[[], Awaitable[None]]) -> None:
        async with self._lock:
            self._read = self._identities()
            try:
                await load()
                self.error = None
                log.info("read %s again", next(iter(self._read), "the settings"))
            except SetupError as error:
                self.error = str(error)
                log.error("the running configuration stays, since the file has errors:\n%s", error)


def _identity(path: Path) -> _Identity:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
