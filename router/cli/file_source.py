"""A router's flags and fleet file, which it can read again."""

from collections.abc import Callable
from pathlib import Path

from worker.files.yaml_tree import Members
from worker.net.watch import FileWatch

from ..config.reader import expander_of, read_fleet_file, read_tree
from ..config.revocation import with_secrets_of
from ..config.schema import FleetFile
from ..settings import RouterSettings


class FileSource:
    """`combine` puts the flags over a file's values. Each file that a reading touches is watched."""

    def __init__(self, path: Path | None, combine: Callable[[FleetFile | None], RouterSettings]) -> None:
        self.watch = FileWatch()
        self._path = path
        self._combine = combine
        self.file: FleetFile | None = None  # in use
        self._tree: Members | None = None

    def read(self) -> RouterSettings:
        file = None
        if self._path:
            self.watch.note(self._path)
            file = read_fleet_file(self._path, self.watch.note)
        settings = self._combine(file)
        self.file = file
        self._tree = read_tree(self._path) if self._path else None
        for name in filter(None, (settings.tls_cert, settings.tls_key)):
            self.watch.note(Path(name))
        return settings

    def read_secrets(self) -> RouterSettings:
        """While the file is not even YAML, the last one that was still says where its secrets are."""
        if self._path and self.file:
            self._tree = read_tree(self._path) or self._tree
            if self._tree:
                self.file = with_secrets_of(self.file, self._tree, expander_of(self._path, self.watch.note))
        return self._combine(self.file)
