"""Serve a model, with a prefix cache that routers can see."""

import argparse
import os
import signal
import sys
import threading
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from .flags import (
    Parser,
    add_cache_flags,
    add_listen_flags,
    add_model_flag,
    add_tls_flags,
    number,
    secret,
    whole,
    worker_id,
)


def configure(parser: Parser) -> None:
    add_model_flag(parser)
    parser.flag("--served-model-name", "the names that clients use (default: --model)", many=True, metavar="NAME")
    add_listen_flags(parser, 8000)
    parser.guard("--admin-token-file", "a file that holds the admin token, and may change", metavar="FILE")
    parser.guard("--api-key", "require this key on the inference routes", type=secret, metavar="KEY")
    parser.guard("--api-key-file", "a file that holds that key, and may change", metavar="FILE")
    add_tls_flags(parser)
    parser.flag("--id", "the worker's name in the fleet (default: its host:port)", type=worker_id)
    parser.flag("--advertise-url", "where routers reach it (default: its own address)", metavar="URL")
    add_cache_flags(parser)
    parser.flag("--pin-file", "a YAML or JSON file of prefixes to pin at start-up", type=Path, metavar="FILE")
    parser.switch("--no-request-pins", "refuse `pin_prefix` in requests")
    parser.flag("--device", "auto, cpu, cuda or cuda:N", "auto")
    parser.flag("--gpu-path", "the fastest path to try on a GPU", "graphs", choices=["graphs", "triton", "torch"])
    formats = ["auto", "hermes", "llama3_json", "none"]
    parser.flag("--tool-call-parser", "the format in which the model calls tools", "auto", choices=formats)
    parser.flag("--threads", "CPU threads for the model (default: every core)", type=whole(1, 4096))
    parser.flag("--step-tokens", "the most tokens in one step (default: 8192, or 512 on a CPU)", type=whole(1))
    parser.flag("--drain-s", "after SIGTERM, how long running requests may take", 120.0, type=number(0))
    parser.add_argument("--stop-with-stdin", action="store_true", help=argparse.SUPPRESS)


def require_worker_extra() -> None:
    from worker.protocol.errors import SetupError

    if missing := [name for name in ("torch", "safetensors", "numpy") if find_spec(name) is None]:
        raise SetupError(f'the worker needs {missing[0]}: in the checkout, run pip install ".[worker]"')


def run(args: Namespace) -> int:
    require_worker_extra()
    # torch reads this once. On huge pages, a CPU streams the weights about a tenth faster.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if args.stop_with_stdin:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()

    import uvloop

    from worker.library import load_engine_parts
    from worker.net.http import listen, normalize_url
    from worker.net.secret_files import Secret
    from worker.net.tls import server_context
    from worker.rendering.model_files import fetch_model
    from worker.rendering.renderer import Renderer
    from worker.server.main import WorkerSettings, serve_worker
    from worker.server.pin_file import read_pin_file
    from worker.server.served import LoadedModel
    from worker.server.tool_calls import detect_format

    settings = WorkerSettings(
        host=args.host,
        id=args.id,
        advertise_url=args.advertise_url and normalize_url(args.advertise_url),
        redis_url=args.redis_url,
        fleet=args.fleet,
        admin_token=Secret.from_flags("--admin-token", args.admin_token, args.admin_token_file),
        api_key=Secret.from_flags("--api-key", args.api_key, args.api_key_file),
        tls=server_context(args.tls_cert, args.tls_key),
        pins=read_pin_file(args.pin_file) if args.pin_file else [],
        pin_file=args.pin_file,
        drain_s=args.drain_s,
    )
    sock = listen(args.host, args.port, "--port")
    folder = fetch_model(args.model, weights=True)
    renderer = Renderer.load(folder)
    parts = load_engine_parts(
        folder,
        block_size=args.block_size,
        cache_tokens=args.cache_tokens,
        host_cache_tokens=args.host_cache_tokens,
        eviction=args.eviction,
        pin_budget=args.pin_budget,
        device=args.device,
        dtype=args.dtype,
        step_tokens=args.step_tokens,
        threads=args.threads,
        gpu_path=args.gpu_path,
    )
    parser = args.tool_call_parser
    tool_format = {"auto": detect_format(renderer.tokenizer), "none": None}.get(parser, parser)
    names = tuple(args.served_model_name or [args.model])
    model = LoadedModel(parts, renderer, names, not args.no_request_pins, tool_format)
    uvloop.run(serve_worker(model, sock, settings))
    return 0


def _stop_when_stdin_closes() -> None:
    """The pipe closes when `warmroute up` ends, however it ends."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
