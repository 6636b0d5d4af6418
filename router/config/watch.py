"""Reads the fleet file again when it changes, or on request."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from worker.protocol.errors import SetupError

log = logging.getLogger("warmroute.config")

INTERVAL_S = 0.3


class FileWatch:
    """It looks through the path each time, so a replaced file or a swapped symlink counts like an edit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: str | None = None
        self.asked = asyncio.Event()
        self._loaded = _identity(path)

    async def run(self, load: Callable[[], Awaitable[None]]) -> None:
        seen = self._loaded
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_S):
                    await self.asked.wait()
            before, seen = seen, _identity(self.path)
            if self.asked.is_set() or self._loaded != seen == before:  # a file that is being written is left alone
                self.asked.clear()
                self._loaded = seen
                await self._reload(load)

    async def _reload(self, load: Callable[[], Awaitable[None]]) -> None:
        try:
            await load()
            self.error = None
            log.info("read %s again", self.path)
        except SetupError as error:
            self.error = str(error)
            log.error("the running configuration stays, since the file has errors:\n%s", error)


def _identity(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
