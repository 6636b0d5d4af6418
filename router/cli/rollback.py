"""Stop a running rollout, or else return to the revision before."""

import json
from argparse import Namespace

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call
from .apply import report_outcome


def configure(parser: Parser) -> None:
    add_admin_client_flags(parser)
    parser.switch("--wait", "wait until the earlier revision has its traffic back")


def run(args: Namespace) -> int:
    report = call(args, "POST", "/rollout/rollback")
    if report["state"] != "rolled_back":
        return report_outcome(args, report)
    text = f"Stopped revision {report['history'][-1]['revision']}. Revision {report['revision']} has all the traffic."
    print(json.dumps(report) if args.json else text)
    return 0
