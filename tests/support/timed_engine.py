"""Stand-ins for vLLM that take a GPU's time and next to no CPU: `python -m tests.support.timed_engine MODEL PORT...`.

Each serves /v1/completions, /tokenize and vLLM's metrics on its port, and KV events and their replay on the next two.
"""

import asyncio
import contextlib
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import uvloop
from aiohttp import web

from tests.support.batching import BLOCK_SIZE, Batcher, Sequence
from tests.support.kv_events import Publisher, pack_batch
from tests.support.processes import WARMROUTE, Process, free_port, http, wait_for
from tests.support.zmq_engine import free_ports, smollm2_tokenizer
from worker.net.http import allow_many_sockets

CHUNK_TOKENS = 32  # a stream sends its first token at once, and then so many in each event
MAX_CATCH_UP_S = 0.1  # a step that began late is shortened, so that a busy host does not slow the "GPU"


class Timing(msgspec.Struct):
    prefill_tokens_per_s: float = 30_000
    step_s: float = 0.02
    sequence_s: float = 50e-6  # for each request in a step
    cache_tokens: int = 65_536


class TimedFleet(contextlib.ExitStack):
    """Engines in one process, each behind a real sidecar."""

    def __init__(self, model, count, state_dir, timing=None):
        super().__init__()
        first = free_ports(3 * count)
        ports = range(first, first + 3 * count, 3)
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.enter_context(Process([sys.executable, "-m", __name__, model, *ports], cwd=Path(__file__).parents[2]))
        wait_for(lambda: http.get(f"{self.urls[-1]}/health").is_success, 60)
        if timing:
            self.restart(timing)
        self.sidecar_urls = [self._start_sidecar(port, state_dir) for port in ports]
        for url in self.sidecar_urls:
            wait_for(lambda url=url: not http.get(f"{url}/health").json()["problems"], 60)

    def restart(self, timing):
        """Waits until the engines are idle, and gives them empty caches and this timing."""
        for url in self.urls:
            wait_for(lambda url=url: http.post(f"{url}/timing", content=msgspec.json.encode(timing)).is_success)

    def _start_sidecar(self, port, state_dir):
        own_port = free_port()
        flags = ["--engine-url", f"http://127.0.0.1:{port}", "--port", own_port, "--state-dir", state_dir]
        flags += ["--events", f"tcp://127.0.0.1:{port + 1}", "--replay", f"tcp://127.0.0.1:{port + 2}"]
        self.enter_context(Process([*WARMROUTE, "sidecar", *flags]))
        return f"http://127.0.0.1:{own_port}"


def event(document):
    return b"data: " + msgspec.json.encode(document) + b"\n\n"


