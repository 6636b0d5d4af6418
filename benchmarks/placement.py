"""The default policy beside the best rival rule on production traces, in one simulator. Exits 1 on a miss.

FOLDER holds three traces with 512-token blocks, all from Apache-2.0 sources:

- conversation.jsonl.gz: FAST25-release/traces/conversation_trace.jsonl of github.com/kvcache-ai/Mooncake, gzipped.
- agents.jsonl.gz: 261 coding-agent conversations from traces/ of github.com/callanjfox/kv-cache-tester, started at
  random over 30 minutes, with blocks merged to 512 tokens, pauses cut to 300 s and outputs to 2,000 tokens. Each
  stops before a prompt would pass 128,000 tokens.
- agent-sessions.jsonl.gz: the first 120 of those as closed-loop sessions, which all start at once and pause for 10 s
  at most.

The rivals are the policies in benchmarks/rivals.py. Each regime runs those that come close there, or with --all-rivals
every one. For each figure, ours is compared with whichever rival is best on it. Mean latency is the exception: it is
compared with that of the rival whose first tokens come soonest.
"""

import argparse
import functools
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest import mock

from benchmarks.rivals import RIVALS, TIES
from router.scheduling.shortlist import Shortlister
from router.tools.simulator.engine import Timing
from router.tools.simulator.results import COLUMNS, SESSION_COLUMNS, pooled_hit_rate
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.trace import read_trace
from router.tools.simulator.workloads import generate
from worker.protocol.errors import SetupError

OURS = "cache_aware"
SCORING_ALL = "scoring_all"  # the same, with no shortlist
CACHE_TOKENS = Scenario().cache_tokens
CHATS, AGENTS, SESSIONS = "conversation.jsonl.gz", "agents.jsonl.gz", "agent-sessions.jsonl.gz"
NO_REUSE = "no_reuse"
NO_REUSE_REQUESTS = 5000
SLOW_PREFILL = Timing(token_s=4 * Timing().token_s, pair_s=4 * Timing().pair_s)


class Regime(NamedTuple):
    trace: str
    settings: dict  # of the `Scenario`
    rivals: tuple
    share: float = 1.0  # the most of the best rival's mean first token, or of its makespan and mean session
    hit_share: float = 0.0  # the least of the pooled cache's hit rate


ON_CHATS = "lmetric", "llmd_sticky"
ON_AGENTS = "llmd_sticky", "llmd_blend"
ON_SESSIONS = "lmetric", "llmd_sticky", "llmd_blend"
REGIMES = {
    "chat": Regime(CHATS, {"workers": 8, "speed": 2.5}, ON_CHATS, 1.0, 0.92),
    "agents16": Regime(AGENTS, {"workers": 16}, ON_AGENTS, 0.4, 0.95),
    "agents24": Regime(AGENTS, {"workers": 24}, ON_AGENTS, 0.95, 0.95),
    "agents_ample": Regime(AGENTS, {"workers": 16, "cache_tokens": 5 * CACHE_TOKENS}, ON_AGENTS),
    "chat_ample": Regime(CHATS, {"workers": 8, "speed": 2.5, "cache_tokens": 5 * CACHE_TOKENS}, ON_CHATS),
    "chat_slow_prefill": Regime(CHATS, {"workers": 16, "speed": 1.2, "timing": SLOW_PREFILL}, ON_CHATS),
    "sessions": Regime(SESSIONS, {"workers": 4}, ON_SESSIONS, 0.68),
    "sessions_4_routers": Regime(SESSIONS, {"workers": 4, "routers": 4}, ON_SESSIONS, 0.75),
}
MAIN_REGIMES = "chat", "agents16", "agents24"
P99_SHARE, LATENCY_SHARE, STRESS_SHARE = 1.15, 1.06, 1.15
# Factors on the cost of attention in prefill, and of context in decode. Slower engines get their traffic more slowly.
RESHAPED = {
    "attention / 4": (0.25, 1, 1),
    "attention x 4": (4, 1, 0.4),
    "context / 4": (1, 0.25, 1),
    "context x 4": (1, 4, 0.5),
}
RESHAPED_SHARE = 1.05
LARGE_FLEETS = {
    "chat, 64 workers": Regime(CHATS, {"workers": 64, "speed": 20}, ()),
    "agents, 48 workers": Regime(AGENTS, {"workers": 48, "speed": 2}, ()),
}
SHORTLIST_SHARE = 1.02
SESSION_TTFT_MAX_S = 330
CHAT_HIT_RATE, CHAT_HOST_HIT_RATE, HOST_FACTOR = 0.18, 0.32, 4
COPY_SHARES = {
    "chat": 1.0,
    "agents16": 0.7,
    "agents24": 0.85,
}  # of the best rival's mean first token, at the first rate
LINKS_GB_PER_S, SLOW_LINK_SHARE = (25, 0.01, 0.3, 1, 3, 6), 1.02
PREFILL_SHARE = 0.375  # of the workers
FIGURES = [*COLUMNS, *SESSION_COLUMNS, "tpot_p99_s"]


