"""One chat trace through `cache_aware`, `round_robin` and SMG, on the same two CPU workers; and in the simulator.

Exits 1 unless `cache_aware` leads both in mean time to first token and in hit rate, and the simulator's hit rates
are within 5 points of the live ones. SMG is the `smg` package, best installed in an environment of its own: put its
command on the PATH, or name it in SMG_COMMAND.

The trace is the generated chat workload, fitted to a worker's measured rates. Lengths are divided so that each router
takes about 80 s, and a block of the trace is a block of the cache. At its speed, prefill would take half of the
workers' time if nothing hit. Their caches together hold about half of the trace's blocks.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import MISSING_SMG, Peer, command_of
from router.tools.simulator.trace import USUAL_BLOCK_SIZE, read_trace
from tests.support.processes import WARMROUTE, Router, Worker
from tests.support.traffic import tokens
from worker.rendering.model_files import DEFAULT_MODEL

REQUESTS, LOAD, WORKERS = 120, 0.05, 2
RUN_S, PREFILL_SHARE = 80, 0.5
SHRINKS = (8, 16, 32, 64, 128)
CACHE_BLOCKS = 192
POLICIES = ("cache_aware", "round_robin")
TOLERANCE = 0.05


class Fit(NamedTuple):
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    shrink: int
    speed: float

    @property
    def block_size(self):
        return USUAL_BLOCK_SIZE // self.shrink

    @property
    def cache_tokens(self):
        return CACHE_BLOCKS * self.block_size


def warmroute(*args):
    return subprocess.run([*WARMROUTE, *map(str, args)], stdout=subprocess.PIPE, check=True).stdout


def reply_s(worker, seed, prompt_tokens, output_tokens):
    started_s = time.perf_counter()
    worker.complete(tokens(seed, prompt_tokens), max_tokens=output_tokens, ignore_eos=True).raise_for_status()
    return time.perf_counter() - started_s


def fit_to_machine(requests):
    """A fixed speed would leave a fast machine idle, and drown a slow one under every router alike."""
    with Worker(DEFAULT_MODEL, "--cache-tokens", 4096) as worker:
        worker.ready()
        prefill_per_s = 200 / min(reply_s(worker, seed, 200, 1) for seed in range(3))
        decode_per_s = 16 / min(reply_s(worker, seed, 1, 16) for seed in range(2))
    mean_tokens = sum(each.prompt_tokens for each in requests) / len(requests)
    request_s = mean_tokens / (WORKERS * PREFILL_SHARE * prefill_per_s)
    shrink = min(SHRINKS, key=lambda factor: abs(math.log(REQUESTS * request_s / factor / RUN_S)))
    return Fit(prefill_per_s, decode_per_s, shrink, requests[-1].arrival_s * shrink / (len(requests) * request_s))


def replay(start_router, workers, play):
    for worker in workers:
        worker.post("/reset_prefix_cache").raise_for_status()
    with start_router() as router:
        return json.loads(warmroute("replay", *play, "--url", router.ready(len(workers)).url, "--model", "m"))


def measure(fit, play):
    flags = DEFAULT_MODEL, "--cache-tokens", fit.cache_tokens, "--block-size", fit.block_size
    with Worker(*flags) as first, Worker(*flags) as second:
        workers, urls = [first.ready(), second.ready()], [first.url, second.url]
        for worker in workers:  # the first router must not pay for a worker's first step
            reply_s(worker, 0, 64, 4)
        routers = {
            policy: lambda policy=policy: Router("--model", DEFAULT_MODEL, "--policy", policy, "--worker-urls", *urls)
            for policy in POLICIES
        }
        routers["smg"] = lambda: Peer("smg", urls)
        return {name: replay(start_router, workers, play) for name, start_router in routers.items()}


def simulate(fit, play):
    fleet = "--workers", WORKERS, "--cache-tokens", fit.cache_tokens, "--engine", "warmroute"
    rates = "--prefill-tokens-per-s", fit.prefill_tokens_per_s, "--decode-tokens-per-s", fit.decode_tokens_per_s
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
    if not command_of("smg"):
        print(MISSING_SMG, file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "chat.jsonl")
        warmroute(
            "generate", "chat", "--requests", args.requests, "--load", LOAD, "--seed", args.seed, "--output", trace
        )
        fit = fit_to_machine(read_trace(trace).requests)
        print(
            f"A worker prefills {fit.prefill_tokens_per_s:.0f} tokens/s and decodes {fit.decode_tokens_per_s:.0f}: "
            f"--shrink {fit.shrink} --speed {fit.speed:.2f} --cache-tokens {fit.cache_tokens}",
            flush=True,
        )
        play = trace, "--speed", fit.speed, "--shrink", fit.shrink, "--json"
        live, simulated = measure(fit, play), simulate(fit, play)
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
