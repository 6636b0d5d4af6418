"""Move the fleet to a fleet file's models, step by step."""

import json
import sys
import time
from argparse import Namespace
from typing import Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from . import plan
from .admin_client import RefusalError, call, printable

POLL_S = 0.3
UNREACHABLE_TIMEOUT_S = 30.0  # how long --wait keeps polling a router that does not answer, as when it restarts


def configure(parser: Parser) -> None:
    plan.configure(parser)
    parser.switch("--wait", "show the rollout's progress, and exit 1 if it is rolled back")


def run(args: Namespace) -> int:
    body = plan.models_body(args.file)
    report = call(args, "POST", "/rollout", body)
    if not args.json:
        lines = [*(report["changes"] or ["No change to the models."]), *plan.remarks(body, report)]
        print("\n".join(map(printable, lines)), flush=True)
    if report["started"]:
        return report_outcome(args, report)
    if args.json:
        print(json.dumps(report))
    return 0


def report_outcome(args: Namespace, report: dict[str, Any]) -> int:
    """Says what became of the latest revision, after waiting for that if asked to."""
    number = report["history"][-1]["revision"]
    if args.wait:
        report = _follow(args, report, number)
    entry = next(each for each in report["history"] if each["revision"] == number)
    if args.json:
        print(json.dumps(report))
    if entry["outcome"] == "rolled_back":
        raise RefusalError(f"revision {number} was rolled back: {entry['reason']}")
    if not args.json:
        state = "rolling out; /rollout shows how far" if entry["outcome"] == "running" else "complete"
        print(f"Revision {number} is {state}.")
    return 0


def _follow(args: Namespace, report: dict[str, Any], number: int) -> dict[str, Any]:
    shown: dict[str, str] = {}
    answered_s = time.monotonic()
    while report["target"] == number or all(each["revision"] != number for each in report["history"]):
        for model in report["models"]:
            line = printable(f"{model['model']}: {model['percent']:g}% moved; {model['message']}")
            if shown.get(model["model"]) != line:
                shown[model["model"]] = line
                print(line, file=sys.stderr if args.json else sys.stdout, flush=True)
        time.sleep(POLL_S)
        try:
            report = call(args, "GET", "/rollout")
            if all(each["revision"] != number for each in report["history"]):
                raise SetupError(f"the router no longer knows revision {number}: its state folder or Redis has lost it")
            answered_s = time.monotonic()
        except SetupError:
            if time.monotonic() - answered_s > UNREACHABLE_TIMEOUT_S:
                raise
    return report
