"""List the fleet's revisions, or print one as a fleet file."""

import json
import time
from argparse import Namespace
from typing import Any

from ..config.flag_parser import Parser
from ..config.flag_types import whole
from .admin_client import add_admin_client_flags, call, printable


def configure(parser: Parser) -> None:
    parser.flag("--show", "print the models of this revision", type=whole(1), metavar="N")
    add_admin_client_flags(parser)


def run(args: Namespace) -> int:
    if args.show is None:
        report = call(args, "GET", "/fleet/history")
        text = "\n".join(line for entry in report["history"] for line in _lines(entry, report["revision"]))
    else:
        report = call(args, "GET", f"/fleet?revision={args.show}")
        text = _as_fleet_file(report["models"])
    print(json.dumps(report) if args.json else text)
    return 0


def _lines(entry: dict[str, Any], latest: int) -> list[str]:
    started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["started_at"]))
    facts = [started, f"from {entry['origin']}", entry["outcome"].replace("_", " ")]
    facts += ["in use"] * (entry["revision"] == latest) + ["no longer kept"] * (not entry["kept"])
    details = [*(entry["changes"] or ()), *filter(None, [entry["reason"]])]
    return [f"Revision {entry['revision']}: {', '.join(facts)}", *(f"  {printable(line)}" for line in details)]


def _as_fleet_file(models: list[dict[str, Any]]) -> str:
    import yaml

    return yaml.safe_dump({"version": 1, "models": models}, sort_keys=False).rstrip("\n")
