"""Show what applying a fleet file would change."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from .admin_client import call, printable
from .flags import Parser, add_admin_client_flags


def configure(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path)
    add_admin_client_flags(parser)


def models_body(path: Path) -> dict[str, Any]:
    """Only the models travel. The other sections are each router's own, and hold its secrets."""
    import msgspec

    from ..config.reader import read_fleet_file

    return {"models": msgspec.to_builtins(read_fleet_file(path).models)}


def run(args: Namespace) -> int:
    report = call(args, "POST", "/rollout/plan", models_body(args.file))
    lines = report["changes"] or [f"No change to the models of revision {report['revision']}."]
    if report["running"]:
        lines = [*lines, f"Revision {report['running']} is still rolling out, so nothing can be applied yet."]
    print(json.dumps(report) if args.json else "\n".join(map(printable, lines)))
    return 0