@functools.cache
def load(folder, name):
    return generate(name, NO_REUSE_REQUESTS) if name == NO_REUSE else read_trace(folder / name)


def simulate(folder, trace, rule, settings):
    """One run, in a process of the pool."""
    if rule == SCORING_ALL:
        with mock.patch.object(Shortlister, "shortlist", lambda _, request, workers, *rest: workers):
            return simulate(folder, trace, OURS, settings)
    policy = rule
    if rival := RIVALS.get(rule):
        policy = f"{rival.__module__}:{rival.__name__}"
        settings = settings | {"report_interval_s": rival.report_interval_s}
        TIES.seed(settings["seed"])
    simulation = Simulation(load(folder, trace), Scenario(**settings), policy).run()
    if any(router.placer.policies.faults for router in simulation.routers):
        raise SetupError(f"{rule} failed, so its figures would be those of {OURS}")
    document = simulation.result().document()
    return {key: document[key] for key in FIGURES}


class Bench:
    """`start` sets simulations going, and gives a function that waits for their mean figures."""

    def __init__(self, args, pool):
        self.args = args
        self.regimes = {name: REGIMES[name] for name in args.scenarios}
        self.main_regimes = {name: regime for name, regime in self.regimes.items() if name in MAIN_REGIMES}
        self.misses = 0
        self._pool = pool
        self._runs = {}
        self._saved = json.loads(args.keep_rivals.read_text()) if args.keep_rivals and args.keep_rivals.exists() else {}

    def start(self, regime, rule=OURS, **changes):
        keys = []
        for seed in range(self.args.seeds):
            settings = regime.settings | changes | {"seed": seed}
            key = f"{rule} {regime.trace} {settings}"
            if key not in self._runs and key not in self._saved:
                self._runs[key] = self._pool.submit(simulate, self.args.folder, regime.trace, rule, settings)
            keys.append(key)
        return functools.partial(self._means, rule, keys)

    def _means(self, rule, keys):
        runs = [self._saved.get(key) or self._runs[key].result() for key in keys]
        if rule in RIVALS and self.args.keep_rivals:
            self._saved.update(zip(keys, runs, strict=True))
            self.args.keep_rivals.write_text(json.dumps(self._saved, indent=1))
        return {
            key: fmean(run[key] for run in runs) for key in FIGURES if all(run.get(key) is not None for run in runs)
        }

    def check(self, label, figures, key, target, basis=""):
        """A hit rate must reach its target. Anything else must stay within it."""
        value = figures.get(key, float("nan"))
        met, bound = (value >= target, "at least") if key == "hit_rate" else (value <= target, "at most")
        self.misses += not met
        verdict = "ok" if met else "MISS"
        print(f"{label:26}{key:15}{value:10.4f}  {bound:8} {target:10.4f}  {verdict:5}{basis}".rstrip(), flush=True)

    def check_served(self, label, figures):
        """Dropping requests would flatter every other figure."""
        self.check(label, figures, "failed", 0)


def show(name, rule, figures):
    shown = (f"{key} {value:.3f}" for key, value in figures.items() if key not in ("completed", "ttft_p90_s"))
    print(f"{name:19}{rule:12}", *shown, flush=True)


