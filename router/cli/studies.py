"""What `simulate`, `replay` and `size` share: the trace and its flags, progress, and the outputs."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import keyword, number, whole
from .admin_client import printable

if TYPE_CHECKING:
    from ..tools.simulator.results import Study
    from ..tools.simulator.trace import Trace

WORKLOAD_NAMES = ("chat", "agent", "agent_sessions", "documents", "no_reuse")
GENERATED_REQUESTS = 5000
MAX_GENERATED_REQUESTS = 1_000_000
MAX_DAYS = 7


def add_study_flags(parser: Parser) -> None:
    sources = f"a trace file, - for stdin, or a workload: {', '.join(WORKLOAD_NAMES)}"
    parser.add_argument("trace", metavar="TRACE", help=sources)
    parser.flag("--speed", "play the trace this many times faster", 1.0, type=number(1e-6))
    limit = f"use only the first N (default: all of a file, or {GENERATED_REQUESTS} of a workload)"
    parser.flag("--requests", limit, type=whole(1), metavar="N")
    parser.flag("--shrink", "divide every length by this, keeping the sharing", 1, type=whole(1), metavar="FACTOR")
    parser.flag("--trace-block-size", "tokens for each hash id (default: detected)", type=whole(1), metavar="N")
    parser.flag("--seed", "the seed of every random choice, a workload's included", 0, type=whole(0))
    parser.flag("--report", "write a page of charts", type=Path, metavar="FILE.html")
    parser.switch("--json", "print JSON")


def load_trace(args: Namespace) -> "Trace":
    from ..tools.simulator.trace import Trace, read_trace, shrink

    if keyword(args.trace) in WORKLOAD_NAMES and (os.path.isdir(args.trace) or not os.path.exists(args.trace)):
        trace = _generated(args)
    elif args.trace == "-":
        trace = read_trace(Path("/dev/stdin"), args.trace_block_size)
    elif os.path.exists(args.trace):
        trace = read_trace(Path(args.trace), args.trace_block_size)
    else:
        raise SetupError(f"{args.trace!r} is neither a file nor a workload ({', '.join(WORKLOAD_NAMES)})")
    trace = shrink(Trace(trace.block_size, trace.requests[: args.requests]), args.shrink)
    days = trace.requests[-1].arrival_s / args.speed / 86_400
    if days > MAX_DAYS:
        raise SetupError(
            f"the trace would last {days:,.1f} days, over the limit of {MAX_DAYS}: "
            "check that its timestamps are milliseconds, or change --speed or --requests"
        )
    return trace


def _generated(args: Namespace) -> "Trace":
    """Passes through records, so that it runs exactly as the file from `warmroute generate` does."""
    from ..tools.simulator.trace import as_records, assemble
    from ..tools.simulator.workloads import generate

    if args.trace_block_size:
        raise SetupError(f"--trace-block-size describes a file, and {args.trace} is a generated workload")
    requests = args.requests or GENERATED_REQUESTS
    if requests > MAX_GENERATED_REQUESTS:
        raise SetupError(f"--requests is over the limit of {MAX_GENERATED_REQUESTS} for a workload")
    records = as_records(generate(keyword(args.trace), requests, args.seed))
    return assemble(args.trace, ((args.trace, record) for record in records))


def base_url(url: str) -> str:
    """Also takes the address of a route, such as http://host/v1/chat/completions."""
    from worker.net.http import normalize_url

    return normalize_url(url.strip().rstrip("/").removesuffix("/completions").removesuffix("/chat"))


def checked_api_key(args: Namespace) -> str:
    api_key = (args.api_key or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise SetupError("--api-key must be printable ASCII")
    return api_key


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {printable(path)}: {error.strerror}") from None


def check_report_path(args: Namespace) -> None:
    """Fails now if --report cannot be written, and not after a long run. It leaves the path as it was."""
    if args.report is None:
        return
    with writing(args.report):
        existed = os.path.lexists(args.report)
        args.report.open("ab").close()
        if not existed:
            args.report.unlink()
        elif os.path.exists(args.trace) and args.report.samefile(args.trace):
            raise SetupError("--report names the trace itself: choose another file")


@contextmanager
def progress(label: str, requests: int) -> Iterator[Callable[[], None]]:
    """Shows a progress bar on a terminal. Call what it yields as each request ends."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=requests)
        yield lambda: bar.advance(task)


def describe_play(args: Namespace, trace: "Trace") -> str:
    shrunk = f", lengths divided by {args.shrink}" if args.shrink > 1 else ""
    return f"{len(trace.requests):,} requests at speed {args.speed:g}{shrunk}"


def trace_name(args: Namespace) -> str:
    return printable(Path(args.trace).name)


def show(args: Namespace, study: "Study", document: dict[str, Any], remarks: list[str]) -> None:
    from ..tools.simulator.report import render

    heading = f"{'Simulated' if study.simulated else 'Measured'}: {study.trace_name}, {study.setting}"
    lines = [heading, "", *aligned(study.table()), "", *filter(None, [study.verdict()]), *study.notes(), *remarks]
    publish(args, document, lines, lambda: render(study))


def publish(args: Namespace, document: dict[str, Any], lines: list[str], page: Callable[[], str]) -> None:
    """Prints first, so that a full disk does not cost the figures."""
    text = json.dumps(document) if args.json else "\n".join(map(printable, lines))
    with suppress(BrokenPipeError):  # the report and the exit status are still wanted
        print(text, flush=True)
    if args.report:
        with writing(args.report):
            args.report.write_text(page(), encoding="utf-8", errors="replace")


def aligned(rows: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
