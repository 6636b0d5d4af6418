"""List the sticky sessions, or end one."""

import json
from argparse import Namespace
from urllib.parse import quote, urlencode

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call, printable
from .tables import table


def configure(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="count each worker's sessions; --json also lists the latest")
    remove = actions.add_parser("remove", help="place a session's next request afresh; safe to repeat")
    remove.add_argument("name", metavar="NAME", help="as its client sends it")
    remove.add_argument("--tenant", metavar="NAME", help="whose it is; needed if there are several")
    remove.add_argument("--model", help="only on this model")
    for each in (listing, remove):
        add_admin_client_flags(each)


def run(args: Namespace) -> int:
    if args.action == "list":
        report = call(args, "GET", "/sessions")
        lines = table(["WORKER", "SESSIONS"], sorted(report["by_worker"].items()))
        text = "\n".join(lines) if report["by_worker"] else "There are no sessions."
    else:
        query = urlencode({name: getattr(args, name) for name in ("tenant", "model") if getattr(args, name)})
        report = call(args, "DELETE", f"/sessions/{quote(args.name, safe='')}?{query}")
        absent = f"There is no session named {args.name}. With several tenants, give --tenant."
        text = printable(f"Removed {args.name}." if report["removed"] else absent)
    print(json.dumps(report) if args.json else text)
    return 0
