"""What a router is started with: its settings, and the runtime context that its command or program gives it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from worker.protocol.errors import SetupError

from .config.file_source import FileSource
from .config.flag_parser import Parser
from .config.precedence import worker_urls
from .config.router_settings import RouterSettings
from .config.setting_flags import add_router_flags
from .fleet.discovery.local import LocalWorkers
from .fleet.pools import RendererSource

# A program reads its own replies, so the router could neither take the usage out of a stream again nor resume one.
_FORCED_IN_A_PROGRAM = {"stream_usage": False, "resume_streams": False}


class RuntimeContext(Struct):
    """What the command that runs a router gives it beyond settings."""

    source: FileSource | None = None  # None if there is no file to watch
    local: LocalWorkers | None = None
    renderer_source: RendererSource | None = None  # of --model, for the serving processes to load it too
    renderer_problem: str | None = None  # why the hub could not supply that at start
    serving_command: list[str] = []  # starts a serving process
    policies: dict[str, object] = {}  # that a program has given as objects, by name


def read_settings(flags: Mapping[str, Any], defaults: RouterSettings) -> tuple[RouterSettings, RuntimeContext]:
    """Puts `flags` over the fleet file that `defaults` names, and that over `defaults`. Raises SetupError."""
    source = FileSource(flags, defaults)
    settings = source.read()
    access = settings.access
    asks_isolation = flags.get("isolate_tenants") or (source.file and source.file.access.isolate_tenants)
    if asks_isolation and access.isolate and not (access.proof or access.file_proof):
        raise SetupError("isolating tenants needs a way to tell them apart: give --api-keys or --tenant-header")
    has_files = settings.fleet_file or settings.tls_cert
    return settings, RuntimeContext(source if has_files else None)


def settings_without_flags(given: Mapping[str, Any], path: Path | None) -> tuple[RouterSettings, RuntimeContext]:
    """For a router in a program. `given` has values by their flags' names, and no variable is read.

    Raises SetupError, which names an argument that its flag would refuse.
    """
    flags = Parser(add_router_flags).check_arguments(given)
    try:
        worker_urls(flags.get("worker_urls", ()))
    except SetupError as error:
        raise SetupError(f"worker_urls: {error}") from None
    return read_settings(flags | _FORCED_IN_A_PROGRAM, RouterSettings(fleet_file=path))
