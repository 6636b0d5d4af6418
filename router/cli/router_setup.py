"""From flags and a fleet file to a router's settings. The order is: flag, variable, file, default."""

import asyncio
import contextlib
import ctypes
import gc
import signal
import socket
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from worker.net.watch import FileWatch
from worker.protocol.errors import SetupError
from worker.protocol.http import allow_many_sockets, listen, normalize_url

from ..config.reader import read_fleet_file
from ..config.schema import FleetFile, TenantSpec
from ..gateway.limits import Limits
from ..gateway.session_names import DEFAULT_SOURCES
from ..placement.policies import DEFAULT_POLICY
from ..placement.queue import QueueLimits
from ..placement.sessions import SessionRules
from ..settings import RouterSettings, Surroundings

THREAD_TURN_S = 0.001  # how long a thread that reads a large prompt may keep the event loop waiting
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, KEPT_FREE_BYTES = -1, -3, 16 << 20
YOUNG_OBJECTS = 20_000  # between two collections; requests leave next to no cycles


def read_settings(args: Namespace, path: Path | None) -> tuple[RouterSettings, Surroundings]:
    def read() -> RouterSettings:
        return _settings(args, read_fleet_file(path) if path else None)

    surroundings = Surroundings(FileWatch(), read) if path else Surroundings()
    if path and surroundings.file:
        surroundings.file.note(path)
    return read(), surroundings


def open_ports(settings: RouterSettings) -> tuple[socket.socket, socket.socket]:
    return listen(settings.host, settings.port, "--port"), listen(settings.host, settings.admin_port, "--admin-port")


def prepare_process(surroundings: Surroundings) -> None:
    """Call it on the event loop, once everything large has been loaded."""
    allow_many_sockets()  # each stream takes two
    with contextlib.suppress(AttributeError):  # glibc's; by default it unmaps each large body, to fault it in again
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, KEPT_FREE_BYTES)
    sys.setswitchinterval(THREAD_TURN_S)
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    if surroundings.file:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, surroundings.file.asked.set)


def _settings(args: Namespace, file: FleetFile | None) -> RouterSettings:
    from_file = _as_flags(file) if file else {}
    values = vars(args) | {name: value for name, value in from_file.items() if value is not None}
    values |= {name: getattr(args, name) for name in args.given}
    if args.observe and args.policy == DEFAULT_POLICY:
        raise SetupError(f"--observe compares another policy with {DEFAULT_POLICY}: change --policy, or leave it out")
    values |= {
        "models": file.models if file else None,
        "fixed_policy": bool(args.policy or args.observe),
        "worker_urls": [normalize_url(url) for urls in values.get("worker_urls", ()) for url in urls.split(",") if url],
        "redis_url": values["redis_url"] or None,
        "policy": args.policy or ("least_load" if args.observe else DEFAULT_POLICY),
        "reply_headers": not args.no_reply_headers,
        "warming": not values["no_warming"],
        "queue": QueueLimits(values["queue_size"], values["queue_timeout_s"]),
        "sessions": SessionRules(values["session_idle_s"], values["session_limit"], values["strict_sessions"]),
        "session_sources": () if values["no_sessions"] else values["session_sources"] or DEFAULT_SOURCES,
        "limits": Limits(**{name: values[name] for name in Limits.__struct_fields__ if values[name] is not None}),
        "tenants": _tenants(file.access.tenants if file else (), args.api_keys),
    }
    if values["no_sessions"] and values["session_cookie"]:
        raise SetupError("sessions are off, so no session cookie can be given out: leave out one of the two settings")
    if values["tokenizer"] == "engine" and values.get("tokenize_budget_s") == 0:
        raise SetupError("--tokenizer engine asks each engine's /tokenize, which --tokenize-budget-s 0 forbids")
    if values["isolate_tenants"] and not (values["tenants"] or values["tenant_header"]):
        raise SetupError("isolating tenants needs a way to tell them apart: give --api-keys or --tenant-header")
    if values["limits"].max_held_bytes < values["limits"].max_body_bytes:
        raise SetupError("--max-held-bytes is below --max-body-bytes, so the largest body could never be held")
    return RouterSettings(**{name: values[name] for name in RouterSettings.__struct_fields__ if name in values})


def _tenants(listed: tuple[TenantSpec, ...], keys: list[str]) -> tuple[TenantSpec, ...]:
    tenants = {tenant.name: tenant for tenant in listed}
    for entry in keys:
        name, key = entry.split(":", 1) if ":" in entry else ("default", entry)
        if not (name and key and key.isascii() and key.isprintable()):
            raise SetupError("each of --api-keys must be KEY or TENANT:KEY, with a key of printable ASCII")
        if any(key in (*each.api_keys, *each.pinning_keys) for each in tenants.values() if each.name != name):
            raise SetupError(f"a key of the tenant {name!r} in --api-keys is also another tenant's")
        tenant = tenants.get(name) or TenantSpec(name=name)
        tenants[name] = replace(tenant, api_keys=(*tenant.api_keys, key))
    return tuple(tenants.values())


def _as_flags(file: FleetFile) -> dict[str, Any]:
    workers, sessions = file.workers, file.sessions
    return {
        **asdict(file.listen),
        **asdict(file.limits),
        "tls_cert": file.listen.tls_cert_file,
        "tls_key": file.listen.tls_key_file,
        "tenant_header": file.access.tenant_header,
        "isolate_tenants": file.access.isolate_tenants,
        "worker_ca": workers.ca_file,
        "resume_streams": workers.resume_streams,
        "redis_url": file.redis.url,
        "worker_api_key": workers.api_key,
        "worker_admin_token": workers.admin_token,
        "stream_usage": workers.stream_usage,
        "no_warming": workers.warming is False,
        "no_sessions": sessions.enabled is False,
        "session_sources": sessions.sources,
        "session_idle_s": sessions.idle_s,
        "session_limit": sessions.limit,
        "strict_sessions": sessions.strict,
        "session_cookie": sessions.cookie,
    }
