"""One `EngineProfile` for each engine. No code outside this package asks which engine it faces."""

from .own import OWN
from .profile import EngineProfile
from .sglang import SGLANG
from .unknown import UNKNOWN
from .vllm import VLLM

STOCK_ENGINES = {profile.name: profile for profile in (VLLM, SGLANG)}
KNOWN_ENGINES = STOCK_ENGINES | {OWN.name: OWN}

__all__ = ["KNOWN_ENGINES", "OWN", "SGLANG", "STOCK_ENGINES", "UNKNOWN", "VLLM", "EngineProfile", "profile_of"]


def profile_of(name: str | None) -> EngineProfile:
    return KNOWN_ENGINES.get(name or "", UNKNOWN)
