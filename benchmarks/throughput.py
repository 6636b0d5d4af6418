"""Requests a second under the default policy, `least_load` and SMG, over a grid of loads. Exits 1 on a miss.

The engines are stand-ins with a GPU's timing behind real sidecars, so the routers are live and the GPUs simulated.
Each client sends its next request when its last has ended. Every run has a new router and empty caches.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec
import uvloop

from benchmarks.peers import MISSING_SMG, Peer, command_of
from tests.support.processes import Router
from tests.support.timed_engine import TimedFleet, Timing
from tests.support.traffic import words
from worker.net.http import allow_many_sockets
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model

ENGINES = 3
LEAST_SHARE, MANY_PREFIXES_GAIN = 0.95, 1.3
SPEEDS = {"slow": Timing(), "fast": Timing(prefill_tokens_per_s=90_000, step_s=0.007, sequence_s=17e-6)}
WINDOWS_S = {"slow": 10.0, "fast": 5.0}
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
STREAMED_SHARES = {"streamed": 1.0, "whole": 0.0, "mixed": 0.5}
# How many prefixes there are, the tokens of each, and the tokens that follow it.
REUSE = {"none": (1, 0, 800), "one": (1, 1000, 600), "many": (18, 8000, 600)}
AXES = {
    "speed": list(SPEEDS),
    "clients": [10, 300, 2000],
    "reuse": list(REUSE),
    "replies": list(STREAMED_SHARES),
    "lengths": ["equal", "varied"],
    "output": [64],  # the mean tokens of a reply
}
ROUTERS = ("cache_aware", "least_load", "smg")


class Cell(NamedTuple):
    speed: str
    clients: int
    reuse: str
    replies: str
    lengths: str
    output: int

    @property
    def runs_at_once(self):
        """The engines mostly sleep, so light runs can share two cores."""
        if self.clients <= 10:
            return 4
        return 3 if self.speed == "slow" and self.clients <= 300 else 1

    @property
    def lead_in_s(self):
        """From the first reply until replies count. The router and the engines must have taken in the first burst."""
        return 2.0 + self.clients / 1000


class Workload:
    def __init__(self, cell):
        count, prefix_tokens, self._own_tokens = REUSE[cell.reuse]
        self.prefixes = [words(("prefix", number), prefix_tokens) for number in range(count)]
        self._cell = cell
        self._rng = random.Random(0)
        # Lengths are exponential. These quantiles are evenly spread, so that a short run has no lucky stretch.
        self._quantiles = (number * GOLDEN_RATIO % 1 for number in itertools.count(1))
        self._words = words("own", 50_000).split()

    def body(self, prefix=None, max_tokens=None):
        rng = self._rng
        start = rng.randrange(len(self._words) - self._own_tokens)
        own = rng.choices(self._words, k=8) + self._words[start : start + self._own_tokens - 8]
        varied_tokens = 1 + round(-self._cell.output * math.log(1 - next(self._quantiles)))
        body = {
            "model": "m",
            "prompt": " ".join([prefix or rng.choice(self.prefixes), *own]),
            "max_tokens": max_tokens or (self._cell.output if self._cell.lengths == "equal" else varied_tokens),
        }
        if rng.random() < STREAMED_SHARES[self._cell.replies]:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return msgspec.json.encode(body)


async def load(url, cell):
    """The rate of whole replies, and the failures. As a warm-up, each prefix and each engine gets a request first."""
    workload, ends_s, failures = Workload(cell), [], Counter()

    async def send(body):
        try:
            async with session.post(f"{url}/v1/completions", data=body) as reply:
                whole = b'"completion_tokens"' in await reply.read()
            failure = None if whole else f"HTTP {reply.status}"
        except aiohttp.ClientError as error:
            failure = type(error).__name__
        if failure:
            failures[failure] += 1
            await asyncio.sleep(1)
        return not failure

    async def client():
        while True:
            if await send(workload.body()):
                ends_s.append(time.monotonic())

    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        await asyncio.gather(*(send(workload.body(prefix, 1)) for prefix in workload.prefixes if prefix))
        await asyncio.gather(*(send(workload.body(max_tokens=cell.output)) for _ in range(ENGINES)))
        clients = [asyncio.create_task(client()) for _ in range(cell.clients)]
        while not (ends_s or failures):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        start_s, window_s = time.monotonic() + cell.lead_in_s, WINDOWS_S[cell.speed]
        await asyncio.sleep(cell.lead_in_s + window_s)
        for task in clients:
            task.cancel()
        await asyncio.wait(clients)
    return tapered_rate([(end_s - start_s) / window_s for end_s in ends_s]) / window_s, failures


def tapered_rate(positions):
    """Replies of one length end in waves, so a plain count would depend on where the window cuts the last wave.

    Each counts by a Hann window instead: fully in the middle, and not at all at the edges.
    """
    return sum(1 - math.cos(2 * math.pi * position) for position in positions if 0 <= position <= 1)


@contextlib.contextmanager
def started(name, cell, fleet, model):
    fleet.restart(SPEEDS[cell.speed])
    if name == "smg":
        router = Peer(name, fleet.urls)
    else:
        policy = [] if name == "cache_aware" else ["--policy", name]
        router = Router("--worker-urls", *fleet.sidecar_urls, "--model", model, *policy)
    with router:
        yield router.ready(ENGINES)


async def measure(name, cell, fleets, model):
    fleet = await fleets.get()
    with contextlib.ExitStack() as stack:
        stack.callback(fleets.put_nowait, fleet)
        router = await asyncio.to_thread(stack.enter_context, started(name, cell, fleet, model))
        return await load(router.url, cell)


def judge(cell, results):
    """Prints the cell's row. False if the default policy misses its target there, or fails a request."""
    rates = {name: rate for name, (rate, _) in results.items()}
    ratio = rates["cache_aware"] / rates["least_load"]
    met = ratio >= (MANY_PREFIXES_GAIN if cell.reuse == "many" else LEAST_SHARE) and not results["cache_aware"][1]
    failed = "".join(f"  {name} failed {dict(failures)}" for name, (_, failures) in results.items() if failures)
    figures = "".join(f"{rate:13.1f}" for rate in rates.values())
    print(f"{''.join(f'{value!s:10}' for value in cell)}{figures}{ratio:7.2f}  {'ok' if met else 'MISS'}{failed}")
    sys.stdout.flush()
    return met


