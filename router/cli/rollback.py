"""Stop the running rollouts, or else undo the latest revision. Safe to repeat."""

import json
from argparse import Namespace
from typing import Any

from ..config.flag_parser import Parser
from ..config.flag_types import whole
from .admin_client import add_admin_client_flags, call, printable
from .apply import add_yes_flag, confirm_dropping, report_outcome


def configure(parser: Parser) -> None:
    add_admin_client_flags(parser)
    parser.flag("--to", "return to this revision, which `warmroute history` lists", type=whole(1), metavar="N")
    parser.add_argument("--model", help="stop only this model's rollout")
    parser.switch("--dry-run", "only show what would change")
    parser.switch("--wait", "wait until the earlier revision has its traffic back")
    add_yes_flag(parser)


def run(args: Namespace) -> int:
    body = {name: getattr(args, name) for name in ("to", "model") if getattr(args, name) is not None}
    report = call(args, "POST", "/rollout/rollback/plan", body)
    if not args.dry_run:
        confirm_dropping(args, report)
        report = call(args, "POST", "/rollout/rollback", body)
    if not args.json:
        print("\n".join(map(printable, _lines(report, args))), flush=True)
    is_returning = any(
        entry["origin"] == "rollback" and entry["outcome"] == "running" for entry in report["history"][-1:]
    )
    if not args.dry_run and (report["started"] or is_returning):
        return report_outcome(args, report)
    if args.json:
        print(json.dumps(report))
    return 0


def _lines(report: dict[str, Any], args: Namespace) -> list[str]:
    if report["changes"] or report["stopped"] or report["started"]:
        stopped = [f"{'Would stop' if args.dry_run else 'Stopped'} revision {each}." for each in report["stopped"]]
        if stopped and not (args.dry_run or report["started"] or report["target"]):
            stopped[-1] += f" Revision {report['revision']} has all the traffic."
        return [*report["changes"], *stopped]
    if args.to:
        return [f"Nothing to do: the fleet has the models of revision {args.to}."]
    if args.model:
        return [f"Nothing to do: {args.model} has no rollout to stop."]
    return ["Nothing to do: the latest change is a rollback already. To go further, give --to a revision."]
