"""Route requests to running workers."""

import contextlib
import logging
import os
import socket
import sys
from argparse import SUPPRESS, Namespace

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser


def configure(parser: Parser) -> None:
    from ..config.setting_flags import add_router_flags

    add_router_flags(parser)
    parser.add_argument("--serve-on", help=SUPPRESS)  # the supervisor starts its serving processes with this


def run(args: Namespace) -> int:
    import uvloop

    if args.serve_on:
        uvloop.run(_serve_for_supervisor(args.serve_on))
    else:
        uvloop.run(_route(args))
    return 0


async def _route(args: Namespace) -> None:
    from worker.net.http import stop_event
    from worker.rendering.model_files import HubUnavailableError

    from ..app import running_router
    from ..config.router_settings import RouterSettings
    from ..config.setting_flags import given_flags
    from ..fleet.pools import RendererSource, load_renderer
    from ..processes.supervisor import Supervisor
    from ..settings import read_settings
    from .router_process import addresses, open_ports, prepare_process

    if args.config and (args.worker_urls or args.feed_port):
        raise SetupError("a fleet file names its own workers: leave out --worker-urls and --feed-port, or --config")
    if not (args.config or args.worker_urls or args.redis_url or args.prefill_urls or args.decode_urls):
        raise SetupError("name the workers with --worker-urls or --config, or give --redis-url to find their leases")
    if (args.revision or args.chat_template) and not args.model:
        raise SetupError("--revision and --chat-template need --model, for its tokenizer")
    settings, context = read_settings(given_flags(args), RouterSettings(fleet_file=args.config))
    sock, admin_sock = open_ports(settings)
    log_flags = [f"--log-level={settings.log_level}", f"--log-format={settings.log_format}"]
    context.serving_command = [sys.executable, "-P", "-m", "router.cli", "router", *log_flags, "--serve-on"]
    renderer = None
    if settings.model:
        context.renderer_source = RendererSource(settings.model, settings.revision, settings.chat_template)
        try:
            renderer = load_renderer(context.renderer_source)
        except HubUnavailableError as error:
            context.renderer_problem = str(error)
    before_dying = contextlib.ExitStack()
    stop = stop_event(before_dying.close)
    prepare_process(context)
    async with running_router(settings, renderer, sock, admin_sock, context) as (app, front):
        if isinstance(front, Supervisor):
            before_dying.callback(front.kill)
        logging.getLogger("warmroute.router").info("routing at %s, admin at %s", *addresses(settings, sock, admin_sock))
        if app.picker_port:
            logging.getLogger("warmroute.router").info("picking for Envoy on port %d", app.picker_port)
        await stop.wait()


async def _serve_for_supervisor(descriptors: str) -> None:
    """`descriptors` are those of the inference port and of the link to the supervisor."""
    from worker.net.http import stop_event

    from ..processes.serving import ServingProcess
    from ..settings import RuntimeContext
    from .router_process import prepare_process

    sock, link_sock = (socket.socket(fileno=int(number)) for number in descriptors.split(","))
    stop = stop_event()
    prepare_process(RuntimeContext())
    await ServingProcess().run(sock, link_sock, stop)
    os._exit(0)  # an ordinary exit would wait for a thread that hangs in loading a tokenizer