def start_rivals(bench):
    return {
        name: {rule: bench.start(regime, rule) for rule in (RIVALS if bench.args.all_rivals else regime.rivals)}
        for name, regime in bench.regimes.items()
    }


def rivals(bench):
    """The rivals' figures alone"""
    for name, started in start_rivals(bench).items():
        for rule, wait in started.items():
            show(name, rule, wait())


def peers(bench):
    """Against the best rival in each regime, on stock engines"""
    started = {name: bench.start(regime) for name, regime in bench.regimes.items()}
    for name, started_rivals in start_rivals(bench).items():
        theirs = {rule: wait() for rule, wait in started_rivals.items()}
        ours = started[name]()
        for rule, figures in {OURS: ours, **theirs}.items():
            show(name, rule, figures)
        compare(bench, name, ours, theirs)


def compare(bench, name, ours, theirs):
    regime = REGIMES[name]

    def against(key, share, best_on=None):
        rule = min(theirs, key=lambda rule: theirs[rule][best_on or key])
        bench.check(name, ours, key, share * theirs[rule][key], f"{share:g} x {theirs[rule][key]:.3f}, {rule}")

    if regime.trace == SESSIONS:
        against("makespan_s", regime.share)
        against("session_mean_s", regime.share)
        bench.check(name, ours, "ttft_max_s", SESSION_TTFT_MAX_S)
    against("ttft_mean_s", 1.0 if regime.trace == SESSIONS else regime.share)
    against("latency_mean_s", LATENCY_SHARE, "ttft_mean_s")
    if name in MAIN_REGIMES:
        against("ttft_p99_s", P99_SHARE)
        pooled = pooled_hit_rate(load(bench.args.folder, regime.trace), regime.settings["workers"] * CACHE_TOKENS)
        basis = f"{regime.hit_share:g} x {pooled:.3f}, one pooled LRU"
        bench.check(name, ours, "hit_rate", regime.hit_share * pooled, basis)
    bench.check_served(name, ours)


def stress(bench):
    """With a late feed, and with several routers"""
    changes = {"feed 100 ms late": {"feed_delay_s": 0.1}, "4 routers": {"routers": 4}}
    for name, regime in bench.main_regimes.items():
        started = {label: bench.start(regime, **change) for label, change in changes.items()}
        plain_s = bench.start(regime)()["ttft_mean_s"]
        for label, wait in started.items():
            basis = f"{STRESS_SHARE:g} x {plain_s:.3f}, without"
            bench.check(f"{name} {label}", wait(), "ttft_mean_s", STRESS_SHARE * plain_s, basis)
            bench.check_served(f"{name} {label}", wait())


def ratios(bench):
    """On engines whose attention and decode cost a quarter, or four times, of what the router's cost model assumes"""
    for name, regime in bench.main_regimes.items():
        for label, (attention, context, speed) in RESHAPED.items():
            changes = {"timing": Timing().reshaped(attention, context, 1)}
            changes["speed"] = speed * regime.settings.get("speed", 1)
            started = {rule: bench.start(regime, rule, **changes) for rule in (OURS, *regime.rivals)}
            first_tokens_s = {rule: started[rule]()["ttft_mean_s"] for rule in regime.rivals}
            rule = min(first_tokens_s, key=first_tokens_s.get)
            basis = f"{RESHAPED_SHARE:g} x {first_tokens_s[rule]:.3f}, {rule}"
            bench.check(f"{name} {label}", started[OURS](), "ttft_mean_s", RESHAPED_SHARE * first_tokens_s[rule], basis)


def no_reuse(bench):
    """On a generated workload in which no prompts share anything"""
    ours, theirs = (bench.start(Regime(NO_REUSE, {}, ()), rule) for rule in (OURS, "least_load"))
    bench.check(NO_REUSE, ours(), "ttft_mean_s", theirs()["ttft_mean_s"], "least_load")
    bench.check_served(NO_REUSE, ours())


def shortlist(bench):
    """In large fleets, beside scoring every worker"""
    started = {name: (bench.start(each), bench.start(each, SCORING_ALL)) for name, each in LARGE_FLEETS.items()}
    for name, (ours, full) in started.items():
        for key in ("ttft_mean_s", "latency_mean_s"):
            bench.check(name, ours(), key, SHORTLIST_SHARE * full()[key], f"{SHORTLIST_SHARE} x {full()[key]:.3f}")