class Engine:
    def __init__(self, tokenizer, port):
        self._tokenizer = tokenizer
        self._publisher = Publisher(f"tcp://127.0.0.1:{port + 1}", f"tcp://127.0.0.1:{port + 2}", buffer_steps=100)
        self._timing = Timing()
        self._batcher = Batcher(self._timing.cache_tokens)
        self._calls = {}
        self._has_work = asyncio.Event()
        self._totals = Counter()
        self.app = web.Application(client_max_size=1 << 26)
        self.app.add_routes([web.get("/health", self._health), web.get("/v1/models", self._models)])
        self.app.add_routes([web.get("/metrics", self._metrics), web.post("/timing", self._restart)])
        self.app.add_routes([web.post("/tokenize", self._tokenize), web.post("/v1/completions", self._complete)])

    async def run(self):
        due_s = 0.0
        while True:
            if not self._calls:
                self._has_work.clear()
                await self._has_work.wait()
                due_s = time.monotonic()
            timing, started_s = self._timing, max(due_s, time.monotonic() - MAX_CATCH_UP_S)
            prefill_tokens, sampled = self._batcher.plan()
            due_s = started_s + timing.step_s + timing.sequence_s * len(sampled)
            due_s += prefill_tokens / timing.prefill_tokens_per_s
            await asyncio.sleep(max(0.0, due_s - time.monotonic()))
            self._publish()
            for sequence in sampled:
                if sequence in self._calls:
                    self._sample(sequence, due_s - started_s)

    def _publish(self):
        if events := self._batcher.events:
            self._publisher.publish(pack_batch(events))
            events.clear()

    def _sample(self, sequence, step_s):
        call = self._calls[sequence]
        sequence.output_tokens += 1
        if sequence.output_tokens == 1:
            call.prefill_s = step_s
        if sequence.output_tokens == sequence.max_tokens:
            self._batcher.remove(sequence)
            prompt_tokens, cached_tokens = len(sequence.tokens), sequence.cached_tokens
            self._totals.update(requests=1, prompt=prompt_tokens, cached=cached_tokens, prefill_s=call.prefill_s)
            call.progress.set()
        elif call.streamed and sequence.output_tokens % CHUNK_TOKENS == 1:
            call.progress.set()

    async def _complete(self, request):
        body = msgspec.json.decode(await request.read())
        sequence = Sequence(self._tokens(body["prompt"]), body.get("max_tokens") or 16)
        call = self._calls[sequence] = SimpleNamespace(streamed=body.get("stream"), progress=asyncio.Event())
        self._batcher.waiting.append(sequence)
        self._has_work.set()
        try:
            if call.streamed:
                return await self._stream(request, sequence, (body.get("stream_options") or {}).get("include_usage"))
            await call.progress.wait()
            return web.json_response(completion(sequence, 0) | {"usage": usage(sequence)})
        finally:
            self._batcher.remove(sequence)
            del self._calls[sequence]

    async def _stream(self, request, sequence, with_usage):
        reply, progress = (
            web.StreamResponse(headers={"Content-Type": "text/event-stream"}),
            self._calls[sequence].progress,
        )
        sent_tokens = 0
        with contextlib.suppress(ConnectionResetError):
            await reply.prepare(request)
            while sent_tokens < sequence.max_tokens:
                await progress.wait()
                progress.clear()
                chunk, sent_tokens = event(completion(sequence, sent_tokens)), sequence.output_tokens
                await reply.write(chunk)
            last = event({"choices": [], "usage": usage(sequence)}) if with_usage else b""
            await reply.write_eof(last + b"data: [DONE]\n\n")
        return reply

    def _tokens(self, prompt):
        return prompt if isinstance(prompt, list) else self._tokenizer.encode(prompt, add_special_tokens=False).ids

    async def _tokenize(self, request):
        prompt = (await request.json()).get("prompt")
        if prompt is None:
            return web.json_response({"error": {"message": "this model has no chat template"}}, status=400)
        return web.json_response({"tokens": self._tokens(prompt)})

    async def _restart(self, request):
        if self._calls:
            raise web.HTTPConflict
        self._timing = msgspec.json.decode(await request.read(), type=Timing)
        self._batcher = Batcher(self._timing.cache_tokens)
        self._batcher.reset()
        self._publish()
        return web.Response()

    async def _health(self, _):
        return web.Response()

    async def _models(self, _):
        return web.json_response({"object": "list", "data": [{"id": "m", "object": "model", "owned_by": "vllm"}]})

    async def _metrics(self, _):
        batcher, totals = self._batcher, self._totals
        values = {
            "num_requests_running": len(batcher.running),
            "num_requests_waiting": len(batcher.waiting),
            "kv_cache_usage_perc": 1 - batcher.free_blocks / batcher.capacity_blocks,
            "prefix_cache_queries_total": totals["prompt"],
            "prefix_cache_hits_total": totals["cached"],
            "request_prefill_time_seconds_count": totals["requests"],
            "request_prefill_time_seconds_sum": totals["prefill_s"],
            "request_prefill_kv_computed_tokens_count": totals["requests"],
            "request_prefill_kv_computed_tokens_sum": totals["prompt"] - totals["cached"],
        }
        lines = [f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items()]
        config = f'block_size="{BLOCK_SIZE}",engine="0",num_gpu_blocks="{batcher.capacity_blocks}"'
        return web.Response(text="".join(lines) + f"vllm:cache_config_info{{{config}}} 1.0\n")


def completion(sequence, sent_tokens):
    reason = "length" if sequence.output_tokens == sequence.max_tokens else None
    choice = {"index": 0, "text": " the" * (sequence.output_tokens - sent_tokens), "finish_reason": reason}
    return {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "m", "choices": [choice]}


def usage(sequence):
    counts = {"prompt_tokens": len(sequence.tokens), "completion_tokens": sequence.output_tokens}
    return counts | {
        "total_tokens": sequence.length,
        "prompt_tokens_details": {"cached_tokens": sequence.cached_tokens},
    }


async def serve(model, ports):
    tokenizer = smollm2_tokenizer(Path(model), "vllm")
    engines = [Engine(tokenizer, port) for port in ports]
    for engine, port in zip(engines, ports, strict=True):
        runner = web.AppRunner(engine.app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.gather(*(engine.run() for engine in engines))


if __name__ == "__main__":
    allow_many_sockets()
    uvloop.run(serve(sys.argv[1], list(map(int, sys.argv[2:]))))
