"""Write a trace of a generated workload."""

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from ..config.flag_parser import Parser
from ..config.flag_types import keyword, number, whole
from .studies import GENERATED_REQUESTS, MAX_GENERATED_REQUESTS, WORKLOAD_NAMES, writing


def configure(parser: Parser) -> None:
    parser.add_argument(
        "workload", metavar="WORKLOAD", type=keyword, choices=WORKLOAD_NAMES, help=", ".join(WORKLOAD_NAMES)
    )
    parser.flag("--requests", "how many", GENERATED_REQUESTS, type=whole(1, MAX_GENERATED_REQUESTS), metavar="N")
    parser.flag("--load", "how often conversations start; 1 keeps eight workers busy", 1.0, type=number(0.001, 100))
    parser.flag("--seed", "the seed of every random choice", 0, type=whole(0))
    parser.flag("--output", "the file, gzipped if it ends in .gz (default: stdout)", type=Path, metavar="FILE")


def run(args: Namespace) -> int:
    import gzip

    from ..tools.simulator.trace import as_lines
    from ..tools.simulator.workloads import generate

    lines = as_lines(generate(args.workload, args.requests, args.seed, args.load))
    if args.output and str(args.output) != "-":
        opener = gzip.open if args.output.suffix.lower() == ".gz" else open
        with writing(args.output), opener(args.output, "wb") as file:
            file.writelines(lines)
        return 0
    with suppress(BrokenPipeError):  # a reader that wants only the start of a trace is no failure
        sys.stdout.buffer.writelines(lines)
    return 0
