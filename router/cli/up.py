"""Start a router and its workers on this machine."""

import json
import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import whole
from .worker import require_worker_extra

if TYPE_CHECKING:
    from ..fleet.fleet import Fleet

DRAIN_S = 2.0  # in place of the router's default, so that Ctrl-C ends a trial quickly
# The flags that `up` passes on to its workers.
_WORKER_FLAGS = (
    "block_size",
    "cache_tokens",
    "host_cache_tokens",
    "pin_budget",
    "eviction",
    "dtype",
    "log_level",
    "log_format",
)


def configure(parser: Parser) -> None:
    from ..config.setting_flags import add_router_flags
    from ..config.worker_flags import add_cache_flags, add_model_flag

    parser.add_argument("file", metavar="FILE", nargs="?", type=Path, help="a fleet file, in place of the next two")
    parser.add_argument("--config", metavar="FILE", dest="named_file", type=Path, help="the same as FILE")
    parser.flag("--workers", "how many workers to start", 2, type=whole(1, 256))
    add_model_flag(parser)
    parser.flag("--worker-port", "the first worker's port; the next follow it (default: any)", type=whole(1, 65000))
    parser.flag("--served-model-name", "the names that clients use (default: --model)", many=True, metavar="NAME")
    add_router_flags(parser, for_up=True)
    add_cache_flags(parser)


def run(args: Namespace) -> int:
    import asyncio

    import uvloop

    from worker.net.http import stop_event
    from worker.rendering.model_files import fetch_model

    from ..app import running_router
    from ..config.router_settings import RouterSettings
    from ..config.schema import LocalSource, PoolSpec
    from ..config.setting_flags import given_flags
    from ..fleet.discovery.local import LocalWorkers
    from ..settings import read_settings
    from .router_process import addresses, open_ports, prepare_process

    if args.file and args.named_file:
        raise SetupError("give the fleet file once: as FILE, or with --config")
    args.file = args.file or args.named_file
    if args.file and args.given & {"workers", "model", "served_model_name"}:
        raise SetupError(
            "a fleet file names its own models and workers: leave out --model, --served-model-name and --workers"
        )
    defaults = RouterSettings(fleet_file=args.file, drain_s=DRAIN_S)
    settings, context = read_settings(given_flags(args, for_up=True), defaults)
    sock, admin_sock = open_ports(settings)
    if not args.file:
        settings.local_pool = PoolSpec(source=args.model, local=LocalSource(workers=args.workers))
    if not args.file or any(pool.local for model in settings.served_models() for pool in model.pools):
        require_worker_extra()
    if not args.file:
        fetch_model(args.model, weights=True)
    flags = [f"--{name.replace('_', '-')}={getattr(args, name)}" for name in _WORKER_FLAGS if name in args.given]
    flags += [f"--served-model-name={name}" for name in args.served_model_name or ()]
    if settings.fleet:
        flags.append(f"--fleet={settings.fleet}")
    secrets = {"WARMROUTE_REDIS_URL": settings.redis_url, "WARMROUTE_ADMIN_TOKEN": settings.worker_admin_token}
    context.local = LocalWorkers(flags, {name: value for name, value in secrets.items() if value}, args.worker_port)

    async def serve() -> None:
        stop = stop_event()
        prepare_process(context)
        starting = args.file or f"{args.workers} worker(s) with {args.model}"
        print(f"Starting {starting} ...", flush=True)
        async with running_router(settings, None, sock, admin_sock, context) as (app, _):
            while not (stop.is_set() or _has_started(app.fleet)):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            if not stop.is_set():
                model = next(iter(app.fleet.routes)) or (args.served_model_name or [args.model])[0]
                print(_welcome(model, *addresses(settings, sock, admin_sock)), flush=True)
            await stop.wait()

    uvloop.run(serve())
    return 0


def _has_started(fleet: "Fleet") -> bool:
    """Whether every local worker is ready. Raises SetupError for a pool that cannot start."""
    # Skip a pool that is being rolled away from: the user may have replaced it because it could not start.
    leaving = {
        transition.pool
        for route in fleet.routes.values()
        for transition in route.plan.transitions
        if transition.before and not transition.after
    }
    started = True
    for route in fleet.routes.values():
        for pool in route.shares:
            if pool.spec.local is None or pool.spec in leaving:
                continue
            if pool.fatal_error:
                raise SetupError(pool.fatal_error)
            ready = [member for member in pool.members if member.state == "ready"]
            if len(ready) < pool.spec.local.workers:
                started = False
    return started


def _welcome(model: str, url: str, admin_url: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 32}
    return (
        f"\nReady. Send this twice: the second reply comes from the same worker's cache.\n\n"
        f"  curl -i {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n\n"
        f"The status page is at {admin_url}/. Ctrl-C stops everything.\n"
    )
