"""Stand-in engines that answer at once, for load tests: `python -m tests.support.quick_engine PORT...`.

With `--model` each keeps an LRU prefix cache, reports true hits and publishes a feed. A reply counts from 0 up to
`max_tokens`, so that a client can tell a whole one. A stream waits between events as long as its request id
says, like `7;gap=0.01`, since that is what every router passes on. `POST /trouble/NAME` makes an engine answer in one
of the ways of `TROUBLES`, until `POST /trouble/none`.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import time
from collections import OrderedDict
from itertools import takewhile
from pathlib import Path

import msgspec
import uvloop
import xxhash
from aiohttp import web

from tests.support.processes import Process, free_port, wait_for
from worker.protocol.feed import Announcement, Load, Tier
from worker.publisher.events_route import serve_events
from worker.publisher.feed import Feed
from worker.publisher.redis_writer import RedisWriter
from worker.rendering.renderer import Renderer

BLOCK_SIZE = 16
TROUBLES = ("error event", "preamble alone", "preamble and hang", "hang", "429", "503", "500", "401")
LABEL = {"id": "chatcmpl-0123456789abcdef0123456789abcdef", "created": 1_700_000_000, "model": "m"}


class QuickEngines(Process):
    def __init__(self, count, *flags):
        ports = set()
        while len(ports) < count:
            ports.add(free_port())
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        super().__init__([sys.executable, "-m", __name__, *ports, *flags], cwd=Path(__file__).parents[2])

    def ready(self):
        wait_for(lambda: self._answers(f"{self.urls[-1]}/health"), 60)
        return self


def event(**fields):
    return b"data: " + msgspec.json.encode(LABEL | {"object": "chat.completion.chunk"} | fields) + b"\n\n"


def own_hashes(packed_tokens, salt):
    """From the definition in docs/cache.md, and not by the router's code, so that a fault in that shows."""
    label = b"warmroute/1" + len(salt.encode()).to_bytes(4, "little") + salt.encode() + bytes(4)
    parent, hashes = xxhash.xxh3_64_intdigest(label), []
    for end in range(4 * BLOCK_SIZE, len(packed_tokens) + 1, 4 * BLOCK_SIZE):
        parent = xxhash.xxh3_64_intdigest(packed_tokens[end - 4 * BLOCK_SIZE : end], seed=parent)
        hashes.append(parent)
    return hashes


async def in_trouble(request, trouble, streamed):
    """The engine's health check passes all the while."""
    error = {"error": {"message": "out of memory", "type": "InternalServerError", "code": 500}}
    if trouble in ("429", "503", "500", "401"):
        return web.json_response(error, status=int(trouble))
    if trouble == "hang" or (trouble == "preamble and hang" and not streamed):
        await asyncio.Future()
    if not streamed:
        return web.json_response(error)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write(event(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}}]))
        await asyncio.sleep(3600 if trouble == "preamble and hang" else 0.01)
        if trouble == "error event":
            await response.write(b"data: " + msgspec.json.encode(error) + b"\n\ndata: [DONE]\n\n")
    return response


class Engine:
    def __init__(self, port, renderer, cache_tokens):
        self.feed, self._renderer = None, renderer
        self._blocks, self._capacity = OrderedDict(), cache_tokens // BLOCK_SIZE
        self.app = web.Application(client_max_size=1 << 27)
        self.app.add_routes([web.get("/health", self._health), web.get("/v1/models", self._models)])
        self.app.add_routes([web.post("/v1/chat/completions", self._chat), web.post("/trouble/{name}", self._trouble)])
        self._troubled_by = "none"
        if renderer:
            address = f"127.0.0.1:{port}"
            worker = Announcement(
                address, f"http://{address}", ("m",), BLOCK_SIZE, cache_tokens, 0, renderer.fingerprint
            )
            self.feed = Feed(worker, Load)
            self.app.add_routes([web.get("/cache/events", self._events)])

    async def _trouble(self, request):
        self._troubled_by = request.match_info["name"]
        return web.Response()

    async def _events(self, request):
        return await serve_events(self.feed, request)

    async def _health(self, _):
        log = self.feed and self.feed.log
        return web.json_response({"feed": log and {"id": log.worker.id, "epoch": log.epoch, "seq": log.seq}})

    async def _models(self, _):
        return web.json_response({"object": "list", "data": [{"id": "m", "object": "model", "owned_by": "vllm"}]})

    def _read(self, body):
        prompt = self._renderer.chat(body)
        return prompt, own_hashes(prompt.tokens, body.get("cache_salt") or "")

    async def _prefill(self, body, size_bytes):
        if not self.feed:
            return size_bytes // 4, 0
        prompt, hashes = await asyncio.to_thread(self._read, body) if size_bytes > 1 << 17 else self._read(body)
        blocks = self._blocks
        held = len(list(takewhile(blocks.__contains__, hashes)))
        moves = dict.fromkeys(hashes[held:], Tier.DEVICE)
        blocks.update(moves)
        for block_hash in reversed(hashes):
            blocks.move_to_end(block_hash)
        while len(blocks) > self._capacity:
            moves[blocks.popitem(last=False)[0]] = None
        if moves:
            self.feed.record(moves, False)
        return prompt.token_count, BLOCK_SIZE * min(held, (prompt.token_count - 1) // BLOCK_SIZE)

    async def _chat(self, request):
        data = await request.read()
        body = msgspec.json.decode(data)
        if self._troubled_by != "none":
            return await in_trouble(request, self._troubled_by, body.get("stream"))
        prompt_tokens, cached_tokens = await self._prefill(body, len(data))
        count = body.get("max_tokens") or body.get("max_completion_tokens") or 8
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count, "total_tokens": prompt_tokens + count}
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        if not body.get("stream"):
            message = {"role": "assistant", "content": "".join(f"{number} " for number in range(count))}
            choices = [{"index": 0, "message": message, "finish_reason": "length"}]
            document = LABEL | {"object": "chat.completion", "choices": choices, "usage": usage}
            return web.Response(body=msgspec.json.encode(document), content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for number in range(count):
                choice = {"index": 0, "delta": {"content": f"{number} "}, "logprobs": None, "finish_reason": None}
                await response.write(event(choices=[choice], sent_s=time.monotonic()))
                await asyncio.sleep(float(request.headers.get("x-request-id", "").partition("gap=")[2] or 0))
            last = event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}])
            await response.write(last + event(choices=[], usage=usage) + b"data: [DONE]\n\n")
        return response


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("ports", nargs="+", type=int)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--chat-template")
    parser.add_argument("--redis-url")
    parser.add_argument("--cache-tokens", type=int, default=1 << 22)
    parser.add_argument("--blocks", type=int, default=0, help="random ones that each feed starts with")
    args = parser.parse_args()
    sys.setswitchinterval(0.0005)  # a large prompt must not stall the streams, or the router would get the blame
    renderer = args.model and Renderer.load(args.model, args.chat_template)
    async with asyncio.TaskGroup() as tasks:
        for port in args.ports:
            engine = Engine(port, renderer, args.cache_tokens)
            if args.blocks:
                engine.feed.record(
                    dict.fromkeys(memoryview(random.randbytes(8 * args.blocks)).cast("Q"), Tier.DEVICE), False
                )
            runner = web.AppRunner(engine.app, handler_cancellation=True, access_log=None)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", port, backlog=8192).start()
            if args.redis_url:
                tasks.create_task(RedisWriter(args.redis_url, engine.feed).run())
        await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
