"""From flags and a fleet file to a router's settings. The order is: flag, variable, file, default."""

import asyncio
import signal
import socket
from argparse import Namespace
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from worker.protocol.errors import SetupError
from worker.protocol.http import listen, normalize_url

from ..config.reader import read_fleet_file
from ..config.schema import FleetFile
from ..config.watch import FileWatch
from ..gateway.session_names import DEFAULT_SOURCES
from ..placement.policies import DEFAULT_POLICY
from ..placement.queue import QueueLimits
from ..placement.sessions import SessionRules
from ..settings import RouterSettings, Surroundings


def prepare(args: Namespace, path: Path | None) -> tuple[RouterSettings, Surroundings, socket.socket, socket.socket]:
    def read() -> RouterSettings:
        return _settings(args, read_fleet_file(path) if path else None)

    surroundings = Surroundings(FileWatch(path), read) if path else Surroundings()
    settings = read()
    host = settings.host
    return (
        settings,
        surroundings,
        listen(host, settings.port, "--port"),
        listen(host, settings.admin_port, "--admin-port"),
    )


def reload_on_sighup(surroundings: Surroundings) -> None:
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
        "session_sources": values["session_sources"] or DEFAULT_SOURCES,
    }
    return RouterSettings(**{name: values[name] for name in RouterSettings.__struct_fields__ if name in values})


def _as_flags(file: FleetFile) -> dict[str, Any]:
    workers, sessions = file.workers, file.sessions
    return {
        **asdict(file.listen),
        **asdict(file.limits),
        "redis_url": file.redis.url,
        "worker_api_key": workers.api_key,
        "worker_admin_token": workers.admin_token,
        "stream_usage": workers.stream_usage,
        "no_warming": workers.warming is False,
        "session_sources": sessions.sources,
        "session_idle_s": sessions.idle_s,
        "session_limit": sessions.limit,
        "strict_sessions": sessions.strict,
        "session_cookie": sessions.cookie,
    }
