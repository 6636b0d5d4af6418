"""Promote, pause or resume a model's rollout."""

import json
from argparse import Namespace

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call, printable

_ACTIONS = {
    "promote": "end the present step now, without waiting for its gates",
    "pause": "take no further step; a failing gate still rolls back",
    "resume": "go on after a pause",
}


def configure(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, text in _ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text)
        action.add_argument("--model", help="needed while several are rolling out")
        if name == "promote":
            action.switch("--full", "skip all the remaining steps")
        add_admin_client_flags(action)


def run(args: Namespace) -> int:
    body = {"model": args.model} | ({"full": args.full} if args.action == "promote" else {})
    report = call(args, "POST", f"/rollout/{args.action}", body)
    lines = [
        printable(f"{each['model']}: {each['percent']:g}% moved{', and paused' if each['paused'] else ''}.")
        for each in report["models"]
    ]
    print(json.dumps(report) if args.json else "\n".join(lines or [f"Revision {report['revision']} is complete."]))
    return 0
