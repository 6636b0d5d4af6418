"""From flags and a fleet file to a router's settings. The order is: flag, variable, file, default."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import hashlib
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from worker.net.http import allow_many_sockets, base_url, is_loopback, listen, normalize_url
from worker.net.secrets import check_secret
from worker.protocol.errors import SetupError

from ..config.access import Access
from ..config.limits import Limits
from ..config.own_settings import setting_digests
from ..config.policy_names import DEFAULT_POLICY, spelled
from ..config.schema import AccessSection, FleetFile, Proof, TenantSpec
from ..config.session_sources import DEFAULT_SOURCES
from ..replication.state_folder import default_folder, state_home
from ..replication.trace_key import trace_key
from ..scheduling.queue import QueueLimits
from ..scheduling.sessions import SessionRules
from ..settings import RouterSettings, RuntimeContext
from . import router
from .file_source import FileSource
from .flags import Parser

THREAD_TURN_S = 0.001  # how long a thread that reads a large prompt may keep the event loop waiting
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, KEPT_FREE_BYTES = -1, -3, 16 << 20
YOUNG_OBJECTS = 20_000  # between two collections; requests leave next to no cycles


def read_settings(args: Namespace, path: Path | None) -> tuple[RouterSettings, RuntimeContext]:
    source = FileSource(path, functools.partial(_settings, args, path))
    settings = source.read()
    asks_isolation = args.isolate_tenants or (source.file and source.file.access.isolate_tenants)
    if asks_isolation and settings.access.isolate and not (settings.access.proof or settings.access.file_proof):
        raise SetupError("isolating tenants needs a way to tell them apart: give --api-keys or --tenant-header")
    return settings, RuntimeContext(source if path or settings.tls_cert else None)


def settings_without_flags(given: Mapping[str, Any], path: Path | None) -> tuple[RouterSettings, RuntimeContext]:
    """For a router in a program. `given` has values by their flags' names, and no variable is read."""
    parser = Parser()
    router.configure(parser)
    values = parser.defaults() | dict(given)
    values["no_stream_usage"] = True  # the program reads its own replies, so nothing could take the usage out again
    values["policy"] = values["policy"] and spelled(values["policy"])
    return read_settings(Namespace(**values, given={*given, "resume_streams"}), path)


def open_ports(settings: RouterSettings) -> tuple[socket.socket, socket.socket]:
    """Also settles what the router keeps on disk, which may go by its port."""
    sock = listen(settings.host, settings.port, "--port")
    admin_sock = listen(settings.host, settings.admin_port, "--admin-port")
    if settings.record_trace:
        folder = settings.state_dir or state_home() / "traces"
        settings.record_key = trace_key(settings.record_trace, settings.record_key, folder)
    if settings.state_dir is None:
        settings.state_dir = default_folder(settings.fleet_file, sock.getsockname()[1], settings.fleet)
    return sock, admin_sock


def addresses(settings: RouterSettings, sock: socket.socket, admin_sock: socket.socket) -> tuple[str, str]:
    """The URLs of the two ports."""
    admin_tls = None if is_loopback(admin_sock.getsockname()[0]) else settings.tls_cert
    return base_url(sock, settings.tls_cert), base_url(admin_sock, admin_tls)


def prepare_process(context: RuntimeContext) -> None:
    """Call it on the event loop, once everything large has been loaded."""
    allow_many_sockets()  # each stream takes two
    with contextlib.suppress(AttributeError):  # glibc's; by default it unmaps each large body, to fault it in again
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, KEPT_FREE_BYTES)
    sys.setswitchinterval(THREAD_TURN_S)
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    if context.source:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, context.source.watch.asked.set)


