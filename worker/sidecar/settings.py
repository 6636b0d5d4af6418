"""A sidecar's settings, and the ZMQ endpoints of each rank."""

import re
from pathlib import Path

from msgspec import Struct, field

from ..engines import EngineProfile
from ..net.secret_files import Secret
from ..protocol.errors import SetupError
from .mirror import MirrorRules

_TCP = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", re.ASCII)
_WILDCARDS = ("tcp://*:", "tcp://0.0.0.0:", "tcp://[::]:")


class SidecarSettings(Struct, kw_only=True):
    """The flags of `warmroute sidecar`, once checked."""

    engine: EngineProfile
    engine_url: str
    events: str
    events_bind: bool = False
    replay: str | None = None
    ranks: int | None = None  # None: as many as the engine reports
    rules: MirrorRules = MirrorRules()
    engine_api_key: Secret = field(default_factory=Secret)
    host: str = "127.0.0.1"
    id: str | None = None
    advertise_url: str | None = None
    redis_url: str | None = None
    fleet: str | None = None
    admin_token: Secret = field(default_factory=Secret)
    state_dir: Path | None = None
    drain_s: float = 0.0


def check_endpoint(text: str, flag: str, *, binds: bool) -> str:
    """Returns the endpoint as ZMQ needs it, or raises SetupError. `tcp://` may be left out."""
    endpoint = text.strip() if "://" in text else f"tcp://{text.strip()}"
    if endpoint.startswith("ipc://") and len(endpoint) > len("ipc://"):
        return endpoint
    found = _TCP.fullmatch(endpoint)
    if not found or not 0 < int(found[2]) < 65536:
        raise SetupError(f"{flag} {text!r} is not a ZMQ endpoint; write it like tcp://127.0.0.1:5557 or ipc://PATH")
    if not binds and endpoint.startswith(_WILDCARDS):
        remedy = "name the engine's host" + (", or add --events-bind" if flag == "--events" else "")
        raise SetupError(f"the sidecar connects to {flag}, and cannot connect to {endpoint}: {remedy}")
    return endpoint.replace("//localhost:", "//127.0.0.1:") if binds else endpoint


def rank_endpoint(endpoint: str, rank: int) -> str:
    """The engines' convention: rank N adds N to the port, or `_dpN` to the path."""
    if rank == 0:
        return endpoint
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{rank}"
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) + rank}"
