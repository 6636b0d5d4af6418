"""Add a worker to a running fleet, or remove one."""

import json
from argparse import Namespace
from urllib.parse import quote

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call, printable


def configure(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add = actions.add_parser("add", help="add a URL to a pool that lists its workers; safe to repeat")
    add.add_argument("url", metavar="URL")
    add.add_argument("--model", help="needed if the fleet serves several")
    add.add_argument("--pool", help="needed if the model has several")
    remove = actions.add_parser("remove", help="take a worker out of its pool; its running requests finish")
    remove.add_argument("worker", metavar="WORKER", help="its id or URL")
    for each in (add, remove):
        add_admin_client_flags(each)


def run(args: Namespace) -> int:
    if args.action == "add":
        report = call(args, "POST", "/workers", {"url": args.url, "model": args.model, "pool": args.pool})
        text = f"Added {report['url']}." if report["changes"] else f"{report['url']} is in that pool already."
    else:
        report = call(args, "DELETE", f"/workers/{quote(args.worker, safe='')}")
        text = f"Removed {args.worker}."
    if report["revision"]:
        text += f" The fleet is at revision {report['revision']}."
    print(json.dumps(report) if args.json else printable(text))
    return 0
