"""Compare policies on a trace, with simulated workers."""

import itertools
from argparse import ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import keyword, number, whole
from ..config.policy_names import OUR_POLICIES, spelled
from . import scenarios, studies
from .scenarios import MAX_CACHE_TOKENS, MAX_WORKERS

if TYPE_CHECKING:
    from ..tools.simulator.simulation import Scenario
    from ..tools.simulator.trace import Trace


def configure(parser: Parser) -> None:
    def repeated(name: str, text: str, **options: Any) -> None:
        parser.flag(name, text, [], many=True, nargs=1, **options)

    tokens: dict[str, Any] = {"type": whole(0, MAX_CACHE_TOKENS), "metavar": "N"}
    studies.add_study_flags(parser)
    repeated(
        "--policy",
        f"{', '.join(OUR_POLICIES)}, or yours as MODULE:CLASS; repeat it for several (default: all)",
        type=spelled,
    )
    parser.flag("--workers", "how many at the start", 8, type=whole(1, MAX_WORKERS), metavar="N")
    parser.flag(
        "--prefill-workers", "how many of those only compute prompts", 0, type=whole(0, MAX_WORKERS), metavar="N"
    )
    parser.flag("--split", "when a request uses one", "auto", type=keyword, choices=["auto", "always", "never"])
    scenarios.add_flags(parser)
    repeated("--resize", "add or remove workers, as in 600:+4 or 900:-2", type=_resize, metavar="SECONDS:CHANGE")
    each = "repeat it for the next worker"
    repeated("--slowdown", f"the first worker takes this many times as long; {each}", type=number(0.01, 100))
    repeated("--worker-cache-tokens", f"the first worker's own cache; {each}", **tokens)


def run(args: Namespace) -> int:
    from ..tools.simulator.results import Study, distinct_tokens, pooled_hit_rate
    from ..tools.simulator.simulation import Simulation, user_policies

    scenario = _scenario(args)
    _check_fleet(scenario)
    studies.check_report_path(args)
    for policy in args.policy:
        user_policies(policy)  # so that a mistake shows before the trace is read
    trace = studies.load_trace(args)
    scenarios.check_fit(scenario, trace)
    _check_resizes(scenario, trace)
    runs = {}
    for policy in dict.fromkeys(args.policy or OUR_POLICIES):
        with studies.progress(policy, len(trace.requests)) as advance:
            runs[policy] = Simulation(trace, scenario, policy).run(advance).result()
    size = trace.block_size
    device_tokens = sum(scenario.cache_tokens_of(index) // size * size for index in range(scenario.workers))
    pooled = pooled_hit_rate(trace, device_tokens)
    unlimited = pooled_hit_rate(trace, distinct_tokens(trace))
    document = {
        "pooled_hit_rate": pooled,
        "policies": {policy: each.document() for policy, each in runs.items()},
        "unlimited_hit_rate": unlimited,
        "requests": len(trace.requests),
        "simulated": True,
    }
    setting = f"{studies.describe_play(args, trace)}; {scenario.workers} {scenarios.describe(args, scenario)}"
    fleet_tokens = device_tokens + scenario.workers * scenario.host_cache_tokens
    remark = f"One LRU cache of {device_tokens:,} tokens would hit {pooled:.1%}, and an unlimited one {unlimited:.1%}."
    studies.show(args, Study(studies.trace_name(args), trace, setting, runs, fleet_tokens), document, [remark])
    return 0


def _resize(text: str) -> tuple[float, int]:
    time, _, change = text.partition(":")
    try:
        count = whole(1, MAX_WORKERS)(change[1:] if change.startswith(("+", "-")) else "")
        return number(0)(time), -count if change.startswith("-") else count
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is not a time and a signed count, such as 600:+4 or 900:-2") from None


def _scenario(args: Namespace) -> "Scenario":
    from msgspec.structs import replace

    return replace(
        scenarios.read_scenario(args),
        workers=args.workers,
        prefill_workers=args.prefill_workers,
        split=args.split,
        slowdowns=tuple(args.slowdown),
        own_cache_tokens=tuple(args.worker_cache_tokens),
        resizes=tuple(sorted(args.resize, key=lambda resize: (resize[0], -resize[1]))),
    )


def _check_fleet(scenario: "Scenario") -> None:
    if scenario.prefill_workers >= scenario.workers:
        raise SetupError(f"--prefill-workers {scenario.prefill_workers} leaves none of --workers to decode")
    if scenario.prefill_workers and not (scenario.link_gb_per_s and scenario.engine == "stock"):
        raise SetupError("--prefill-workers needs --link-gb-per-s above 0, and --engine stock")
    changes = itertools.accumulate(change for _, change in scenario.resizes)
    for (time_s, _), change in zip(scenario.resizes, changes, strict=True):
        if scenario.workers + change <= scenario.prefill_workers:
            raise SetupError(f"--resize leaves no worker at {time_s:g} s")
    workers = scenarios.workers_ever(scenario)
    if workers > MAX_WORKERS:
        raise SetupError(f"--resize makes {workers} workers in all, over the limit of {MAX_WORKERS}")
    for flag, values in (("--slowdown", scenario.slowdowns), ("--worker-cache-tokens", scenario.own_cache_tokens)):
        if len(values) > workers:
            raise SetupError(f"{flag} is given {len(values)} times, for {workers} worker(s)")


def _check_resizes(scenario: "Scenario", trace: "Trace") -> None:
    last_s = trace.requests[-1].arrival_s / scenario.speed
    time_s = max((time_s for time_s, _ in scenario.resizes), default=0.0)
    if time_s > last_s and not trace.next_turns():  # how long sessions last is not known before the run
        raise SetupError(f"--resize at {time_s:g} s is after the last request, which arrives at {last_s:.1f} s")
