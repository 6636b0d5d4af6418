"""Route requests to running workers."""

import logging
import socket
import sys
from argparse import SUPPRESS, Namespace
from pathlib import Path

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
    parser.add_argument("--spoke", help=SUPPRESS)
    add_router_flags(parser)


def run(args: Namespace) -> int:
    import uvloop

    from worker.protocol.errors import SetupError
    from worker.protocol.http import stop_event

    from ..fleet.pools import load_renderer
    from ..processes.hub import SpokePlan
    from ..processes.spoke import Spoke
    from ..service import running_router
    from .router_setup import addresses, open_ports, prepare_process, read_settings

    if args.config and (args.worker_urls or args.feed_port):
        raise SetupError("a fleet file names its own workers: leave out --worker-urls and --feed-port, or --config")
    if not (args.config or args.worker_urls or args.redis_url):
        raise SetupError("name the workers with --worker-urls or --config, or give --redis-url to find their leases")
    if (args.revision or args.chat_template) and not args.model:
        raise SetupError("--revision and --chat-template need --model, for its tokenizer")
    settings, surroundings = read_settings(args, args.config)
    spoke_id, *descriptors = (args.spoke or "").split(",")
    inherited = [socket.socket(fileno=int(number)) for number in descriptors]
    sock, admin_sock = (inherited[0], None) if inherited else open_ports(settings)
    if settings.processes > 1 and not inherited:
        variables = {"WARMROUTE_RECORD_KEY": settings.record_key or "", "WARMROUTE_STATE_DIR": str(settings.state_dir)}
        command = [sys.executable, "-P", "-m", "router.cli", *sys.argv[1:]]
        surroundings.spokes = SpokePlan(settings.processes, command, variables)
    renderer = load_renderer(args.model, args.revision, args.chat_template) if args.model else None

    async def serve() -> None:
        stop = stop_event()
        prepare_process(surroundings)
        if inherited:
            logging.disable(logging.NOTSET if args.log_level == "debug" else logging.INFO)  # the hub says all that
            reload = surroundings.source.watch.asked.set if surroundings.source else lambda: None
            surroundings.spoke = Spoke(spoke_id, inherited[1], stop.set, reload)
        async with running_router(settings, renderer, sock, admin_sock, surroundings):
            if admin_sock:
                urls = addresses(settings, sock, admin_sock)
                logging.getLogger("warmroute.router").info("routing at %s, admin at %s", *urls)
            await stop.wait()

    uvloop.run(serve())
    return 0
