"""What `simulate` and `size` share: the flags that describe a simulated fleet."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import keyword, number, whole

if TYPE_CHECKING:
    from ..tools.simulator.simulation import Scenario
    from ..tools.simulator.trace import Trace

MAX_WORKERS = 1024
MAX_ROUTERS = 64
MAX_CACHE_TOKENS = 10**12
MAX_POOL_BLOCKS = 20_000_000  # our worker's pool allocates every block at the start


def add_flags(parser: Parser) -> None:
    tokens: dict[str, Any] = {"type": whole(0, MAX_CACHE_TOKENS), "metavar": "N"}
    rate: dict[str, Any] = {"type": number(1), "metavar": "RATE"}
    parser.flag("--cache-tokens", "each worker's cache", 430_080, **tokens)
    parser.flag("--host-cache-tokens", "each worker's host tier", 0, **tokens)
    link = "what each worker can send to others; with host tiers, they copy prefixes"
    parser.flag("--link-gb-per-s", link, 0.0, type=number(0, 1e6), metavar="RATE")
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


def read_scenario(args: Namespace) -> "Scenario":
    from ..tools.simulator.engine import Timing
    from ..tools.simulator.simulation import Scenario

    if args.link_gb_per_s and not (args.host_cache_tokens or getattr(args, "prefill_workers", 0)):
        raise SetupError("copies go into the host tier: add --host-cache-tokens, or drop --link-gb-per-s")
    if args.engine == "stock" and args.eviction == "adaptive":
        raise SetupError("the stock engine evicts only by LRU: add --engine warmroute, or drop --eviction")
    if (args.decode_tokens_per_s or 0) > (args.prefill_tokens_per_s or 1 / Timing().token_s):
        raise SetupError("--decode-tokens-per-s is above --prefill-tokens-per-s: give the rate of one stream")
    timing = Timing().at_rates(args.prefill_tokens_per_s, args.decode_tokens_per_s)
    return Scenario(
        cache_tokens=args.cache_tokens,
        host_cache_tokens=args.host_cache_tokens,
        link_gb_per_s=args.link_gb_per_s,
        engine=args.engine,
        eviction=args.eviction or "adaptive",
        timing=timing.reshaped(args.attention_cost, args.context_cost, args.restore_cost),
        streamed=not args.no_stream,
        speed=args.speed,
        routers=args.routers,
        feed_delay_s=args.feed_delay_s,
        seed=args.seed,
    )


def workers_ever(scenario: "Scenario") -> int:
    return scenario.workers + sum(max(0, change) for _, change in scenario.resizes)


def check_fit(scenario: "Scenario", trace: "Trace") -> None:
    size = trace.block_size
    for flag, tokens in (
        ("--cache-tokens", scenario.cache_tokens),
        ("--host-cache-tokens", scenario.host_cache_tokens or size),
        ("--worker-cache-tokens", min(scenario.own_cache_tokens, default=size)),
    ):
        if tokens < size:
            raise SetupError(f"{flag} {tokens} is less than one of the trace's blocks, {size} tokens")
    tokens = sum(scenario.cache_tokens_of(n) + scenario.host_cache_tokens for n in range(workers_ever(scenario)))
    if scenario.engine == "warmroute" and tokens // size > MAX_POOL_BLOCKS:
        raise SetupError(f"the caches hold {tokens // size} blocks; --engine warmroute takes {MAX_POOL_BLOCKS} at most")


def describe(args: Namespace, scenario: "Scenario") -> str:
    optional = [
        (scenario.host_cache_tokens, f"host tiers of {scenario.host_cache_tokens:,}"),
        (scenario.link_gb_per_s, f"links of {scenario.link_gb_per_s:g} GB/s"),
        (scenario.prefill_workers, f"{scenario.prefill_workers} of them for prefill, split {scenario.split}"),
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
    fleet = f"{scenario.engine} worker(s) with {scenario.cache_tokens:,} tokens of cache each"
    resizes = [f"{change:+} at {time_s:g} s" for time_s, change in scenario.resizes]
    return ", ".join([fleet, *resizes, *(text for given, text in optional if given)])
