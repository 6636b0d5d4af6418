"""Serve a model, with a prefix cache that routers can see."""

import os
import signal
import sys
import threading
from argparse import Namespace
from importlib.util import find_spec

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser


def configure(parser: Parser) -> None:
    from ..config.worker_flags import add_worker_flags

    add_worker_flags(parser)


def require_worker_extra() -> None:
    missing = [name for name in ("torch", "safetensors", "numpy", "llguidance") if find_spec(name) is None]
    if missing:
        raise SetupError(f'the worker needs {missing[0]}: in the checkout, run pip install ".[worker]"')


def run(args: Namespace) -> int:
    require_worker_extra()
    # torch reads this once. On huge pages, a CPU streams the weights about a tenth faster.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if args.stop_with_stdin:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()

    import uvloop

    from worker.library import load_engine_parts
    from worker.net.http import advertised_url, listen
    from worker.net.secret_files import Secret
    from worker.net.tls import server_context
    from worker.rendering.model_files import fetch_model
    from worker.rendering.renderer import Renderer
    from worker.server.main import WorkerSettings, serve_worker
    from worker.server.pin_file import read_pin_file
    from worker.server.served import LoadedModel, ReplyStyle

    settings = WorkerSettings(
        host=args.host,
        id=args.id,
        advertise_url=args.advertise_url and advertised_url(args.advertise_url),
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
    folder = fetch_model(args.model, weights=True, revision=args.revision)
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
        max_model_len=args.max_model_len,
        max_num_seqs=args.max_num_seqs,
        step_timeout_s=args.step_timeout_s,
    )
    parsers = args.tool_call_parser, args.reasoning_parser
    style = ReplyStyle.of(folder, renderer, parts.runner, *parsers, not args.no_generation_config)
    names = tuple(args.served_model_name or [args.model])
    model = LoadedModel(parts, renderer, names, not args.no_request_pins, style)
    uvloop.run(serve_worker(model, sock, settings))
    return 0


def _stop_when_stdin_closes() -> None:
    """The pipe closes when `warmroute up` ends, however it ends."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
