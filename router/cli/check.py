"""Check a fleet file, without calling any server."""

import io
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from .admin_client import printable

if TYPE_CHECKING:
    from ..config.schema import ModelSpec


def configure(parser: Parser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="the fleet file")
    parser.switch("--json", "print JSON")
    parser.switch("--schema", "print the file's JSON Schema, for editors")


def run(args: Namespace) -> int:
    from msgspec import to_builtins

    from ..config.json_schema import json_schema
    from ..config.problems import FleetFileError, Problem, UnreadableFileError
    from ..config.reader import read_with_warnings

    if args.schema == (args.file is not None):
        raise SetupError("give either a fleet file or --schema")
    if args.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    status = 0
    errors: list[Problem] = []
    warnings: list[Problem] = []
    models = []
    try:
        file, warnings = read_with_warnings(args.file)
        models = [_summary(model) for model in file.models]
    except FleetFileError as error:
        status = 2 if isinstance(error, UnreadableFileError) else 1
        errors = list(error.problems)
    if args.json:
        problems = {"errors": to_builtins(errors), "warnings": to_builtins(warnings)}
        print(json.dumps({"ok": status == 0, **problems, "models": models}, indent=2))
        return status
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    for line in [*map(str, errors), *(f"warning: {warning}" for warning in warnings)]:
        print(printable(line), file=sys.stderr)
    if status == 0:
        print(printable(f"{args.file} is valid"))
    for model in models:
        extras = "".join(f"; {key}: {', '.join(model[key])}" for key in ("aliases", "pins") if model[key])
        print(printable(f"  model {model['name']}{extras}"))
        for pool in model["pools"]:
            print(printable(f"    pool {pool['name']}: {pool['share']:.1%} of traffic, workers by {pool['found_by']}"))
    return status


def _summary(model: "ModelSpec") -> dict[str, Any]:
    """Only names: a check's output ends up in logs, and any other value may have come from a secret."""
    from ..config.rules import discovery_methods

    total = sum(pool.weight for pool in model.pools)
    pools = [
        {"name": pool.name, "share": pool.weight / total, "found_by": discovery_methods(pool)[0]}
        for pool in model.pools
    ]
    return {"name": model.name, "aliases": model.aliases, "pools": pools, "pins": [pin.name for pin in model.pins]}
