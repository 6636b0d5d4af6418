"""Send a worker nothing new, and let its requests finish."""

import json
import time
from argparse import Namespace

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call, printable

POLL_S = 0.3


def add_worker_argument(parser: Parser) -> None:
    parser.add_argument("worker", metavar="WORKER", help="its id or URL")
    text = "on this router alone, until it restarts; works while Redis is down"
    parser.add_argument("--local", action="store_true", help=text)
    add_admin_client_flags(parser)


def configure(parser: Parser) -> None:
    add_worker_argument(parser)
    parser.switch("--wait", "wait until it has no request left")


def run(args: Namespace) -> int:
    report = call(args, "POST", "/drain", {"worker": args.worker, "local": args.local})
    while args.wait and _in_flight(args, report["workers"]):
        time.sleep(POLL_S)
    state = "drained" if args.wait else "draining"
    text = f"{', '.join(report['workers'])}: {state}{', on this router alone' if args.local else ''}."
    print(json.dumps(report) if args.json else printable(text))
    return 0


def _in_flight(args: Namespace, ids: list[str]) -> int:
    workers = call(args, "GET", "/workers")["workers"]
    return sum(worker["in_flight"] + worker["other_in_flight"] for worker in workers if worker["id"] in ids)
