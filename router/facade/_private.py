"""Loads this distribution's packages `router` and `worker` under private names.

A program may have a router.py or a worker.py of its own. That way, neither hides the other.
"""

import builtins
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_ROOT = next(path for path in Path(__file__).parents if (path / "worker" / "protocol").is_dir())
_PRIVATE_NAMES = {"router": "warmroute._router", "worker": "warmroute._worker"}


def private_module(name: str) -> Any:
    """By its name in the source tree, such as `worker.protocol.errors`."""
    return importlib.import_module(_private_name(name))


def _private_name(name: str) -> str:
    package, dot, rest = name.partition(".")
    return _PRIVATE_NAMES.get(package, package) + dot + rest


def _import(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    return builtins.__import__(name if level else _private_name(name), globals, locals, fromlist, level)


class _RouterLoader(importlib.machinery.SourceFileLoader):
    """`router` imports `worker` by that name, so its modules get an `import` that knows the private one."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _RouterFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(f"{_PRIVATE_NAMES['router']}."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _RouterLoader(name, spec.origin)
        return spec


def _install() -> None:
    for package, private_name in _PRIVATE_NAMES.items():
        spec = importlib.util.spec_from_file_location(private_name, _ROOT / package / "__init__.py")
        assert spec is not None
        sys.modules[private_name] = importlib.util.module_from_spec(spec)
    sys.meta_path.insert(0, _RouterFinder)


_install()
