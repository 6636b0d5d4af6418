"""The default policy beside the best competing rule on two production traces, in the simulator. Exits 1 on a miss.

FOLDER holds two traces with 512-token blocks, both from Apache-2.0 sources:

- conversation.jsonl.gz: FAST25-release/traces/conversation_trace.jsonl of github.com/kvcache-ai/Mooncake, gzipped.
- agents.jsonl.gz: 261 coding-agent conversations from traces/ of github.com/callanjfox/kv-cache-tester, started at
  random over 30 minutes, with blocks merged to 512 tokens, pauses cut to 300 s and outputs to 2,000 tokens. Each
  stops before a prompt would pass 128,000 tokens.

The peers' figures are simulated too, from their default rules on the same model of a worker, and hold only for these
two files.
"""

import argparse
import functools
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from router.tools.simulator.results import COLUMNS, pooled_hit_rate
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.trace import read_trace
from router.tools.simulator.workloads import generate
from worker.protocol.errors import SetupError

CACHE_TOKENS = Scenario().cache_tokens


class Row(NamedTuple):
    file: str
    workers: int
    speed: float
    peer: str
    peer_ttft_mean_s: float
    peer_ttft_p99_s: float
    peer_latency_mean_s: float
    ttft_share: float  # the most of the peer's mean
    hit_share: float  # the least of the pooled cache's


ROWS = {
    "chat": Row("conversation.jsonl.gz", 8, 2.5, "LMetric", 0.730, 6.83, 9.47, 1.0, 0.92),
    "agents16": Row("agents.jsonl.gz", 16, 1.0, "llm-d's blend", 5.82, 74.6, 14.18, 0.4, 0.95),
    "agents24": Row("agents.jsonl.gz", 24, 1.0, "llm-d's blend", 0.849, 10.22, 5.53, 0.95, 0.95),
}
P99_SHARE, LATENCY_SHARE, STRESS_SHARE = 1.15, 1.1, 1.15
CHAT_HIT_RATE, CHAT_HOST_HIT_RATE, HOST_FACTOR = 0.18, 0.32, 4
NO_REUSE_REQUESTS = 5000


class Bench:
    def __init__(self, folder, names, seeds):
        self.rows = {name: ROWS[name] for name in names}
        self.traces = {file: read_trace(folder / file) for file in {row.file for row in self.rows.values()}}
        self.misses = 0
        self.measure = functools.cache(self._measure)
        self._seeds = range(seeds)

    def means(self, trace, policy, **settings):
        runs = [Simulation(trace, Scenario(seed=s, **settings), policy).run().result().document() for s in self._seeds]
        return {key: fmean(run[key] for run in runs) for key in COLUMNS}

    def _measure(self, row, **settings):
        return self.means(self.traces[row.file], "cache_aware", workers=row.workers, speed=row.speed, **settings)

    def check(self, label, figures, key, target, basis=""):
        """A hit rate must reach its target. Anything else must stay within it."""
        value = figures[key]
        met, bound = (value >= target, "at least") if key == "hit_rate" else (value <= target, "at most")
        self.misses += not met
        verdict = "ok" if met else "MISS"
        print(f"{label:26}{key:15}{value:8.4f}  {bound:8} {target:8.4f}  {verdict:5}{basis}".rstrip(), flush=True)

    def check_served(self, label, figures):
        """Dropping requests would flatter every other figure."""
        self.check(label, figures, "failed", 0)


def peers(bench):
    """Against the best peer of each scenario, on stock engines"""
    for name, row in bench.rows.items():
        ours, pooled = bench.measure(row), pooled_hit_rate(bench.traces[row.file], row.workers * CACHE_TOKENS)
        for key, share, figure, source in (
            ("ttft_mean_s", row.ttft_share, row.peer_ttft_mean_s, row.peer),
            ("ttft_p99_s", P99_SHARE, row.peer_ttft_p99_s, row.peer),
            ("latency_mean_s", LATENCY_SHARE, row.peer_latency_mean_s, row.peer),
            ("hit_rate", row.hit_share, pooled, "one pooled LRU"),
        ):
            bench.check(name, ours, key, share * figure, f"{share:g} x {figure:.3f}, {source}")
        bench.check_served(name, ours)


def stress(bench):
    """With a late feed, and with several routers"""
    for name, row in bench.rows.items():
        plain_s = bench.measure(row)["ttft_mean_s"]
        for label, settings in (("feed 100 ms late", {"feed_delay_s": 0.1}), ("4 routers", {"routers": 4})):
            ours, basis = bench.measure(row, **settings), f"{STRESS_SHARE:g} x {plain_s:.3f}, without"
            bench.check(f"{name} {label}", ours, "ttft_mean_s", STRESS_SHARE * plain_s, basis)
            bench.check_served(f"{name} {label}", ours)


def no_reuse(bench):
    """On a generated workload in which no prompts share anything"""
    trace = generate("no_reuse", NO_REUSE_REQUESTS)
    ours, theirs = bench.means(trace, "cache_aware"), bench.means(trace, "least_load")
    bench.check("no_reuse", ours, "ttft_mean_s", theirs["ttft_mean_s"], "least_load")
    bench.check_served("no_reuse", ours)


def eviction(bench):
    """With our worker's scheduler and cache"""
    for name, row in bench.rows.items():
        ours = bench.measure(row, engine="warmroute")
        if name == "chat":
            tiered = bench.measure(row, engine="warmroute", host_cache_tokens=HOST_FACTOR * CACHE_TOKENS)
            bench.check(f"{name} host tier", tiered, "hit_rate", CHAT_HOST_HIT_RATE)
            bench.check_served(f"{name} host tier", tiered)
            bench.check(name, ours, "hit_rate", CHAT_HIT_RATE)
        else:
            lru = bench.measure(row, engine="warmroute", eviction="lru")
            for key in ("hit_rate", "ttft_mean_s"):
                bench.check(name, ours, key, lru[key], "with LRU")
        bench.check_served(name, ours)


PARTS = {part.__name__: part for part in (peers, stress, no_reuse, eviction)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scenarios", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, choices=(1, 2, 3), default=3, help="how many; the targets are for 3")
    args = parser.parse_args()
    try:
        bench = Bench(args.folder, args.scenarios, args.seeds)
    except SetupError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"Simulated: cache_aware, workers of {CACHE_TOKENS:,} tokens, means of {args.seeds} seed(s).")
    for name in args.parts:
        print(f"\n{PARTS[name].__doc__}:")
        PARTS[name](bench)
    return bench.misses > 0


if __name__ == "__main__":
    raise SystemExit(main())
