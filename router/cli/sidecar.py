"""Publish the cache of a stock vLLM or SGLang engine to routers."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import keyword, number, secret, whole, worker_id

ENGINES = ["vllm", "sglang"]  # the stock engines' profiles, by name: `--help` must not wait for their import


def configure(parser: Parser) -> None:
    from ..config.setting_flags import add_shared_flag

    parser.flag("--engine", "the engine's kind", ENGINES[0], type=keyword, choices=ENGINES)
    parser.flag("--engine-url", "the engine's HTTP address (default: its usual port on this host)", metavar="URL")
    parser.flag("--engine-api-key", "the engine's API key, if it has one", metavar="KEY")
    parser.flag("--engine-api-key-file", "a file that holds that key, and may change", metavar="FILE")
    parser.flag("--events", "the engine's KV events", "tcp://127.0.0.1:5557", metavar="ENDPOINT")
    parser.switch("--events-bind", "bind --events, for an engine that connects to it")
    parser.flag("--replay", "the engine's replay socket, which fills gaps", metavar="ENDPOINT")
    parser.flag("--ranks", "data-parallel ranks (default: as the engine reports)", type=whole(1, 256), metavar="N")
    parser.flag("--removals", "which copies' removals vLLM announces", "each", type=keyword, choices=["each", "last"])
    parser.flag("--min-block-size", "SGLang's smaller pages are grouped up to this", 64, type=whole(1, 4096))
    parser.flag("--model", "a hub name or a folder, for /cache/lookup and the fingerprint")
    parser.flag("--revision", "the hub revision of --model")
    parser.flag("--chat-template", "the template that the engine was given: a file, or its text", metavar="TEMPLATE")
    parser.flag("--port", "the port for the feed, health and metrics", 8001, type=whole(0, 65535))
    parser.flag("--id", "the worker's name in the fleet (default: the advertised host:port/path)", type=worker_id)
    parser.flag("--advertise-url", "where routers reach the engine (default: --engine-url)", metavar="URL")
    parser.guard("--admin-token", "the bearer token of /cache/*; needed beyond loopback", type=secret, metavar="TOKEN")
    parser.guard("--admin-token-file", "a file that holds the admin token, and may change", metavar="FILE")
    parser.flag("--state-dir", "where the map is kept (default: a temporary folder)", type=Path, metavar="FOLDER")
    parser.flag("--drain-s", "how long to keep publishing after SIGTERM", 0.0, type=number(0), metavar="S")
    for name in ("host", "redis_url", "fleet", "log_level", "log_format"):
        add_shared_flag(parser, name)


def run(args: Namespace) -> int:
    import uvloop

    from worker.engines import STOCK_ENGINES
    from worker.net.http import advertised_url, listen, normalize_url
    from worker.net.secret_files import Secret
    from worker.sidecar.main import load_renderer, serve_sidecar
    from worker.sidecar.mirror import MirrorRules
    from worker.sidecar.settings import SidecarSettings, check_endpoint

    if args.engine_api_key and not (args.engine_api_key.isascii() and args.engine_api_key.isprintable()):
        raise SetupError("--engine-api-key must be printable ASCII")
    if (args.revision or args.chat_template) and not args.model:
        raise SetupError("--revision and --chat-template need --model, for its tokenizer")
    engine = STOCK_ENGINES[args.engine]
    assert engine.cache and engine.default_url
    rules = MirrorRules(False, args.min_block_size) if engine.cache.radix else MirrorRules(args.removals == "each")
    settings = SidecarSettings(
        engine=engine,
        engine_url=normalize_url(args.engine_url or engine.default_url),
        engine_api_key=Secret.from_flags("--engine-api-key", args.engine_api_key or None, args.engine_api_key_file),
        events=check_endpoint(args.events, "--events", binds=args.events_bind),
        events_bind=args.events_bind,
        replay=check_endpoint(args.replay, "--replay", binds=False) if args.replay else None,
        ranks=args.ranks,
        rules=rules,
        host=args.host,
        id=args.id,
        advertise_url=args.advertise_url and advertised_url(args.advertise_url),
        redis_url=args.redis_url,
        fleet=args.fleet,
        admin_token=Secret.from_flags("--admin-token", args.admin_token, args.admin_token_file),
        state_dir=args.state_dir,
        drain_s=args.drain_s,
    )
    if settings.replay == settings.events:
        raise SetupError("--events and --replay must differ: give the engine's `endpoint` and its `replay_endpoint`")
    sock = listen(args.host, args.port, "--port")
    load = partial(load_renderer, args.model, args.revision, args.chat_template) if args.model else None
    uvloop.run(serve_sidecar(settings, sock, load))
    return 0
