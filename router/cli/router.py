"""Route requests to running workers."""

import logging
from argparse import Namespace
from typing import TYPE_CHECKING

from ..placement.policies import DEFAULT_POLICY
from .flags import Parser, add_router_flags, number, whole

if TYPE_CHECKING:
    from ..service import RouterSettings


def configure(parser: Parser) -> None:
    parser.flag("--worker-urls", "the workers (default: those with a lease in Redis)", [], many=True, metavar="URL")
    parser.flag("--model", "a hub name or folder, for its tokenizer and chat template")
    parser.flag("--worker-admin-token", "the workers' admin token", metavar="TOKEN")
    parser.flag("--worker-api-key", "the workers' API key, for the router's own calls", metavar="KEY")
    parser.flag("--revision", "the hub revision of --model")
    parser.flag("--chat-template", "the template that the engines were given: a file, or its text", metavar="TEMPLATE")
    parser.flag("--feed-port", "the port of a sidecar on each worker's host", type=whole(1, 65535), metavar="PORT")
    parser.switch("--stream-usage", "ask for usage on every stream, unseen by a client that did not")
    parser.flag("--tokenize-budget-s", "the wait for an engine's /tokenize; 0: never ask", 0.25, type=number(0))
    add_router_flags(parser)


def router_settings(args: Namespace, worker_urls: list[str], worker_admin_token: str | None) -> "RouterSettings":
    from worker.protocol.errors import SetupError
    from worker.protocol.http import normalize_url

    from ..gateway.session_names import DEFAULT_SOURCES
    from ..placement.queue import QueueLimits
    from ..placement.sessions import SessionRules
    from ..service import RouterSettings

    if args.observe and args.policy == DEFAULT_POLICY:
        raise SetupError(f"--observe compares another policy with {DEFAULT_POLICY}: change --policy, or leave it out")
    return RouterSettings(
        worker_urls=[normalize_url(url) for urls in worker_urls for url in urls.split(",") if url],
        redis_url=args.redis_url,
        policy=args.policy or ("least_load" if args.observe else DEFAULT_POLICY),
        admin_token=args.admin_token,
        worker_admin_token=worker_admin_token,
        reply_headers=not args.no_reply_headers,
        queue=QueueLimits(args.queue_size, args.queue_timeout_s),
        sessions=SessionRules(args.session_idle_s, args.session_limit, args.strict_sessions),
        session_sources=args.session_sources or DEFAULT_SOURCES,
        session_cookie=args.session_cookie,
        observe=args.observe,
        record_trace=args.record_trace,
        record_key=args.record_key,
    )


def run(args: Namespace) -> int:
    import uvloop

    from worker.protocol.errors import SetupError
    from worker.protocol.http import base_url, listen, stop_event
    from worker.protocol.model_files import fetch_model
    from worker.protocol.renderer import Renderer

    from ..service import running_router

    if not args.worker_urls and not args.redis_url:
        raise SetupError("name the workers with --worker-urls, or give --redis-url to find them by their leases")
    settings = router_settings(args, args.worker_urls, args.worker_admin_token)
    for name in ("worker_api_key", "feed_port", "stream_usage", "tokenize_budget_s"):
        setattr(settings, name, getattr(args, name))
    if (args.revision or args.chat_template) and not args.model:
        raise SetupError("--revision and --chat-template need --model, for its tokenizer")
    sock, admin_sock = listen(args.host, args.port, "--port"), listen(args.host, args.admin_port, "--admin-port")
    folder = fetch_model(args.model, weights=False, revision=args.revision) if args.model else None
    renderer = Renderer.load(folder, args.chat_template) if folder else None

    async def serve() -> None:
        stop = stop_event()
        async with running_router(settings, renderer, sock, admin_sock):
            logging.getLogger("warmroute.router").info(
                "routing at %s, admin at %s", base_url(sock), base_url(admin_sock)
            )
            await stop.wait()

    uvloop.run(serve())
    return 0
