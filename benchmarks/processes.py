"""Requests a second and router CPU with one serving process and with two, in front of stand-ins that answer at once.

Nothing is pinned to a core, so on a small machine the router competes with the clients and the stand-ins.
CPU is that of all the router's processes. Each round starts afresh, in the other order; medians are shown.
"""

import argparse
import asyncio
import itertools
import sys
import time
from statistics import median

import aiohttp
import psutil
import uvloop

from benchmarks.forwarding import CLIENTS, ENGINES, Load, turns
from tests.support import processes
from tests.support.quick_engine import QuickEngines
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model

# The size at the start, the size of a message, and the turns of each client.
CHATS = {"1 KB chat": (0, 750, 200), "32 KB, first seen": (32_000, 400, 0)}
FIRST_SEEN_EACH = 25


def bodies(start_bytes, message_bytes, count):
    if count:
        return turns(start_bytes, message_bytes, count)
    return [turns(start_bytes, message_bytes, 0)[0] for _ in range(FIRST_SEEN_EACH)]


async def measure(router):
    family = [psutil.Process(router.process.pid), *psutil.Process(router.process.pid).children()]
    row = {}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        load = Load(session, router.url)
        await asyncio.gather(*(load.play(turns(0, 750, 30)) for _ in range(CLIENTS)))
        for name, shape in CHATS.items():
            clients = [bodies(*shape) for _ in range(CLIENTS)]
            started_s = time.perf_counter()
            before_s = sum(sum(each.cpu_times()[:2]) for each in family)
            await asyncio.gather(*map(load.play, clients))
            requests = sum(map(len, clients))
            row[f"{name}, requests/s"] = requests / (time.perf_counter() - started_s)
            row[f"{name}, CPU µs"] = 1e6 * (sum(sum(each.cpu_times()[:2]) for each in family) - before_s) / requests
    return row


def run(python, count, folder):
    with QuickEngines(ENGINES, "--model", folder) as engines:
        flags = "--model", folder, "--worker-urls", *engines.ready().urls, "--processes", count
        with processes.Router(*flags, python=python) as router:
            return uvloop.run(measure(router.ready(ENGINES)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", metavar="PYTHON", help="an interpreter that has another version installed")
    args = parser.parse_args()
    folder = fetch_model(DEFAULT_MODEL, weights=False)
    versions = {"this": sys.executable} | ({"other": args.against} if args.against else {})
    runs = {case: [] for case in itertools.product((1, 2), versions)}
    for number in range(args.rounds):
        for count, version in list(runs)[:: -1 if number % 2 else 1]:
            runs[count, version].append(run(versions[version], count, folder))
    print(" " * 32 + "".join(f"{version:>9}, {count}" for count, version in runs))
    for key in runs[1, "this"][0]:
        print(f"{key:32}{''.join(f'{median(row[key] for row in rows):12.0f}' for rows in runs.values())}")


if __name__ == "__main__":
    main()
