"""Say where a request went or would go, and why its tokens missed."""

import json
import os
import re
import shlex
from argparse import Namespace
from typing import Any
from urllib.parse import quote

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from .admin_client import RefusalError, add_admin_client_flags, call, printable, read_json

_ID = re.compile(r"[\w.:-]*\d[\w.:-]*", re.ASCII)  # what is more likely an id than a prompt


def configure(parser: Parser) -> None:
    parser.add_argument(
        "request", metavar="REQUEST", help="an x-request-id; or a request body as JSON, in a file, or - for stdin"
    )
    parser.add_argument("--tenant", metavar="NAME", help="for a body: the tenant that would send it")
    add_admin_client_flags(parser)


def _routers(args: Namespace) -> list[Namespace]:
    return [Namespace(**vars(args) | {"admin_url": url.strip()}) for url in args.admin_url.split(",")]


def _find(args: Namespace, request_id: str) -> Any:
    """Asks each router of --admin-url in turn, since only the one that served a request knows it."""
    errors: list[Exception] = []
    for router in _routers(args):
        try:
            return call(router, "GET", f"/requests/{quote(request_id, safe='')}")
        except (RefusalError, SetupError) as error:
            errors.append(error)
    if unreached := [error for error in errors if isinstance(error, SetupError)]:
        raise unreached[0]
    hint = "Give --admin-url several addresses, with commas, to ask several routers."
    if not _ID.fullmatch(request_id):
        body = json.dumps({"messages": [{"role": "user", "content": request_id[:200]}]})
        hint = f"To see where a prompt would go, give a request's JSON body: warmroute explain {shlex.quote(body)}"
    raise RefusalError(f"{errors[0]}. {hint}")


def run(args: Namespace) -> int:
    source = args.request
    if source == "-" or source.lstrip().startswith(("{", "[")) or source.endswith(".json") or os.path.exists(source):
        query = f"?tenant={quote(args.tenant, safe='')}" if args.tenant else ""
        report = call(_routers(args)[0], "POST", f"/explain{query}", read_json(source))
    else:
        report = _find(args, source)
    print(json.dumps(report) if args.json else "\n".join(map(printable, report["explanation"])))
    return 0
