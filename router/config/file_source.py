"""Reads a router's settings, at the start and again whenever one of their files changes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worker.files.yaml_tree import Members
from worker.net.watch import FileWatch

from .fleet_file import FleetFile
from .precedence import combine
from .reader import expander_of, read_fleet_file, read_tree
from .revocation import with_secrets_of
from .router_settings import RouterSettings


class FileSource:
    """A router's flags, and the fleet file that `defaults` names, if any. `watch` follows each file that is read."""

    def __init__(self, flags: Mapping[str, Any], defaults: RouterSettings) -> None:
        self.watch = FileWatch()
        self.file: FleetFile | None = None  # the one in use
        self._path = defaults.fleet_file
        self._flags = flags
        self._defaults = defaults
        self._tree: Members | None = None  # the last content that was valid YAML

    def read(self) -> RouterSettings:
        """Raises SetupError."""
        file = None
        if self._path:
            self.watch.note(self._path)
            file = read_fleet_file(self._path, self.watch.note)
        settings = combine(self._flags, file, self._defaults)
        self.file = file
        self._tree = read_tree(self._path) if self._path else None
        for name in filter(None, (settings.tls_cert, settings.tls_key)):
            self.watch.note(Path(name))
        return settings

    def read_secrets(self) -> RouterSettings:
        """After `read` has failed: the settings in use, with the keys and tokens that the files give now.

        While the fleet file is not even YAML, its last content that was still says which files hold its secrets.
        """
        if self._path and self.file:
            self._tree = read_tree(self._path) or self._tree
            if self._tree:
                self.file = with_secrets_of(self.file, self._tree, expander_of(self._path, self.watch.note))
        return combine(self._flags, self.file, self._defaults)
