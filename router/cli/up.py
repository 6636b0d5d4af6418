"""Start a router and its workers on this machine."""

import json
import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from .flags import Parser, add_cache_flags, add_model_flag, add_router_flags, whole
from .router import router_settings
from .worker import require_worker_extra

if TYPE_CHECKING:
    from ..fleet.local import LocalWorker

DRAIN_S = 2.0


def configure(parser: Parser) -> None:
    parser.flag("--workers", "how many workers to start", 2, type=whole(1, 256))
    add_model_flag(parser)
    add_router_flags(parser)
    add_cache_flags(parser)


def run(args: Namespace) -> int:
    require_worker_extra()
    import asyncio
    import contextlib

    import uvloop

    from worker.protocol.http import base_url, listen, stop_event
    from worker.protocol.model_files import fetch_model
    from worker.protocol.renderer import Renderer

    from ..service import running_router

    sock, admin_sock = listen(args.host, args.port, "--port"), listen(args.host, args.admin_port, "--admin-port")
    folder = fetch_model(args.model, weights=True)
    renderer = Renderer.load(folder)
    workers = _local_workers(args, folder)
    settings = router_settings(args, [worker.url for worker in workers], None)
    settings.drain_s = DRAIN_S

    async def serve() -> None:
        stop = stop_event()
        print(f"Starting {len(workers)} worker(s) with {args.model} ...", flush=True)
        async with asyncio.TaskGroup() as tasks, contextlib.AsyncExitStack() as stack:
            for worker in workers:
                stack.callback(tasks.create_task(worker.run()).cancel)
            services = await stack.enter_async_context(running_router(settings, renderer, sock, admin_sock))
            while not stop.is_set() and not all(worker.has_served for worker in workers):
                await asyncio.sleep(0.05)
                for worker in workers:
                    worker.has_served |= services.fleet.members[worker.url].state == "ready"
            if not stop.is_set():
                print(_welcome(args.model, base_url(sock), base_url(admin_sock)), flush=True)
            await stop.wait()

    uvloop.run(serve())
    return 0


def _local_workers(args: Namespace, folder: Path) -> list["LocalWorker"]:
    from ..fleet.local import LocalWorker, share_hardware

    flags = [f"--model={folder}", f"--served-model-name={args.model}"]
    for name in ("block_size", "host_cache_tokens", "pin_budget", "eviction", "dtype", "log_level"):
        flags.append(f"--{name.replace('_', '-')}={getattr(args, name)}")
    variables = {"WARMROUTE_REDIS_URL": args.redis_url} if args.redis_url else {}
    return [LocalWorker(flags + own, variables) for own in share_hardware(args.workers, args.cache_tokens)]


def _welcome(model: str, url: str, admin_url: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 32}
    return (
        f"\nReady. Send this twice: the second reply comes from the same worker's cache.\n\n"
        f"  curl -i {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n\n"
        f"The workers are listed at {admin_url}/workers. Ctrl-C stops everything.\n"
    )
