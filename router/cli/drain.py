"""Send a worker nothing new, and let its requests finish."""

import json
import time
from argparse import Namespace

from .admin_client import call, printable
from .flags import Parser, add_admin_client_flags

POLL_S = 0.3


def add_worker_argument(parser: Parser) -> None:
    parser.add_argument("worker", metavar="WORKER", help="its id or URL")
    add_admin_client_flags(parser)


def configure(parser: Parser) -> None:
    add_worker_argument(parser)
    parser.switch("--wait", "wait until it has no request left")


def run(args: Namespace) -> int:
    report = call(args, "POST", "/drain", {"worker": args.worker})
    while args.wait and _requests(args, report["workers"]):
        time.sleep(POLL_S)
    words = f"{', '.join(report['workers'])}: {'drained' if args.wait else 'draining'}."
    print(json.dumps(report) if args.json else printable(words))
    return 0


def _requests(args: Namespace, ids: list[str]) -> int:
    workers = call(args, "GET", "/workers")["workers"]
    return sum(worker["in_flight"] + worker["other_in_flight"] for worker in workers if worker["id"] in ids)
