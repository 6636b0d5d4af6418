"""Show what the fleet's caches hold, or empty them."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlencode

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call, printable
from .tables import table

PAGE_BLOCKS = 10_000
_COLUMNS = {
    "WORKER": "id",
    "INDEX": "index",
    "BLOCK": "block_size",
    "CACHED": "cached_blocks",
    "CAPACITY": "capacity_blocks",
    "PINNED": "pinned_blocks",
    "EVICTED": "evicted_blocks",
}


def configure(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    stats = actions.add_parser("stats", help="each worker's cached, pinned and evicted blocks")
    blocks = actions.add_parser("blocks", help="the hash of every block that one worker holds")
    blocks.add_argument("worker", metavar="WORKER", nargs="?", help="its id or URL; needed if there are several")
    request = actions.add_parser("request", help="the block hashes of a recent request")
    request.add_argument("request", metavar="ID", help="its x-request-id")
    reset = actions.add_parser("reset", help="empty the caches of a model's engines")
    reset.add_argument("--model", help="needed where there are several")
    for each in (stats, blocks, request, reset):
        add_admin_client_flags(each)


def run(args: Namespace) -> int:
    if args.action == "stats":
        report = call(args, "GET", "/cache/stats")
        lines = table(list(_COLUMNS), ([each[name] for name in _COLUMNS.values()] for each in report["workers"]))
        lines.append(f"{report['hit_tokens']:,} tokens hit and {report['miss_tokens']:,} missed, on this router.")
    elif args.action == "reset":
        report = call(args, "POST", "/cache/reset", {"model": args.model})
        lines = [f"Emptied the caches of {len(report['workers'])} worker(s)."]
    elif args.action == "blocks":
        pages = list(_pages(args))
        report = pages[-1] | {"blocks": [block for page in pages for block in page["blocks"]]}
        lines = [f"{each['hash']} {each['tier']}{' pinned' * each['pinned']}" for each in report["blocks"]]
    else:
        report = call(args, "GET", f"/cache/requests/{quote(args.request, safe='')}")
        cached = "an unknown number" if report["cached_tokens"] is None else report["cached_tokens"]
        summary = f"{report['prompt_tokens']} tokens, {cached} of them cached, on {report['worker'] or 'no worker'}"
        lines = [printable(summary), *report["block_hashes"]]
    if args.json or lines:
        print(json.dumps(report) if args.json else "\n".join(lines))
    return 0


def _pages(args: Namespace) -> Iterator[dict[str, Any]]:
    query = {"limit": PAGE_BLOCKS} | ({"worker": args.worker} if args.worker else {})
    while True:
        page = call(args, "GET", f"/cache/blocks?{urlencode(query)}")
        yield page
        if not page["next"]:
            return
        query["cursor"] = page["next"]
