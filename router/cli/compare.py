"""Play a workload live through several policies and other routers, and say which is better."""

import sys
from argparse import ArgumentTypeError, Namespace
from collections import Counter
from typing import TYPE_CHECKING

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import number, whole
from ..config.policy_names import DEFAULT_POLICY, spelled
from . import studies
from .admin_client import printable

if TYPE_CHECKING:
    from ..tools.compare.verdict import Rounds
    from ..tools.simulator.results import Run
    from ..tools.simulator.trace import Trace

USUAL_POLICIES = DEFAULT_POLICY, "round_robin"
FIRST_REQUESTS = 2  # for each worker, unmeasured


def configure(parser: Parser) -> None:
    studies.add_study_flags(parser)
    parser.flag("--worker-urls", "the workers, or their sidecars", [], many=True, metavar="URL")
    usual = " and ".join(USUAL_POLICIES)
    parser.flag("--policy", f"the first is set against all others (default: {usual})", [], many=True, type=spelled)
    parser.flag("--rival", "a router that runs before the same workers", [], many=True, type=_rival, metavar="NAME=URL")
    parser.flag("--rounds", "how often each plays the workload", 4, type=whole(2, 20), metavar="N")
    parser.switch("--reset-caches", "empty the workers' caches before each run")
    parser.flag("--model", "a hub name or a folder, for the routers' tokenizer")
    parser.flag("--served-model-name", "the name to ask for (default: the only one that is listed)", metavar="NAME")
    parser.flag("--feed-port", "the port of a sidecar on each worker's host", type=whole(1, 65535), metavar="PORT")
    parser.flag("--api-key", "the workers' key, which is also sent to the rivals", metavar="KEY")
    parser.flag("--worker-admin-token", "the workers' and sidecars' admin token", metavar="TOKEN")
    parser.switch("--chat", "send each prompt as one message to /v1/chat/completions")
    parser.switch("--allow-eos", "leave out `ignore_eos`, for engines that refuse it")
    parser.flag("--timeout-s", "the longest that one request may take", 600.0, type=number(0.001), metavar="SECONDS")


def run(args: Namespace) -> int:
    import uvloop

    from worker.net.http import allow_many_sockets

    from ..config.precedence import worker_urls
    from ..tools.compare.verdict import figures_of, judge
    from ..tools.simulator.report import render
    from ..tools.simulator.results import Study
    from ..tools.simulator.simulation import user_policies

    args.worker_urls = worker_urls(args.worker_urls)
    args.policy = list(dict.fromkeys(args.policy or USUAL_POLICIES))
    _check(args)
    for policy in args.policy:
        user_policies(policy)
    studies.check_report_path(args)
    trace = studies.load_trace(args)
    allow_many_sockets()
    runs = uvloop.run(_play(args, trace))
    rounds = {name: [figures_of(run) for run in own] for name, own in runs.items()}
    first, *others = rounds
    verdicts = {name: judge(first, rounds[first], name, rounds[name]) for name in others}
    texts = [verdict.text for verdict in verdicts.values()]
    setting = f"{studies.describe_play(args, trace)}, {args.rounds} rounds on {len(args.worker_urls)} workers"
    pooled = {name: _pooled(own) for name, own in runs.items()}
    study = Study(studies.trace_name(args), trace, " ".join([f"{setting}.", *texts]), pooled, None)
    lines = [
        f"Measured: {study.trace_name}, {setting}",
        "",
        *studies.aligned(_table(rounds)),
        "",
        *study.notes(),
        *texts,
    ]
    document = {
        "requests": len(trace.requests),
        "rounds": rounds,
        "verdicts": {
            name: {key: getattr(each, key) for key in each.__struct_fields__} for name, each in verdicts.items()
        },
        "simulated": False,
    }
    studies.publish(args, document, lines, lambda: render(study))
    return 1 if any(verdict.outcome == "failures" for verdict in verdicts.values()) else 0


def _rival(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not (name.strip() and url):
        raise ArgumentTypeError(f"{text!r} is not a name and a URL, such as smg=http://127.0.0.1:30001")
    try:
        return name.strip(), studies.base_url(url)
    except SetupError as error:
        raise ArgumentTypeError(str(error)) from None


def _check(args: Namespace) -> None:
    names = [*args.policy, *(name for name, _ in args.rival)]
    if not args.worker_urls:
        raise SetupError("name the workers with --worker-urls")
    if len(names) < 2:
        raise SetupError("there is nothing to compare: give a second --policy, or a --rival")
    if len(set(names)) < len(names):
        raise SetupError("each --rival needs a name that no policy or other rival has")


async def _play(args: Namespace, trace: "Trace") -> dict[str, list["Run"]]:
    import asyncio
    import secrets

    from ..fleet.pools import RendererSource
    from ..tools.compare.rounds import play_rounds
    from ..tools.compare.routers import RouterPlan
    from ..tools.simulator.prompts import Prompts
    from ..tools.simulator.replay import Endpoint, Replay
    from ..tools.simulator.trace import Trace

    api_key = studies.checked_api_key(args)
    source = RendererSource(args.model) if args.model else None
    urls, token = args.worker_urls, args.worker_admin_token
    plans = [RouterPlan(policy, urls, source, args.feed_port, api_key or None, token) for policy in args.policy]

    async def replay(played: Trace, url: str, label: str) -> Replay:
        endpoint = Endpoint(url, args.served_model_name, api_key, args.chat, False, not args.allow_eos, args.timeout_s)
        each = Replay(played, Prompts(trace.block_size, secrets.randbits(48)), endpoint, args.speed)
        with studies.progress(label, len(played.requests)) as advance:
            await each.run(asyncio.Event(), advance)
        for cause, message in each.first_errors.items():
            print(printable(f"warmroute compare: {label}: the first {cause}: {message}"), file=sys.stderr)
        return each

    async def play(name: str, url: str, number: int) -> "Run":
        print(printable(f"Round {number + 1} of {args.rounds}: {name} ..."), file=sys.stderr)
        if not number:  # so that nobody pays for a first connection, or a worker's first step
            opening = Trace(trace.block_size, trace.requests[: FIRST_REQUESTS * len(args.worker_urls)])
            if not (await replay(opening, url, name)).result().served:
                raise SetupError(f"{name} served none of its first requests")
        return (await replay(trace, url, name)).result()

    return await play_rounds(plans, dict(args.rival), args.rounds, args.reset_caches, play)


def _pooled(runs: list["Run"]) -> "Run":
    from msgspec.structs import replace

    from ..tools.simulator.results import Run

    served = sorted((each for run in runs for each in run.served), key=lambda each: each.arrival_s)
    failures = sum((Counter(run.failures) for run in runs), Counter[str]())
    served = [replace(each, session=None) for each in served]
    return Run(served, dict(failures), sorted({each.worker_id for each in served}), None)


def _table(rounds: dict[str, "Rounds"]) -> list[list[str]]:
    from ..tools.compare.verdict import FIGURES, mean_and_spread

    rows = [["mean ± deviation", *rounds]]
    for key, figure in FIGURES.items():
        pairs = (mean_and_spread(own, key) for own in rounds.values())
        rows.append(
            [figure.label, *(" ± ".join(map(figure.form.format, pair)) if pair else "unknown" for pair in pairs)]
        )
    return rows
