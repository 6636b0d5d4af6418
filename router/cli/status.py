"""Show the fleet: its workers, hit rate, pins, rollout and recent requests."""

import contextlib
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import number
from .admin_client import RefusalError, add_admin_client_flags, call


def configure(parser: Parser) -> None:
    parser.switch("--watch", "keep showing it until Ctrl-C")
    parser.flag("--interval-s", "with --watch, the time between two readings", 2.0, type=number(0.05), metavar="S")
    add_admin_client_flags(parser)


def run(args: Namespace) -> int:
    from rich.console import Console
    from rich.live import Live

    from .status_text import status_text

    reports = _readings(args, _read(args))
    console = Console(highlight=False, force_terminal=sys.stdout.isatty(), soft_wrap=True)
    charts = console.is_terminal and console.encoding == "utf-8"
    if args.json:
        for report in reports:
            console.out(json.dumps(report))
    elif args.watch and console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for report in reports:
                live.update(status_text(report, console.height // 3, charts=charts), refresh=True)
    else:
        for report in reports:
            console.print(status_text(report, None, charts=charts), end="\n\n" if args.watch else "\n")
    return 0


def _read(args: Namespace) -> dict[str, Any]:
    """With several routers, the text also shows their usage, which is the one count that they add up."""
    report: dict[str, Any] = call(args, "GET", "/status")
    if not args.json and report["stats"]["routers"] > 1 and report["stats"]["redis"] != "down":
        with contextlib.suppress(RefusalError, SetupError):
            report |= call(args, "GET", "/usage")
    return report


def _readings(args: Namespace, first: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """With --watch, a failed reading is shown and the next is tried, since the router may be restarting."""
    yield first
    while args.watch:
        time.sleep(args.interval_s)
        try:
            yield _read(args)
        except SetupError as error:
            yield {"error": str(error)}
