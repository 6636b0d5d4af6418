"""Saves a rank's state as it changes. Only the copy is made on the event loop; a thread writes it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .rank import Rank
from .state_file import Header, write_state

INTERVAL_S = 0.5
TIME_SHARE = 0.02  # of the time spent saving: a map that takes 0.1 s to save is saved every 5 s


class StateCheckpointer:
    """Writes one rank's state file whenever the state has changed, at most twice a second."""

    def __init__(self, rank: Rank, path: Path) -> None:
        self.problem: str | None = None
        self._rank = rank
        self._path = path
        self._saved = rank.version()
        self._thread = ThreadPoolExecutor(1)  # one, so that the last save waits for any before it

    async def run(self) -> None:
        """Until cancelled; then it saves once more."""
        took_s = 0.0
        try:
            while True:
                await asyncio.sleep(max(INTERVAL_S, took_s / TIME_SHARE))
                started_s = time.monotonic()
                await self._save()
                took_s = time.monotonic() - started_s
        finally:
            await self._save()
            self._thread.shutdown(wait=False)

    async def _save(self) -> None:
        version = self._rank.version()
        if version is None or version == self._saved:
            return
        header, records = self._rank.export()
        if await asyncio.get_running_loop().run_in_executor(self._thread, self._write, header, records):
            self._saved = version

    def _write(self, header: Header, records: list[bytes]) -> bool:
        try:
            write_state(self._path, header, records)
            self.problem = None
        except OSError as error:
            self.problem = f"cannot write {self._path} ({error.strerror}): make room, or choose another --state-dir"
        return self.problem is None
