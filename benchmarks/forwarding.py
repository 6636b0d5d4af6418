"""What forwarding costs here and in each installed peer, in front of four stand-in engines. Exits 1 on a miss.

This router runs its default policy with the tokenizer, metrics and miss attribution. CPU is that of its whole
process, so health checks and feeds count. The router has one core, and the load and the engines share the others.
Each round starts everything afresh, in the other order; medians are shown.
"""

import argparse
import asyncio
import itertools
import os
import sys
import time
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import msgspec
import psutil
import uvloop

from benchmarks.peers import MISSING_SMG, PEERS, Peer, command_of
from tests.support.processes import Router
from tests.support.quick_engine import QuickEngines
from tests.support.traffic import words
from worker.net.http import allow_many_sockets
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model

ENGINES, CLIENTS, OPEN_STREAMS = 4, 16, 5000
WORD_BYTES = 7
# The size at the start, the size of a message, each client's turns, and how often that is repeated.
CHATS = {"1 KB chat": (0, 750, 400, 1), "32 KB growing": (22_000, 400, 25, 6), "400 KB growing": (350_000, 2000, 25, 2)}
REASONING = "400 KB, reasoning"  # the same, with a template that drops earlier reasoning
REASONING_TEMPLATE = Path(__file__).parents[1] / "tests/fixtures/templates/backwards.jinja"
# The most of SMG's CPU.
SHARES = {"1 KB chat": 1.1, "32 KB growing": 1.05, "400 KB growing": 0.7, REASONING: 1.05, "streamed chunk": 0.9}
FEED_ALLOWANCE, FIRST_SEEN_SHARE = 1.25, 2.5
LIMITS = {"longest stall, ms": 50, "5,000 streams, MB": 400}
CORES = sorted(os.sched_getaffinity(0))
_seeds = itertools.count()