def _settings(args: Namespace, path: Path | None, file: FleetFile | None) -> RouterSettings:
    from_file = _as_flags(file) if file else {}
    values = vars(args) | {name: value for name, value in from_file.items() if value is not None}
    values |= {name: getattr(args, name) for name in args.given}
    if args.observe and args.policy == DEFAULT_POLICY:
        raise SetupError(f"--observe compares another policy with {DEFAULT_POLICY}: change --policy, or leave it out")
    values |= {
        "fleet_file": path,
        "models": file.models if file else None,
        "policies": file.policies if file else {},
        "digests": setting_digests(file) if file else {},
        "stream_usage": _switched(args, "stream_usage", file.workers.stream_usage if file else None),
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
        "access": _access(args, file.access if file else AccessSection()),
    }
    if values["no_sessions"] and values["session_cookie"]:
        raise SetupError("sessions are off, so no session cookie can be given out: leave out one of the two settings")
    if values["tokenizer"] == "engine" and values.get("tokenize_budget_s") == 0:
        raise SetupError("--tokenizer engine asks each engine's /tokenize, which --tokenize-budget-s 0 forbids")
    if values["limits"].max_held_bytes < values["limits"].max_body_bytes:
        raise SetupError("--max-held-bytes is below --max-body-bytes, so the largest body could never be held")
    return RouterSettings(**{name: values[name] for name in RouterSettings.__struct_fields__ if name in values})


def _switched(args: Namespace, name: str, from_file: bool | None) -> bool | None:
    """For a setting with the two switches --NAME and --no-NAME."""
    on, off = getattr(args, name, False), getattr(args, f"no_{name}", False)
    if on and off:
        flag = name.replace("_", "-")
        raise SetupError(f"--{flag} and --no-{flag} contradict each other: leave out one, or unset its variable")
    if name in args.given:
        return bool(on)
    return False if off else from_file


def _access(args: Namespace, section: AccessSection) -> Access:
    file_proof = section.proof
    if section.tenants == () and args.tenant_header:  # the gateway names them
        file_proof = Proof.HEADER
    return Access(
        tenants=_tenants(section.tenants or (), args.api_keys),
        header=args.tenant_header or section.tenant_header,
        isolate=_switched(args, "isolate_tenants", section.isolate_tenants) is not False,
        file_proof=file_proof,
        open=bool(section.open),
    )


def _tenants(listed: tuple[TenantSpec, ...], entries: list[str]) -> tuple[TenantSpec, ...]:
    tenants = {tenant.name: tenant for tenant in listed}
    for entry in entries:
        name, colon, key = entry.partition(":") if ":" in entry else ("", "", entry)
        try:
            key = check_secret(key)
        except SetupError as error:
            raise SetupError(f"each of --api-keys must be KEY or TENANT:KEY, and one key {error}") from None
        if colon and not name:
            raise SetupError("each of --api-keys must be KEY or TENANT:KEY, and one tenant's name is empty")
        name = name or _tenant_of_bare_key(key)
        if any(key in (*each.api_keys, *each.pinning_keys) for each in tenants.values() if each.name != name):
            raise SetupError(f"a key of the tenant {name!r} in --api-keys is also another tenant's")
        tenant = tenants.get(name) or TenantSpec(name=name)
        tenants[name] = replace(tenant, api_keys=(*tenant.api_keys, key))
    return tuple(tenants.values())


@functools.cache
def _tenant_of_bare_key(key: str) -> str:
    """The same on every router and in any order of the keys. The hash is slow, since the name is shown."""
    return "key-" + hashlib.pbkdf2_hmac("sha256", key.encode(), b"warmroute tenant", 10_000, 6).hex()


def _as_flags(file: FleetFile) -> dict[str, Any]:
    workers, sessions = file.workers, file.sessions
    return {
        **asdict(file.listen),
        **asdict(file.limits),
        "tls_cert": file.listen.tls_cert_file,
        "tls_key": file.listen.tls_key_file,
        "fleet": file.fleet,
        "worker_ca": workers.ca_file,
        "resume_streams": workers.resume_streams,
        "redis_url": file.redis.url,
        "worker_api_key": workers.api_key,
        "worker_admin_token": workers.admin_token,
        "no_warming": workers.warming is False,
        "no_sessions": sessions.enabled is False,
        "session_sources": sessions.sources,
        "session_idle_s": sessions.idle_s,
        "session_limit": sessions.limit,
        "strict_sessions": sessions.strict,
        "session_cookie": sessions.cookie,
    }
