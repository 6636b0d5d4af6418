"""Compare policies on a trace, with simulated workers."""

import itertools
from argparse import ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import keyword, number, whole
from ..config.policy_names import OUR_POLICIES, spelled
from . import studies

if TYPE_CHECKING:
    from ..tools.simulator.simulation import Scenario
    from ..tools.simulator.trace import Trace

MAX_WORKERS = 1024
MAX_ROUTERS = 64
MAX_CACHE_TOKENS = 10**12
MAX_POOL_BLOCKS = 20_000_000  # our worker's pool allocates every block at the start


def configure(parser: Parser) -> None:
    def repeated(name: str, text: str, **options: Any) -> None:
        parser.flag(name, text, [], many=True, nargs=1, **options)

    tokens: dict[str, Any] = {"type": whole(0, MAX_CACHE_TOKENS), "metavar": "N"}
    rate: dict[str, Any] = {"type": number(1), "metavar": "RATE"}
    studies.add_study_flags(parser)
    repeated(
        "--policy",
        f"{', '.join(OUR_POLICIES)}, or yours as MODULE:CLASS; repeat it for several (default: all)",
        type=spelled,
    )
    parser.flag("--workers", "how many at the start", 8, type=whole(1, MAX_WORKERS), metavar="N")
    parser.flag("--cache-tokens", "each worker's cache", 430_080, **tokens)
    parser.flag("--host-cache-tokens", "each worker's host tier; needs --engine warmroute", 0, **tokens)
    parser.flag("--engine", "whose scheduler and cache", "stock", type=keyword, choices=["stock", "warmroute"])
    parser.flag("--eviction", "for --engine warmroute (default: adaptive)", type=keyword, choices=["adaptive", "lru"])
    parser.flag("--prefill-tokens-per-s", "a worker's rate on a short prompt (default: 37000)", **rate)
    parser.flag("--decode-tokens-per-s", "its rate on one short stream (default: 142)", **rate)
    for name, text in (
        ("attention", "attention in prefill"),
        ("context", "reading context in decode"),
        ("restore", "copying from the host tier"),
    ):
        parser.flag(f"--{name}-cost", f"multiplies the time of {text}", 1.0, type=number(0, 1000), metavar="FACTOR")
    parser.switch("--no-stream", "clients read whole replies, so the router sees no first tokens")
    parser.flag("--feed-delay-s", "how late feeds and load reports are", 0.0, type=number(0, 3600), metavar="SECONDS")
    parser.flag("--routers", "replicas that split the traffic", 1, type=whole(1, MAX_ROUTERS), metavar="N")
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
    _check_fit(scenario, trace)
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
    setting = f"{studies.describe_play(args, trace)}; {_describe(args, scenario)}"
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
    from ..tools.simulator.engine import Timing
    from ..tools.simulator.simulation import Scenario

    if args.engine == "stock" and args.host_cache_tokens:
        raise SetupError("the stock engine has no host tier: add --engine warmroute, or drop --host-cache-tokens")
    if args.engine == "stock" and args.eviction == "adaptive":
        raise SetupError("the stock engine evicts only by LRU: add --engine warmroute, or drop --eviction")
    if (args.decode_tokens_per_s or 0) > (args.prefill_tokens_per_s or 1 / Timing().token_s):
        raise SetupError("--decode-tokens-per-s is above --prefill-tokens-per-s: give the rate of one stream")
    timing = Timing().at_rates(args.prefill_tokens_per_s, args.decode_tokens_per_s)
    return Scenario(
        workers=args.workers,
        cache_tokens=args.cache_tokens,
        host_cache_tokens=args.host_cache_tokens,
        engine=args.engine,
        eviction=args.eviction or "adaptive",
        timing=timing.reshaped(args.attention_cost, args.context_cost, args.restore_cost),
        streamed=not args.no_stream,
        slowdowns=tuple(args.slowdown),
        own_cache_tokens=tuple(args.worker_cache_tokens),
        speed=args.speed,
        routers=args.routers,
        feed_delay_s=args.feed_delay_s,
        resizes=tuple(sorted(args.resize, key=lambda resize: (resize[0], -resize[1]))),
        seed=args.seed,
    )


