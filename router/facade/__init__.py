"""The public Python API. Everything else in this distribution is private."""

from typing import TYPE_CHECKING, Any

from ._embedding import Pick, Router
from ._policy import Candidate, Policy, PolicyRequest
from ._private import private_module

if TYPE_CHECKING:
    from worker.library import Engine
    from worker.protocol.errors import RequestError, SetupError
    from worker.protocol.hashing import block_hashes, format_hash
    from worker.rendering.renderer import prompt_tokens

__all__ = [
    "Candidate",
    "Engine",
    "Pick",
    "Policy",
    "PolicyRequest",
    "RequestError",
    "Router",
    "SetupError",
    "block_hashes",
    "format_hash",
    "prompt_tokens",
]

# These are loaded on first use, since some bring torch.
_MODULES = {
    "Engine": "worker.library",
    "RequestError": "worker.protocol.errors",
    "SetupError": "worker.protocol.errors",
    "block_hashes": "worker.protocol.hashing",
    "format_hash": "worker.protocol.hashing",
    "prompt_tokens": "worker.rendering.renderer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'warmroute' has no attribute {name!r}")
    value = globals()[name] = getattr(private_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
