"""Play the same chats through round robin and through cache-aware routing, on this machine."""

import json
import sys
from argparse import Namespace
from typing import Any

from ..config.flag_parser import Parser
from ..config.flag_types import whole
from .studies import aligned, progress
from .worker import require_worker_extra

POLICIES = ("round_robin", "cache_aware")
_ROWS = {
    "hit_rate": ("hit rate", "{:.1%}"),
    "computed_tokens": ("prompt tokens computed", "{:,}"),
    "ttft_mean_s": ("first token, mean", "{:.3f} s"),
    "ttft_p50_s": ("first token, p50", "{:.3f} s"),
    "ttft_p90_s": ("first token, p90", "{:.3f} s"),
}


def configure(parser: Parser) -> None:
    from ..config.worker_flags import add_model_flag

    add_model_flag(parser)
    parser.flag("--workers", "how many workers to start, and how many users talk at once", 2, type=whole(2, 64))
    parser.flag("--chats", "how many chats to play", 8, type=whole(1, 1000))
    parser.flag("--turns", "the turns of each", 5, type=whole(1, 50))
    parser.switch("--json", "print JSON")


def run(args: Namespace) -> int:
    require_worker_extra()

    import uvloop

    results = uvloop.run(_compare(args))
    parameters = {name: getattr(args, name) for name in ("model", "workers", "chats", "turns")}
    print(json.dumps(parameters | {"policies": results}) if args.json else report(args, results))
    return 0


async def _compare(args: Namespace) -> dict[str, dict[str, Any]]:
    from worker.rendering.model_files import fetch_model

    from ..fleet.pools import RendererSource
    from ..tools.compare.rounds import play_rounds
    from ..tools.compare.routers import RouterPlan
    from ..tools.demo.chats import play, rounds
    from ..tools.demo.fleet import running_workers
    from ..tools.simulator.results import Run

    folder = str(fetch_model(args.model, weights=True))
    chats = rounds(args.chats, args.turns)
    requests = args.chats * args.turns

    async def play_chats(policy: str, url: str, _: int) -> Run:
        print(f"Playing {requests} requests through {policy}, from empty caches ...", file=sys.stderr)
        with progress(policy, requests) as advance:
            return await play(url, chats, args.workers, advance)

    print(f"Starting {args.workers} workers with {args.model} ...", file=sys.stderr)
    async with running_workers(folder, args.workers, ["--log-level=warning"]) as worker_urls:
        plans = [RouterPlan(policy, worker_urls, RendererSource(folder)) for policy in POLICIES]
        runs = await play_rounds(plans, {}, 1, True, play_chats)
    results = {policy: run.document() for policy, [run] in runs.items()}
    return {
        name: each | {"computed_tokens": each["prompt_tokens"] - each["cached_tokens"]}
        for name, each in results.items()
    }


def report(args: Namespace, results: dict[str, dict[str, Any]]) -> str:
    rows = [[label, *(form.format(results[name][key]) for name in POLICIES)] for key, (label, form) in _ROWS.items()]
    return "\n".join(
        [
            f"\nMeasured: {args.chats} chats of {args.turns} turns on {args.workers} workers",
            "",
            *aligned([["", *POLICIES], *rows]),
            "",
            "Each chat has a document of its own, which round robin computes on every worker that the chat visits.",
            "`warmroute up` starts the same fleet for your own requests. `warmroute compare` tests one of yours.",
        ]
    )
