"""Show requests and tokens by tenant and model, added up over all routers."""

import json
from argparse import Namespace
from urllib.parse import urlencode

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call
from .tables import table

_COLUMNS = {
    "TENANT": "tenant",
    "MODEL": "model",
    "REQUESTS": "requests",
    "PROMPT": "prompt_tokens",
    "CACHED": "cached_tokens",
    "OUTPUT": "output_tokens",
    "ESTIMATED": "estimated_requests",
    "429S": "rate_limited_requests",
}


def configure(parser: Parser) -> None:
    parser.add_argument("--tenant", help="only this tenant's")
    parser.add_argument("--model", help="only this model's")
    add_admin_client_flags(parser)


def run(args: Namespace) -> int:
    filters = {name: getattr(args, name) for name in ("tenant", "model") if getattr(args, name) is not None}
    report = call(args, "GET", f"/usage?{urlencode(filters)}")
    lines = table(list(_COLUMNS), ([row[name] for name in _COLUMNS.values()] for row in report["usage"]))
    if any(row["estimated"] for row in report["usage"]):
        lines.append("ESTIMATED counts the requests whose tokens are in part the router's own count.")
    print(json.dumps(report) if args.json else "\n".join(lines if report["usage"] else ["There is no usage yet."]))
    return 0
