"""Show what applying a fleet file would change."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..config.flag_parser import Parser
from .admin_client import add_admin_client_flags, call, printable


def configure(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path)
    add_admin_client_flags(parser)


def models_body(path: Path) -> dict[str, Any]:
    """Only the models travel. The other sections are each router's own and hold secrets, so they go as digests."""
    import msgspec

    from ..config.own_settings import setting_digests
    from ..config.reader import read_fleet_file

    file = read_fleet_file(path)
    return {"models": msgspec.to_builtins(file.models), "setting_digests": setting_digests(file)}


def remarks(body: dict[str, Any], report: dict[str, Any]) -> list[str]:
    keys_stay = report.get("has_access") and not body["setting_digests"]
    return ["The file has only models, so the router's tenants and keys stay as they are."] if keys_stay else []


def run(args: Namespace) -> int:
    body = models_body(args.file)
    report = call(args, "POST", "/rollout/plan", body)
    lines = report["changes"] or [f"No change to the models of revision {report['revision']}."]
    lines += remarks(body, report)
    if report["running"]:
        lines = [
            *lines,
            f"Revision {report['running']} is still rolling out a model that this would change.",
        ]
    print(json.dumps(report) if args.json else "\n".join(map(printable, lines)))
    return 0
