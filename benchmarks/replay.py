"""One chat trace through `cache_aware`, `round_robin` and SMG, on the same two CPU workers; and in the simulator.

Exits 1 unless `cache_aware` leads both in mean time to first token and in hit rate, and the simulator's hit rates
are within 5 points of the live ones. SMG is the `smg` package, best installed in an environment of its own: put its
command on the PATH, or name it in SMG_COMMAND.

The trace is the generated chat workload, fitted to these workers: lengths are a 32nd, so that a block of the trace is
a block of the cache; time runs four times as fast; prefill alone would take about half of their time if nothing hit;
and their caches hold about half of the trace's blocks.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import WARMROUTE, Process, Router, Worker, free_port, http, wait_for
from worker.protocol.model_files import DEFAULT_MODEL

REQUESTS, LOAD, SPEED, SHRINK = 120, 0.05, 4, 32
CACHE_TOKENS = 3072
PREFILL_TOKENS_PER_S, DECODE_TOKENS_PER_S = 400, 14
POLICIES = ("cache_aware", "round_robin")
TOLERANCE = 0.05


class Smg(Process):
    def __init__(self, command, urls):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        listen = ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
        flags = ["--policy", "cache_aware", "--log-level", "warn", "--disable-tokenizer-autoload"]
        super().__init__([command, "launch", *listen, "--prometheus-port", free_port(), *flags, "--worker-urls", *urls])

    def ready(self, workers):
        wait_for(lambda: self._answers(f"{self.url}/readiness"), 120)
        wait_for(
            lambda: sum(w["is_healthy"] for w in http.get(f"{self.url}/workers").json()["workers"]) == workers, 120
        )
        return self


def warmroute(*args):
    return subprocess.run([*WARMROUTE, *map(str, args)], stdout=subprocess.PIPE, check=True).stdout


def replay(start_router, workers, play):
    for worker in workers:
        worker.post("/reset_prefix_cache").raise_for_status()
    with start_router() as router:
        return json.loads(warmroute("replay", *play, "--url", router.ready(len(workers)).url, "--model", "m"))


def measure(smg_command, play):
    flags = DEFAULT_MODEL, "--cache-tokens", CACHE_TOKENS
    with Worker(*flags) as first, Worker(*flags) as second:
        workers, urls = [first.ready(), second.ready()], [first.url, second.url]
        for worker in workers:  # the first router must not pay for a worker's first step
            worker.complete(" warm" * 200, max_tokens=4).raise_for_status()
        routers = {
            policy: lambda policy=policy: Router("--model", DEFAULT_MODEL, "--policy", policy, "--worker-urls", *urls)
            for policy in POLICIES
        }
        routers["smg"] = lambda: Smg(smg_command, urls)
        return {name: replay(start_router, workers, play) for name, start_router in routers.items()}


def simulate(play):
    fleet = "--workers", 2, "--cache-tokens", CACHE_TOKENS, "--engine", "warmroute"
    rates = "--prefill-tokens-per-s", PREFILL_TOKENS_PER_S, "--decode-tokens-per-s", DECODE_TOKENS_PER_S
    return json.loads(warmroute("simulate", *play, *fleet, *rates, *(f"--policy={p}" for p in POLICIES)))["policies"]


def misses(live, simulated):
    ours = live["cache_aware"]
    for name, theirs in live.items():
        if theirs["failed"] or theirs["unknown_hits"]:
            yield f"{name} had {theirs['failed']} failures, and {theirs['unknown_hits']} replies with no count"
        if theirs is not ours and ours["ttft_mean_s"] >= theirs["ttft_mean_s"]:
            yield f"cache_aware is not ahead of {name} in mean time to first token"
        if theirs is not ours and ours["hit_rate"] <= theirs["hit_rate"]:
            yield f"cache_aware is not ahead of {name} in hit rate"
        if name in simulated and abs(simulated[name]["hit_rate"] - theirs["hit_rate"]) > TOLERANCE:
            yield f"the simulated hit rate of {name} is over {TOLERANCE * 100:g} points from the live one"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=REQUESTS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (smg_command := shutil.which(os.environ.get("SMG_COMMAND", "smg"))):
        print("SMG is missing: pip install smg, then put `smg` on the PATH or set SMG_COMMAND.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "chat.jsonl")
        warmroute(
            "generate", "chat", "--requests", args.requests, "--load", LOAD, "--seed", args.seed, "--output", trace
        )
        play = trace, "--speed", SPEED, "--shrink", SHRINK, "--json"
        live, simulated = measure(smg_command, play), simulate(play)
    print(f"{'router':12}{'mean TTFT':>11}{'p90 TTFT':>11}{'mean latency':>14}{'live hits':>11}{'simulated hits':>16}")
    for name, row in live.items():
        predicted = f"{simulated[name]['hit_rate']:.3f}" if name in simulated else "-"
        times = f"{row['ttft_mean_s']:9.3f} s{row['ttft_p90_s']:9.3f} s{row['latency_mean_s']:12.3f} s"
        print(f"{name:12}{times}{row['hit_rate']:11.3f}{predicted:>16}")
    found = list(misses(live, simulated))
    for miss in found:
        print(f"MISS: {miss}")
    return bool(found)


if __name__ == "__main__":
    raise SystemExit(main())
