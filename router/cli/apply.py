"""Move the fleet to a fleet file's models, step by step."""

import json
import sys
import time
from argparse import Namespace
from typing import Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import whole
from . import plan
from .admin_client import RefusalError, call, printable

POLL_S = 0.3
UNREACHABLE_TIMEOUT_S = 30.0  # how long --wait keeps polling a router that does not answer, as when it restarts


def configure(parser: Parser) -> None:
    plan.configure(parser)
    parser.switch("--wait", "show the rollout's progress, and exit 1 if it is rolled back")
    parser.flag("--if-revision", "refuse unless the fleet is at this revision", type=whole(0), metavar="N")
    add_yes_flag(parser)


def add_yes_flag(parser: Parser) -> None:
    parser.switch("--yes", "on a terminal, do not ask before a model stops being served")


def run(args: Namespace) -> int:
    body = plan.models_body(args.file)
    planned = call(args, "POST", "/rollout/plan", body)
    if_revision = planned["revision"] if confirm_dropping(args, planned) else None
    if args.if_revision is not None or if_revision is not None:
        body["if_revision"] = if_revision if args.if_revision is None else args.if_revision
    report = call(args, "POST", "/rollout", body)
    if not args.json:
        lines = [*(report["changes"] or ["No change to the models."]), *plan.remarks(body, report)]
        print("\n".join(map(printable, lines)), flush=True)
    if report["started"]:
        return report_outcome(args, report)
    if args.json:
        print(json.dumps(report))
    return 0


def confirm_dropping(args: Namespace, planned: dict[str, Any]) -> bool:
    """Says which models would stop being served. True if a person was asked, and has agreed."""
    dropped = planned.get("dropped")
    if not dropped:
        return False
    print(printable(f"This stops serving {', '.join(dropped)}."), file=sys.stderr, flush=True)
    if args.yes or not (sys.stdin and sys.stdin.isatty()):
        return False
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise RefusalError("nothing was changed")
    return True


def report_outcome(args: Namespace, report: dict[str, Any]) -> int:
    """Says what became of the latest revision, after waiting for that if asked to."""
    number = report["history"][-1]["revision"]
    if args.wait:
        report = _follow(args, report, number)
    entry = _entry(report, number)
    if args.json:
        print(json.dumps(report))
    if entry["outcome"] == "rolled_back":
        raise RefusalError(f"revision {number} was rolled back: {entry['reason']}")
    if not args.json:
        state = "rolling out; /rollout shows how far" if entry["outcome"] == "running" else "complete"
        print(f"Revision {number} is {state}.")
    return 0


def progress_line(model: dict[str, Any]) -> str:
    return printable(f"{model['model']}: {model['percent']:g}% moved; {model['message']}")


def _entry(report: dict[str, Any], number: int) -> Any:
    return next((each for each in report["history"] if each["revision"] == number), None)


def _follow(args: Namespace, report: dict[str, Any], number: int) -> dict[str, Any]:
    shown: dict[str, str] = {}
    answered_s = time.monotonic()
    while _entry(report, number)["outcome"] == "running":
        for model in report["models"]:
            line = progress_line(model)
            if model.get("revision", number) == number and shown.get(model["model"]) != line:
                shown[model["model"]] = line
                print(line, file=sys.stderr if args.json else sys.stdout, flush=True)
        time.sleep(POLL_S)
        try:
            latest = call(args, "GET", "/rollout")
            if _entry(latest, number) is None:
                raise SetupError(f"the router no longer knows revision {number}: its state folder or Redis has lost it")
            report = latest
            answered_s = time.monotonic()
        except SetupError:
            if time.monotonic() - answered_s > UNREACHABLE_TIMEOUT_S:
                raise
    return report
