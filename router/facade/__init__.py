"""The public Python API. Everything else in this distribution is private.

The code lives in a package named `worker`. It is loaded here from its folder, under a private name, so that a
program's own `worker.py` neither hides it nor is hidden by it.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from worker.engine.engine import Engine
    from worker.protocol.errors import RequestError, SetupError
    from worker.protocol.hashing import block_hashes, format_hash
    from worker.rendering.renderer import prompt_tokens

__all__ = ["Engine", "RequestError", "SetupError", "block_hashes", "format_hash", "prompt_tokens"]

_PRIVATE_NAME = "warmroute._worker"
_MODULES = {
    "Engine": "engine.engine",
    "RequestError": "protocol.errors",
    "SetupError": "protocol.errors",
    "block_hashes": "protocol.hashing",
    "format_hash": "protocol.hashing",
    "prompt_tokens": "rendering.renderer",
}


def _load_private_package() -> None:
    folder = next(path / "worker" for path in Path(__file__).parents if (path / "worker" / "protocol").is_dir())
    spec = importlib.util.spec_from_file_location(_PRIVATE_NAME, folder / "__init__.py")
    assert spec is not None
    sys.modules[_PRIVATE_NAME] = importlib.util.module_from_spec(spec)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'warmroute' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{_PRIVATE_NAME}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


_load_private_package()
