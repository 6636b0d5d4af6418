"""A key or token of a worker or a sidecar: given at start, or kept in a file that may be rotated."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Self

from ..files.text_files import TextError, read_text
from ..protocol.errors import SetupError
from .secrets import check_secret
from .watch import INTERVAL_S, FileWatch

log = logging.getLogger("warmroute.config")

MAX_FILE_BYTES = 1 << 20


class Secret:
    """A key or token, which follows its file if it has one.

    `value` is None if there is no secret, and also while its file holds none: `is_required` tells those apart.
    """

    def __init__(self, value: str | None = None) -> None:
        self.value = value
        self.is_required = value is not None
        self._path: Path | None = None
        self._watch = FileWatch()

    @classmethod
    def from_flags(cls, flag: str, value: str | None, file: str | None) -> Self:
        """`value` is that of `flag`, and `file` that of the same flag with `-file` after it."""
        if file is None:
            return cls(value)
        if value is not None:
            raise SetupError(f"{flag} and {flag}-file are both set, as flags or as variables: keep one")
        secret = cls()
        secret.is_required = True
        secret._path = Path(file).expanduser()
        try:
            secret.value = secret._read(secret._path)
        except SetupError as error:
            raise SetupError(f"{flag}-file: {error}") from None
        return secret

    def change_check(self) -> Callable[[], bool]:
        """Returns a check that turns true once the secret is rotated, so that a long stream can end itself."""
        value = self.value
        return lambda: self.value != value

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Keeps `value` equal to the file's until the block ends."""
        task = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            task.cancel()

    async def _follow(self) -> None:
        if path := self._path:
            await self._watch.run(lambda: self._reload(path))

    async def _reload(self, path: Path) -> None:
        """Tries until it has a value, since a fault such as a lack of descriptors passes with no change to the file."""
        while True:
            try:
                self.value = await asyncio.to_thread(self._read, path)
                return
            except SetupError as error:
                if self.value is not None:
                    log.error("%s, so its old secret is revoked, and there is none until the file is fixed", error)
                self.value = None
            await asyncio.sleep(INTERVAL_S)

    def _read(self, path: Path) -> str:
        self._watch.note(path)
        try:
            if not path.is_file():  # a pipe would block the reader
                raise SetupError("is not a file")
            return check_secret(read_text(path, MAX_FILE_BYTES))
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        except TextError as error:
            raise SetupError(f"cannot read {path}: {error.message}") from None
        except SetupError as error:
            raise SetupError(f"{path} {error}") from None
