"""Run an OpenAI batch file through a router, in an order that lets the caches hit."""

import contextlib
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import number, whole
from . import studies
from .admin_client import printable

LOG_INTERVAL_S = 10.0


def configure(parser: Parser) -> None:
    parser.add_argument("input", metavar="INPUT", type=Path, help="JSON Lines with custom_id, method, url and body")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a later run does what this lacks")
    parser.flag("--url", "the router's inference port", "http://127.0.0.1:30000")
    parser.flag("--api-key", "sent as a bearer token", metavar="KEY")
    parser.flag("--max-in-flight", "the most requests at once", 2048, type=whole(1, 100_000), metavar="N")
    waits = "the longest wait for one reply, or for the router to serve anything"
    parser.flag("--timeout-s", waits, 1800.0, type=number(0.001), metavar="SECONDS")
    parser.switch("--json", "print the summary as JSON")


def run(args: Namespace) -> int:
    import sqlite3

    import uvloop

    from worker.net.http import allow_many_sockets

    from ..tools.batch.output import Output
    from ..tools.batch.sender import Sender, Target
    from ..tools.batch.store import RowStore
    from ..tools.http_client import trusted

    url, api_key = studies.base_url(args.url), studies.checked_api_key(args)
    if os.path.exists(args.output) and os.path.exists(args.input) and args.output.samefile(args.input):
        raise SetupError("--output names the input itself: choose another file")
    allow_many_sockets()
    started_s = time.monotonic()
    try:
        with contextlib.ExitStack() as stack:
            store = stack.enter_context(contextlib.closing(RowStore()))
            store.read(args.input)
            output = stack.enter_context(contextlib.closing(Output(args.output, store)))
            earlier, earlier_failed = store.count_done()
            advance = stack.enter_context(studies.progress("batch", store.total - earlier))
            target = Target(url, api_key, trusted(None), args.max_in_flight, args.timeout_s)
            sender = Sender(target, output, advance if sys.stderr.isatty() else _logging(earlier, store.total))
            if earlier < store.total:
                uvloop.run(sender.run(store.pending()))
    except* sqlite3.OperationalError as errors:
        error = errors.exceptions[0]
        raise SetupError(f"cannot keep the rows in a temporary file ({error}): set TMPDIR to a larger disk") from None
    counts = sender.counts
    summary = {
        "rows": store.total,
        "done_before": earlier,
        "served": counts["served"],
        "failed": counts["failed"] + earlier_failed,
        "hit_rate": counts["cached_tokens"] / counts["prompt_tokens"] if counts["prompt_tokens"] else None,
        "duration_s": time.monotonic() - started_s,
    }
    hits = "" if summary["hit_rate"] is None else f" The caches served {summary['hit_rate']:.1%} of the prompt tokens."
    text = "{rows:,} rows: {done_before:,} were done before, {served:,} served now, {failed:,} failed."
    print(json.dumps(summary) if args.json else text.format_map(summary) + hits)
    if summary["failed"]:
        first = f". The first: {sender.first_failure}" if sender.first_failure else ""
        print(
            printable(f"warmroute batch: {args.output} has the error of each row that failed{first}"), file=sys.stderr
        )
    return 1 if summary["failed"] else 0


def _logging(done: int, total: int) -> Callable[[], None]:
    """Progress for a log, where there is no terminal."""
    logged_s = time.monotonic()

    def advance() -> None:
        nonlocal done, logged_s
        done += 1
        if time.monotonic() - logged_s >= LOG_INTERVAL_S:
            logged_s = time.monotonic()
            print(f"{done:,} of {total:,} rows are done", file=sys.stderr, flush=True)

    return advance