def eviction(bench):
    """With our worker's scheduler and cache"""
    for name, regime in bench.main_regimes.items():
        ours = bench.start(regime, engine="warmroute")
        if name == "chat":
            tiered = bench.start(regime, engine="warmroute", host_cache_tokens=HOST_FACTOR * CACHE_TOKENS)()
            bench.check(f"{name} host tier", tiered, "hit_rate", CHAT_HOST_HIT_RATE)
            bench.check_served(f"{name} host tier", tiered)
            bench.check(name, ours(), "hit_rate", CHAT_HIT_RATE)
            lru = bench.start(regime, engine="warmroute", eviction="lru")()
            bench.check(name, ours(), "hit_rate", lru["hit_rate"], "with LRU")
        else:
            lru = bench.start(regime, engine="warmroute", eviction="lru")()
            for key in ("hit_rate", "ttft_mean_s"):
                bench.check(name, ours(), key, lru[key], "with LRU")
        bench.check_served(name, ours())


def copies(bench):
    """With host tiers, and links between the workers. Rivals count host hits, and do not copy"""
    for name, regime in bench.main_regimes.items():
        tier = {"host_cache_tokens": HOST_FACTOR * CACHE_TOKENS}
        theirs = {rule: bench.start(regime, rule, **tier) for rule in regime.rivals}
        ours = {rate: bench.start(regime, link_gb_per_s=rate, **tier) for rate in (0, *LINKS_GB_PER_S)}
        best_s, rule = min((wait()["ttft_mean_s"], rule) for rule, wait in theirs.items())
        share, without_s = COPY_SHARES[name], ours[0]()["ttft_mean_s"]
        for rate in LINKS_GB_PER_S:
            target_s, basis = SLOW_LINK_SHARE * without_s, f"{SLOW_LINK_SHARE:g} x {without_s:.3f}, without"
            if rate == LINKS_GB_PER_S[0]:
                target_s, basis = share * best_s, f"{share:g} x {best_s:.3f}, {rule}"
            bench.check(f"{name} {rate:g} GB/s", ours[rate](), "ttft_mean_s", target_s, basis)


def splits(bench):
    """With 3 in 8 of the workers for prefill, over links of 25 GB/s. There is no target"""
    for name, regime in bench.main_regimes.items():
        roles = {"prefill_workers": round(PREFILL_SHARE * regime.settings["workers"]), "link_gb_per_s": 25}
        started = {mode: bench.start(regime, split=mode, **roles) for mode in ("auto", "always")}
        for mode, wait in {"no roles": bench.start(regime), **started}.items():
            show(name, mode, wait())


PARTS = {part.__name__: part for part in (peers, stress, ratios, no_reuse, shortlist, eviction, copies, splits, rivals)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[name for name in PARTS if name != "rivals"])
    parser.add_argument("--scenarios", nargs="+", choices=REGIMES, default=list(REGIMES))
    parser.add_argument("--seeds", type=int, choices=(1, 2, 3), default=3, help="how many; the targets are for 3")
    parser.add_argument("--all-rivals", action="store_true", help=f"run each of {', '.join(RIVALS)} everywhere")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="simulations at once (default: one a core)")
    keep = "save the rivals' figures here, and reuse those that it has. Delete it after changing the simulator"
    parser.add_argument("--keep-rivals", type=Path, metavar="FILE.json", help=keep)
    args = parser.parse_args()
    print(f"Simulated: {OURS}, workers of {CACHE_TOKENS:,} tokens unless ample, means of {args.seeds} seed(s).")
    pool = ProcessPoolExecutor(args.jobs)
    try:
        bench = Bench(args, pool)
        for name in args.parts:
            print(f"\n{PARTS[name].__doc__}:", flush=True)
            PARTS[name](bench)
    except SetupError as error:
        print(error, file=sys.stderr)
        return 2
    finally:
        pool.shutdown(cancel_futures=True)
    return bench.misses > 0


if __name__ == "__main__":
    raise SystemExit(main())
