"""Say where a request went or would go, and why its tokens missed."""

import json
import os
from argparse import Namespace
from urllib.parse import quote

from .admin_client import call, printable, read_json
from .flags import Parser, add_admin_client_flags


def configure(parser: Parser) -> None:
    parser.add_argument(
        "request", metavar="REQUEST", help="an x-request-id; or a request body as JSON, in a file, or - for stdin"
    )
    add_admin_client_flags(parser)


def run(args: Namespace) -> int:
    source = args.request
    if source == "-" or source.lstrip().startswith(("{", "[")) or source.endswith(".json") or os.path.exists(source):
        report = call(args, "POST", "/explain", read_json(source))
    else:
        report = call(args, "GET", f"/requests/{quote(source, safe='')}")
    print(json.dumps(report) if args.json else "\n".join(map(printable, report["explanation"])))
    return 0