def _workers_ever(scenario: "Scenario") -> int:
    return scenario.workers + sum(max(0, change) for _, change in scenario.resizes)


def _check_fleet(scenario: "Scenario") -> None:
    changes = itertools.accumulate(change for _, change in scenario.resizes)
    for (time_s, _), change in zip(scenario.resizes, changes, strict=True):
        if scenario.workers + change < 1:
            raise SetupError(f"--resize leaves no worker at {time_s:g} s")
    workers = _workers_ever(scenario)
    if workers > MAX_WORKERS:
        raise SetupError(f"--resize makes {workers} workers in all, over the limit of {MAX_WORKERS}")
    for flag, values in (("--slowdown", scenario.slowdowns), ("--worker-cache-tokens", scenario.own_cache_tokens)):
        if len(values) > workers:
            raise SetupError(f"{flag} is given {len(values)} times, for {workers} worker(s)")


def _check_fit(scenario: "Scenario", trace: "Trace") -> None:
    size = trace.block_size
    for flag, tokens in (
        ("--cache-tokens", scenario.cache_tokens),
        ("--host-cache-tokens", scenario.host_cache_tokens or size),
        ("--worker-cache-tokens", min(scenario.own_cache_tokens, default=size)),
    ):
        if tokens < size:
            raise SetupError(f"{flag} {tokens} is less than one of the trace's blocks, {size} tokens")
    tokens = sum(scenario.cache_tokens_of(n) + scenario.host_cache_tokens for n in range(_workers_ever(scenario)))
    if scenario.engine == "warmroute" and tokens // size > MAX_POOL_BLOCKS:
        raise SetupError(f"the caches hold {tokens // size} blocks; --engine warmroute takes {MAX_POOL_BLOCKS} at most")
    last_s = trace.requests[-1].arrival_s / scenario.speed
    time_s = max((time_s for time_s, _ in scenario.resizes), default=0.0)
    if time_s > last_s and not trace.next_turns():  # how long sessions last is not known before the run
        raise SetupError(f"--resize at {time_s:g} s is after the last request, which arrives at {last_s:.1f} s")


def _describe(args: Namespace, scenario: "Scenario") -> str:
    optional = [
        (scenario.host_cache_tokens, f"host tiers of {scenario.host_cache_tokens:,}"),
        (scenario.engine == "warmroute", f"{scenario.eviction} eviction"),
        (scenario.own_cache_tokens, f"the first caches {' and '.join(map(str, scenario.own_cache_tokens))}"),
        (scenario.slowdowns, f"slowdowns of {' and '.join(f'{factor:g}' for factor in scenario.slowdowns)}"),
        (args.prefill_tokens_per_s, f"prefill at {args.prefill_tokens_per_s or 0:g} tokens/s"),
        (args.decode_tokens_per_s, f"decode at {args.decode_tokens_per_s or 0:g} tokens/s"),
        (args.attention_cost != 1, f"attention costs times {args.attention_cost:g}"),
        (args.context_cost != 1, f"context costs times {args.context_cost:g}"),
        (args.restore_cost != 1, f"restore costs times {args.restore_cost:g}"),
        (args.no_stream, "whole replies"),
        (scenario.routers > 1, f"{scenario.routers} routers"),
        (scenario.feed_delay_s, f"feeds {scenario.feed_delay_s:g} s late"),
    ]
    fleet = f"{scenario.workers} {scenario.engine} worker(s) with {scenario.cache_tokens:,} tokens of cache each"
    resizes = [f"{change:+} at {time_s:g} s" for time_s, change in scenario.resizes]
    return ", ".join([fleet, *resizes, *(text for given, text in optional if given)])