async def run(cells, names, all_fleets, model):
    results, met = {}, True
    for at_once, group in itertools.groupby(cells, key=lambda cell: cell.runs_at_once):
        fleets = asyncio.Queue()
        for fleet in all_fleets[:at_once]:
            fleets.put_nowait(fleet)
        runs = {cell: [asyncio.create_task(measure(name, cell, fleets, model)) for name in names] for cell in group}
        for cell, tasks in runs.items():
            results[cell] = dict(zip(names, await asyncio.gather(*tasks), strict=True))
            met &= judge(cell, results[cell])
    return results, met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for axis, values in AXES.items():
        choices = {"type": int} if axis in ("clients", "output") else {"choices": values}
        parser.add_argument(f"--{axis}", nargs="+", default=values, **choices)
    parser.add_argument("--no-smg", action="store_true", help="compare only with least_load")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each cell's rates there")
    args = parser.parse_args()
    if not (args.no_smg or command_of("smg")):
        print(MISSING_SMG, file=sys.stderr)
        return 2
    allow_many_sockets()
    names = ROUTERS[:2] if args.no_smg else ROUTERS
    cells = [Cell(*values) for values in itertools.product(*(getattr(args, axis) for axis in AXES))]
    model = fetch_model(DEFAULT_MODEL, weights=False)
    print(f"{''.join(f'{axis:10}' for axis in AXES)}{''.join(f'{name:>13}' for name in names)}  ratio")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        count = max(cell.runs_at_once for cell in cells)
        fleets = [stack.enter_context(TimedFleet(model, ENGINES, folder)) for _ in range(count)]
        results, met = uvloop.run(run(cells, names, fleets, model))
    if args.json:
        rows = [cell._asdict() | {name: rate for name, (rate, _) in runs.items()} for cell, runs in results.items()]
        args.json.write_text(json.dumps(rows))
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
