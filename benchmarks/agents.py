"""Sixteen agents that outgrow the caches of two real workers, through this router and through SMG.

Each agent starts with 320 words of its own, and adds 10 a turn. It waits for a reply of 4 tokens, pauses, and returns
with the whole conversation. No request names its conversation. The two caches hold about eight of them in all.

Exits 1 unless this router finishes in 0.6 of SMG's time at most, with a hit rate of 0.7 or more. SMG is the `smg`
package, best installed in an environment of its own: put its command on the PATH, or name it in SMG_COMMAND.

With --engine vllm, the workers are the vLLM that `make test-vllm` installs, each with a sidecar. It then starts only in
a network with nothing but loopback, and needs `ip` and `redis-server` on the PATH:

    HF_HUB_OFFLINE=1 unshare --map-root-user --net --pid --kill-child --mount-proc \\
        python -m benchmarks.agents --engine vllm
"""

import argparse
import asyncio
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from benchmarks.peers import MISSING_SMG, Peer, command_of
from router.tools.simulator.prompts import WORDS
from router.tools.simulator.replay import KEEPALIVE_S, ReplyError, read_stream
from router.tools.simulator.results import Run, Served
from router.tools.simulator.turns import ABANDONED
from tests.live.engines import MODEL_NAME, Vllm
from tests.live.fleet import Fleet
from tests.support.processes import Router, Worker
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model

WORKERS = 2
FIRST_WORDS, TURN_WORDS, OUTPUT_TOKENS = 320, 10, 4
PAUSE_S = 0.2
TIMEOUT_S = 600
VLLM_BLOCK_SIZE = 32
TIME_SHARE, HIT_RATE = 0.6, 0.7


class Agents:
    """One run of every agent. Runs of different seeds have prompts of the same lengths, and share no prefix."""

    def __init__(self, url, model, args, seed):
        self._url = f"{url}/v1/chat/completions"
        self._model = model
        self._args = args
        self._seed = seed
        self._served = []
        self._failures = Counter()
        self._start_s = 0.0

    async def play(self):
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S)
        options = {"timeout": aiohttp.ClientTimeout(TIMEOUT_S), "cookie_jar": aiohttp.DummyCookieJar()}
        async with aiohttp.ClientSession(connector=connector, **options) as session:
            self._start_s = time.monotonic()
            await asyncio.gather(*(self._converse(session, agent) for agent in range(self._args.agents)))
        turns = dict.fromkeys(range(self._args.agents), self._args.turns)
        return Run(self._served, dict(+self._failures), [], None, turns).document()

    async def _converse(self, session, agent):
        rng = random.Random(f"{self._seed} {agent}")

        def message(role, words):
            return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}

        messages = [message("system", FIRST_WORDS)]
        for turn in range(self._args.turns):
            messages.append(message("user", TURN_WORDS))
            try:
                await self._take_turn(session, agent, messages)
            except (ReplyError, aiohttp.ClientError, TimeoutError) as error:
                self._failures.update({repr(error): 1, ABANDONED: self._args.turns - turn - 1})
                return
            messages.append(message("assistant", OUTPUT_TOKENS))  # scripted, so that every run has the same lengths
            await asyncio.sleep(PAUSE_S)

    async def _take_turn(self, session, agent, messages):
        body = {"model": self._model, "messages": messages, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        sent_s = time.monotonic()
        async with session.post(self._url, json=body) as reply:
            first_token_s, usage = await read_stream(reply)
        if not usage.prompt_tokens:
            raise ReplyError("bad_reply", "the stream had no usage")
        served = Served(
            arrival_s=sent_s - self._start_s,
            ttft_s=first_token_s - sent_s,
            latency_s=time.monotonic() - sent_s,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens or 0,  # an engine may leave out a count of zero
            worker_id="",
            session=agent,
        )
        self._served.append(served)


def start_ours(stack, args):
    """Gives the workers, their model's name, and a way to start our router in front of them."""
    workers = [stack.enter_context(Worker(args.model, "--cache-tokens", args.cache_tokens)) for _ in range(WORKERS)]

    @contextlib.contextmanager
    def router(*flags):
        with Router("--worker-urls", *(worker.url for worker in workers), *flags) as started:
            started.ready(WORKERS).caught_up(*workers)
            yield started

    return workers, "m", router


def start_vllm(stack, args):
    folder = args.model if Path(args.model).is_dir() else fetch_model(args.model, weights=True)
    flags = VLLM_BLOCK_SIZE, "--max-model-len", args.cache_tokens - VLLM_BLOCK_SIZE  # vLLM keeps one block back
    engines = [stack.enter_context(Vllm(folder, *flags, cache_tokens=args.cache_tokens)) for _ in range(WORKERS)]
    fleet = Fleet(stack, engines, Path(stack.enter_context(tempfile.TemporaryDirectory())))
    return engines, MODEL_NAME, fleet.router


ENGINES = {"warmroute": start_ours, "vllm": start_vllm}


def measure(args):
    with contextlib.ExitStack() as stack:
        workers, model, start_router = ENGINES[args.engine](stack, args)
        for worker in workers:  # the first router must not pay for a worker's first step
            body = {"model": model, "prompt": " ".join(WORDS), "max_tokens": OUTPUT_TOKENS}
            worker.ready().post("/v1/completions", body).raise_for_status()
        routers = {
            "warmroute": lambda: start_router("--model", args.model, *args.router_flags),
            "smg": lambda: Peer("smg", [worker.url for worker in workers]),
        }
        for name in args.routers:
            for worker in workers:
                worker.post("/reset_prefix_cache").raise_for_status()
            with routers[name]() as router:
                yield name, asyncio.run(Agents(router.ready(WORKERS).url, model, args, f"{name} {args.seed}").play())


def misses(results):
    for name, figures in results.items():
        if figures["failed"]:
            yield f"requests failed through {name}: {figures['failures']}"
    ours, theirs = results.get("warmroute"), results.get("smg")
    if ours and (ours["hit_rate"] or 0) < HIT_RATE:
        yield f"the hit rate is under {HIT_RATE}"
    if ours and theirs and not (ours["failed"] or theirs["failed"]):
        share = ours["makespan_s"] / theirs["makespan_s"]
        if share > TIME_SHARE:
            yield f"it took {share:.2f} of SMG's time, and the target is {TIME_SHARE}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=ENGINES, default="warmroute")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--agents", type=int, default=16)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--cache-tokens", type=int, default=2048, help="of each worker")
    parser.add_argument("--routers", nargs="+", choices=("warmroute", "smg"), default=["warmroute", "smg"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("router_flags", nargs="*", metavar="-- FLAG", help="for our router")
    args = parser.parse_args()
    if "smg" in args.routers and not command_of("smg"):
        print(MISSING_SMG, file=sys.stderr)
        return 2
    print(f"{args.agents} agents of {args.turns} turns, on two {args.engine} workers of {args.cache_tokens} tokens")
    columns = "makespan_s", "session_mean_s", "hit_rate", "ttft_p50_s", "ttft_max_s"
    print(f"{'router':12}", *(f"{key:>15}" for key in columns), flush=True)
    results = {}
    for name, figures in measure(args):
        results[name] = figures
        print(f"{name:12}", *(f"{figures[key] or 0:15.3f}" for key in columns), flush=True)
    found = list(misses(results))
    for miss in found:
        print(f"MISS: {miss}")
    return bool(found)


if __name__ == "__main__":
    raise SystemExit(main())
