"""Route requests to running workers."""

import logging
import socket
import sys
from argparse import SUPPRESS, Namespace
from pathlib import Path

from worker.protocol.errors import SetupError

from .flags import Parser, add_router_flags, number, whole


def configure(parser: Parser) -> None:
    parser.flag("--config", "a fleet file", type=Path, metavar="FILE")
    parser.flag("--worker-urls", "the workers (default: those with a lease in Redis)", [], many=True, metavar="URL")
    parser.flag("--model", "a hub name or folder, for its tokenizer and chat template")
    parser.flag("--worker-admin-token", "the workers' admin token", metavar="TOKEN")
    parser.flag("--worker-api-key", "the workers' API key", metavar="KEY")
    parser.flag("--worker-ca", "the certificates that https workers are checked against", metavar="FILE")
    parser.flag("--revision", "the hub revision of --model")
    parser.flag("--chat-template", "the template that the engines were given: a file, or its text", metavar="TEMPLATE")
    parser.flag("--feed-port", "the port of a sidecar on each worker's host", type=whole(1, 65535), metavar="PORT")
    parser.switch("--stream-usage", "ask for usage on every stream, unseen by a client that did not")
    parser.switch("--no-stream-usage", "ask no stream for usage, not even of vLLM and SGLang")
    parser.flag("--tokenize-budget-s", "the wait for an engine's /tokenize; 0: never ask", 0.25, type=number(0))
    parser.flag("--shutdown-delay-s", "after SIGTERM, how long to be unready and still serve", 0.0, type=number(0))
    parser.flag("--drain-s", "then, how long running requests may take", 120.0, type=number(0))
    parser.flag("--processes", "how many processes serve the port", 1, type=whole(1, 256), metavar="N")
    parser.add_argument("--serve-on", help=SUPPRESS)
    add_router_flags(parser)


def run(args: Namespace) -> int:
    import uvloop

    if args.serve_on:
        uvloop.run(_serve_for_supervisor(args.serve_on))
    else:
        uvloop.run(_route(args))
    return 0


async def _route(args: Namespace) -> None:
    from worker.net.http import stop_event

    from ..app import running_router
    from ..fleet.pools import RendererSource, load_renderer
    from .router_setup import addresses, open_ports, prepare_process, read_settings

    if args.config and (args.worker_urls or args.feed_port):
        raise SetupError("a fleet file names its own workers: leave out --worker-urls and --feed-port, or --config")
    if not (args.config or args.worker_urls or args.redis_url):
        raise SetupError("name the workers with --worker-urls or --config, or give --redis-url to find their leases")
    if (args.revision or args.chat_template) and not args.model:
        raise SetupError("--revision and --chat-template need --model, for its tokenizer")
    settings, context = read_settings(args, args.config)
    sock, admin_sock = open_ports(settings)
    logs = f"--log-level={args.log_level}", f"--log-format={args.log_format}"
    context.serving_command = [sys.executable, "-P", "-m", "router.cli", "router", *logs, "--serve-on"]
    context.renderer_source = RendererSource(args.model, args.revision, args.chat_template) if args.model else None
    renderer = load_renderer(context.renderer_source) if context.renderer_source else None
    stop = stop_event()
    prepare_process(context)
    async with running_router(settings, renderer, sock, admin_sock, context):
        logging.getLogger("warmroute.router").info("routing at %s, admin at %s", *addresses(settings, sock, admin_sock))
        await stop.wait()


async def _serve_for_supervisor(descriptors: str) -> None:
    """`descriptors` are those of the inference port and of the link to the supervisor."""
    from worker.net.http import stop_event

    from ..processes.serving import ServingProcess
    from ..settings import RuntimeContext
    from .router_setup import prepare_process

    sock, link_sock = (socket.socket(fileno=int(number)) for number in descriptors.split(","))
    stop = stop_event()
    prepare_process(RuntimeContext())
    await ServingProcess().run(sock, link_sock, stop)
