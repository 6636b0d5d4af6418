"""Stop a running rollout, or else return to the revision before."""

import json
from argparse import Namespace

from .admin_client import call
from .apply import conclude
from .flags import Parser, add_admin_client_flags


def configure(parser: Parser) -> None:
    add_admin_client_flags(parser)
    parser.switch("--wait", "wait until the earlier revision has its traffic back")


def run(args: Namespace) -> int:
    report = call(args, "POST", "/rollout/rollback")
    if report["state"] != "rolled_back":
        return conclude(args, report)
    words = f"Stopped revision {report['history'][-1]['revision']}. Revision {report['revision']} has all the traffic."
    print(json.dumps(report) if args.json else words)
    return 0
