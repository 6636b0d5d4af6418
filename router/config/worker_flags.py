"""The flags of `warmroute worker`. They are here because a fleet file's `local.args` are checked against them."""

from argparse import SUPPRESS
from pathlib import Path

from worker.rendering.model_files import DEFAULT_MODEL

from .flag_parser import Parser
from .flag_types import keyword, number, secret, whole, worker_id
from .setting_flags import add_shared_flag


def add_worker_flags(parser: Parser) -> None:
    add_model_flag(parser)
    parser.flag("--revision", "the hub revision of --model: a branch, a tag or a commit")
    parser.flag("--served-model-name", "the names that clients use (default: --model)", many=True, metavar="NAME")
    add_shared_flag(parser, "port", 8000)
    for name in ("host", "redis_url", "fleet", "log_level", "log_format", "tls_cert", "tls_key", "admin_token"):
        add_shared_flag(parser, name)
    parser.guard("--admin-token-file", "a file that holds the admin token, and may change", metavar="FILE")
    parser.guard("--api-key", "require this key on the inference routes", type=secret, metavar="KEY")
    parser.guard("--api-key-file", "a file that holds that key, and may change", metavar="FILE")
    parser.flag("--id", "the worker's name in the fleet (default: its host:port)", type=worker_id)
    parser.flag("--advertise-url", "where routers reach it (default: its own address)", metavar="URL")
    add_cache_flags(parser)
    parser.flag("--pin-file", "a YAML or JSON file of prefixes to pin at start-up", type=Path, metavar="FILE")
    parser.switch("--no-request-pins", "refuse `pin_prefix` in requests")
    parser.flag("--device", "auto, cpu, cuda or cuda:N", "auto")
    parser.flag("--gpu-path", "the fastest path to try on a GPU", "graphs", choices=["graphs", "triton", "torch"])
    formats = ["auto", "hermes", "llama3_json", "mistral", "none"]
    parser.flag("--tool-call-parser", "the format in which the model calls tools", "auto", choices=formats)
    parser.flag("--reasoning-parser", "the format of the model's reasoning", "auto", choices=["auto", "think", "none"])
    parser.switch("--no-generation-config", "take no sampling defaults from the model's generation_config.json")
    parser.flag("--max-model-len", "the longest context, in tokens (default: the model's own)", type=whole(2))
    parser.flag("--max-num-seqs", "the most requests that run at once", 256, type=whole(1, 4096))
    hung = "a step that takes longer fails /health (default: 60, or 300 on a CPU)"
    parser.flag("--step-timeout-s", hung, type=number(0.1))
    parser.flag("--threads", "CPU threads for the model (default: every core)", type=whole(1, 4096))
    parser.flag("--step-tokens", "the most tokens in one step (default: 8192, or 512 on a CPU)", type=whole(1))
    parser.flag("--drain-s", "after SIGTERM, how long running requests may take", 120.0, type=number(0))
    parser.add_argument("--stop-with-stdin", action="store_true", help=SUPPRESS)


def add_model_flag(parser: Parser) -> None:
    parser.flag("--model", "a hub name or a folder", DEFAULT_MODEL)


def add_cache_flags(parser: Parser) -> None:
    """`warmroute up` takes these too, and passes them on."""
    parser.flag("--block-size", "tokens in a cache block", 16, type=whole(1, 4096))
    parser.flag("--cache-tokens", "a worker's cache (default: free GPU memory, or 32768 on a CPU)", type=whole(1))
    parser.flag("--host-cache-tokens", "a second tier in host memory", 0, type=whole(0))
    parser.flag("--pin-budget", "the share of the cache that pins may hold", 0.5, type=number(0, 1))
    parser.flag("--eviction", "which blocks leave first", "adaptive", type=keyword, choices=["adaptive", "lru"])
    parser.flag("--dtype", "auto, float32, bfloat16 or float16", "auto")
