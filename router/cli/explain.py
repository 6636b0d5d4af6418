"""Say where a request went or would go, and why its tokens missed."""

import json
import os
from argparse import Namespace
from urllib.parse import quote

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call, printable, read_json


def configure(parser: Parser) -> None:
    parser.add_argument(
        "request", metavar="REQUEST", help="an x-request-id; or a request body as JSON, in a file, or - for stdin"
    )
    parser.add_argument("--tenant", metavar="NAME", help="for a body: the tenant that would send it")
    add_admin_client_flags(parser)


def run(args: Namespace) -> int:
    source = args.request
    if source == "-" or source.lstrip().startswith(("{", "[")) or source.endswith(".json") or os.path.exists(source):
        query = f"?tenant={quote(args.tenant, safe='')}" if args.tenant else ""
        report = call(args, "POST", f"/explain{query}", read_json(source))
    else:
        report = call(args, "GET", f"/requests/{quote(source, safe='')}")
    print(json.dumps(report) if args.json else "\n".join(map(printable, report["explanation"])))
    return 0
