"""Measures a real sidecar process: tokens of events for each second of its CPU time, and its peak memory.

    python -m benchmarks.sidecar [--cache-tokens 4000000] [--redis] [--json]

The engine is synthetic. Chats branch from a few system prompts and return for further turns; once the cache is
full, each store comes with the removals that make room for it. Only stored tokens count, and only those sent
while the cache is full. A reader follows the feed over HTTP throughout, as a router would, and the state file is
saved as usual. Exits 1 if a case misses a target.
"""

import argparse
import contextlib
import json
import random
import re
import sys
import threading
import time
from collections import deque
from pathlib import Path

import httpx
import psutil

from tests.support.kv_events import pack_batch
from tests.support.processes import Redis, http, wait_for
from tests.support.zmq_engine import Sidecar, ZmqEngine

TARGET_TOKENS_PER_S, TARGET_MB = 500_000, 200
CASES = ("vllm-16", "vllm-64", "sglang-1", "sglang-16", "sglang-64")
SYSTEM_PROMPTS, SYSTEM_TOKENS, OPEN_CHATS = 8, 2000, 64
BURST_TOKENS = 200_000  # sent before waiting for the sidecar, so that no queue overflows


class Traffic:
    """Yields each batch's events, with its stored tokens. Engine hashes are opaque, so random ones serve."""

    def __init__(self, engine: str, block_size: int, cache_tokens: int, turn_tokens: int) -> None:
        self._vllm, self._block_size, self._turn_tokens = engine == "vllm", block_size, turn_tokens
        self._room_blocks = cache_tokens // block_size
        self._random = random.Random(0)
        self._text = self._random.choices(range(128_000), k=1 << 20)
        self._ended: deque[list[int]] = deque()
        self.cached_blocks = 0

    def __iter__(self):
        systems = []
        for _ in range(SYSTEM_PROMPTS):
            event = self._store(None, SYSTEM_TOKENS)
            systems.append(event["block_hashes"])
            yield [event], len(event["token_ids"])
        chats = [[] for _ in range(OPEN_CHATS)]
        while True:
            index = self._random.randrange(OPEN_CHATS)
            if chats[index] and self._random.random() < 0.3:
                self._ended.append(chats[index])
                chats[index] = []
            # A turn parts from what is cached a little before its end, as a template makes it do.
            above = (chats[index] or self._random.choice(systems))[-1 - self._random.randrange(4) // self._block_size]
            event = self._store(above, self._random.randint(self._turn_tokens // 4, self._turn_tokens * 7 // 4))
            chats[index] += event["block_hashes"]
            yield [*self._make_room(), event], len(event["token_ids"])

    def _store(self, parent, tokens):
        blocks = max(4 // self._block_size, 1, tokens // self._block_size)
        start = self._random.randrange(len(self._text) - blocks * self._block_size)
        self.cached_blocks += blocks
        lowest = 0 if self._vllm else -(1 << 63)
        event = {
            "type": "BlockStored",
            "block_hashes": [self._random.getrandbits(64) + lowest for _ in range(blocks)],
            "parent_block_hash": parent,
            "token_ids": self._text[start : start + blocks * self._block_size],
            "block_size": self._block_size,
            "lora_id": None,
            "medium": "GPU",
        }
        if self._vllm:
            event |= {"extra_keys": [None] * blocks, "group_idx": 0, "kv_cache_spec_kind": "full_attention"}
        return event

    def _make_room(self):
        """vLLM sends one event for each block, and SGLang one for a whole branch."""
        gone = []
        while self.cached_blocks > self._room_blocks and self._ended:
            gone += reversed(chat := self._ended.popleft())
            self.cached_blocks -= len(chat)
        lists = [[each] for each in gone] if self._vllm else [gone] if gone else []
        return [{"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"} for hashes in lists]


def follow(url):
    with contextlib.suppress(httpx.HTTPError), http.stream("GET", f"{url}/cache/events") as reply:
        deque(reply.iter_raw(), 0)


def send(batches, tokens, sidecar):
    sent = burst = 0
    while sent < tokens:
        events, count = next(batches)
        sidecar.engine.publishers[0].publish(pack_batch(events))
        sent, burst = sent + count, burst + count
        if burst >= BURST_TOKENS or sent >= tokens:
            sidecar.caught_up()
            burst = 0
    return sent


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status")
    if status.exists():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 / 1e6
    return process.memory_info().rss / 1e6


def measure(case, args):
    dialect, size = case.split("-")
    block_size = int(size)
    with contextlib.ExitStack() as stack:
        flags = ["--redis-url", stack.enter_context(Redis()).url] if args.redis else []
        flags += ["--model", args.model] if args.model else []
        engine = ZmqEngine(dialect, block_size=block_size, capacity_tokens=args.cache_tokens, buffer_steps=100)
        sidecar = stack.enter_context(Sidecar(stack.enter_context(engine), *flags)).ready()
        threading.Thread(target=follow, args=[sidecar.url], daemon=True).start()
        process = psutil.Process(sidecar.process.pid)
        traffic = Traffic(dialect, block_size, args.cache_tokens, args.turn_tokens)
        batches = iter(traffic)
        send(batches, args.cache_tokens, sidecar)
        cpu_before_s = sum(process.cpu_times()[:2])
        tokens = send(batches, args.turnovers * args.cache_tokens, sidecar)
        cpu_s = sum(process.cpu_times()[:2]) - cpu_before_s
        stats, running_mb = sidecar.get("/cache/stats"), peak_mb(process)
        assert sidecar.status()["coverage"] == "exact", sidecar.status()
        sidecar.process.terminate()
        sidecar.process.wait()
        sidecar.start()
        started_s = time.monotonic()
        wait_for(lambda: sidecar.get("/cache/stats")["cached_blocks"] == stats["cached_blocks"], 120)
        return {
            "case": case,
            "tokens_per_cpu_s": round(tokens / cpu_s),
            "peak_mb": round(max(running_mb, peak_mb(psutil.Process(sidecar.process.pid)))),
            "engine_tokens": traffic.cached_blocks * block_size,
            "published_tokens": stats["cached_blocks"] * stats["block_size"],
            "state_mb": round(sum(file.stat().st_size for file in Path(sidecar.state_dir).iterdir()) / 1e6),
            "restart_s": round(time.monotonic() - started_s, 1),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", action="append", choices=CASES, help="engine and block size (default: all)")
    parser.add_argument("--cache-tokens", type=int, default=4_000_000)
    parser.add_argument("--turn-tokens", type=int, default=1000, help="the mean size of a store")
    parser.add_argument("--turnovers", type=int, default=2, help="caches of tokens sent once it is full")
    parser.add_argument("--redis", action="store_true", help="also publish to a Redis")
    parser.add_argument("--model", help="also load this tokenizer")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rows = [measure(case, args) for case in args.case or CASES]
    for row in rows:
        row["meets_targets"] = row["tokens_per_cpu_s"] >= TARGET_TOKENS_PER_S and row["peak_mb"] < TARGET_MB
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        for line in [rows[0], *(row.values() for row in rows)]:
            print("".join(f"{cell!s:>18}" for cell in line))
    return int(not all(row["meets_targets"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