def message(role, size_bytes):
    return msgspec.Raw(msgspec.json.encode({"role": role, "content": words(next(_seeds), size_bytes // WORD_BYTES)}))


def body_of(messages, **fields):
    return msgspec.json.encode({"model": "m", "messages": messages, "max_tokens": 8} | fields)


def turns(start_bytes, message_bytes, count):
    """One client's bodies. With no start, each is a new chat."""
    messages = [{"role": "system", "content": words("system", 30)}]
    if not start_bytes:
        return [body_of([*messages, message("user", message_bytes)]) for _ in range(count)]
    bodies = []
    for turn in range(-(start_bytes // message_bytes // 2), count):
        messages.append(message("user", message_bytes))
        bodies += [body_of(messages)] if turn >= 0 else []
        messages.append(message("assistant", message_bytes))
    return bodies


class Load:
    def __init__(self, session, url, process=None):
        self._session, self._url, self._process = session, f"{url}/v1/chat/completions", process

    def post(self, body, gap_s=0):
        headers = {"Content-Type": "application/json", "x-request-id": f"{next(_seeds)};gap={gap_s}"}
        return self._session.post(self._url, data=body, headers=headers, raise_for_status=True)

    async def play(self, bodies, gap_s=0):
        times_s = []
        for body in bodies:
            started_s = time.perf_counter()
            async with self.post(body, gap_s) as reply:
                await reply.read()
            times_s.append(time.perf_counter() - started_s)
        return times_s

    async def cpu_us(self, clients, gap_s=0):
        before_s = sum(self._process.cpu_times()[:2])
        await asyncio.gather(*(self.play(bodies, gap_s) for bodies in clients))
        return 1e6 * (sum(self._process.cpu_times()[:2]) - before_s)

    async def request_us(self, name):
        """Every turn counts, the first included."""
        start_bytes, message_bytes, count, repeats = CHATS[name]
        total_us = 0
        for _ in range(repeats):
            total_us += await self.cpu_us([turns(start_bytes, message_bytes, count) for _ in range(CLIENTS)])
        return total_us / (repeats * CLIENTS * count)

    async def chunk_us(self, streams=64, chunks=600):
        bodies = [[body_of([message("user", 750)], stream=True, max_tokens=chunks)] for _ in range(streams)]
        return await self.cpu_us(bodies, gap_s=0.005) / (streams * chunks)

    async def latency_ms(self):
        cuts = quantiles(await self.play(turns(0, 750, 1000)), n=100)
        return 1e3 * cuts[49], 1e3 * cuts[98]

    async def first_seen(self, count=60):
        """The CPU for each, and the longest that another stream's event was on its way meanwhile."""
        bodies, delays_s = [turns(400_000, 2000, 1)[0] for _ in range(count)], []
        async with self.post(body_of([message("user", 750)], stream=True, max_tokens=1 << 20), gap_s=0.01) as reply:
            load = asyncio.create_task(self.cpu_us([bodies]))
            while not load.done():
                event = await reply.content.readuntil(b"\n\n")
                delays_s.append(time.monotonic() - msgspec.json.decode(event.removeprefix(b"data:"))["sent_s"])
        return load.result() / count, 1e3 * max(delays_s)

    async def open_streams_mb(self):
        replies = []
        for _ in range(OPEN_STREAMS // 100):
            bodies = [body_of([message("user", 750)], stream=True) for _ in range(100)]
            replies += await asyncio.gather(*(self.post(body, gap_s=100) for body in bodies))
        size_mb = self._process.memory_info().rss / 1e6
        for reply in replies:
            reply.close()
        return size_mb


async def measure(router, engines):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        process = psutil.Process(router.process.pid)
        load = Load(session, router.url, process)
        row = {name: await load.request_us(name) for name in CHATS} | {"streamed chunk": await load.chunk_us()}
        routed, direct = await load.latency_ms(), await Load(session, engines.urls[0]).latency_ms()
        row |= {"added p50, ms": routed[0] - direct[0], "added p99, ms": routed[1] - direct[1]}
        row["memory, MB"] = process.memory_info().rss / 1e6
        row["5,000 streams, MB"] = await load.open_streams_mb()
        row["first-seen 400 KB"], row["longest stall, ms"] = await load.first_seen()
        return row


async def measure_reasoning(router, _):
    async with aiohttp.ClientSession() as session:
        load = Load(session, router.url, psutil.Process(router.process.pid))
        return {REASONING: await load.request_us("400 KB growing")}


def pin(pid, cores):
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, cores or CORES)


def run(name, measure, *model_flags):
    with QuickEngines(ENGINES, *(model_flags if name == "ours, feed" else [])) as engines:
        urls = engines.ready().urls
        with Peer(name, urls) if name in PEERS else Router(*model_flags, "--worker-urls", *urls) as router:
            pin(router.ready(ENGINES).process.pid, CORES[-1:])
            pin(engines.process.pid, CORES[:-1])
            pin(os.getpid(), CORES[:-1])
            try:
                return uvloop.run(measure(router, engines))
            finally:
                pin(os.getpid(), CORES)


def target_of(key, of_smg, has_feed):
    """The unit of a row's target, and how many of it are allowed."""
    if key in SHARES:
        return of_smg, SHARES[key] * (FEED_ALLOWANCE if has_feed else 1)
    return (of_smg, FIRST_SEEN_SHARE) if key == "first-seen 400 KB" else (1, LIMITS.get(key))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--template", default=REASONING_TEMPLATE, help="for the reasoning row, such as Qwen3's own")
    args = parser.parse_args()
    if not command_of("smg"):
        print(MISSING_SMG, file=sys.stderr)
        return 2
    allow_many_sockets()
    folder, ours = fetch_model(DEFAULT_MODEL, weights=False), ["ours, feed", "ours, no feed"]
    runs = {name: [] for name in (*ours, *filter(command_of, PEERS))}
    for number in range(args.rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            row = run(name, measure, "--model", folder)
            row[REASONING] = row["400 KB growing"]  # a peer applies no template
            if name in ours:
                row |= run(name, measure_reasoning, "--model", folder, "--chat-template", args.template)
            runs[name].append(row)
    rows = {key: {name: median(each[key] for each in runs[name]) for name in runs} for key in runs["smg"][0]}
    missed = False
    print(f"{'CPU µs, or as named':20}{''.join(f'{name:>15}' for name in runs)}   ours, against each target")
    for key, row in rows.items():
        checks = [(row[name], *target_of(key, row["smg"], name == "ours, feed")) for name in ours]
        verdicts = [
            f"{value / unit:.2f} {'ok' if value <= most * unit else 'MISS'} ({most:g})"
            for value, unit, most in checks
            if most
        ]
        missed |= any("MISS" in each for each in verdicts)
        print(f"{key:20}{''.join(f'{value:15.2f}' for value in row.values())}   {', '.join(verdicts)}")
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
