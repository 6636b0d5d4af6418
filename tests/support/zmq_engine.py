"""A stand-in for stock vLLM or SGLang, and a real sidecar process in front of it.

The engine tokenizes, hashes, caches and evicts with its own code, and publishes real ZMQ frames. It runs on
threads of its own, so plain and async tests can both use it:

    engine = start(ZmqEngine("sglang", block_size=1))
    sidecar = start(Sidecar(engine, "--redis-url", redis.url)).ready()
    engine.complete(list(range(100)))
    sidecar.caught_up()
"""

import asyncio
import itertools
import json
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections import OrderedDict

import tokenizers
from aiohttp import web

from tests.support.kv_events import Dialect, Publisher, chain_digests, pack_batch
from tests.support.processes import WARMROUTE, Process, free_port, http, wait_for

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def free_ports(count):
    """The first of `count` consecutive free ports."""
    while True:
        first = free_port()
        try:
            for port in range(first + 1, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first
        except (OSError, OverflowError):
            continue


def smollm2_tokenizer(model, dialect):
    """vLLM splits text as GPT2Tokenizer does. SGLang splits as tokenizer.json says, with digits first."""
    document = json.loads((model / "tokenizer.json").read_bytes())
    if not dialect.startswith("sglang"):
        document["pre_tokenizer"] = document["pre_tokenizer"]["pretokenizers"][-1]
    return tokenizers.Tokenizer.from_str(json.dumps(document)).compile()


class ZmqEngine:
    """With `model`, a folder, it tokenizes as SmolLM2 does; without, text is its UTF-8 bytes, and it has no /tokenize.

    `adapters` maps each LoRA name to the path of its weights. Routes in `missing` answer 404.
    """

    def __init__(self, dialect="vllm", *, block_size=16, capacity_tokens=1 << 16, ranks=1, model=None, **options):
        self.dialect = Dialect(dialect)
        self.block_size, self.capacity_tokens, self.ranks = block_size, capacity_tokens, ranks
        self.name = options.pop("name", "m")
        self.adapters = options.pop("adapters", {})
        self.missing = {*options.pop("missing", ()), *([] if model else ["/tokenize"])}
        self.binds = options.pop("binds", True)
        self.waiting = 0
        self.received = []  # (path, body, rank)
        self._buffer_steps = options.pop("buffer_steps", 10_000)
        has_replay, autostart = options.pop("replay", True), options.pop("started", True)
        assert not options, options
        self._tokenizer = model and smollm2_tokenizer(model, dialect)
        self._port = free_ports(1 + 2 * ranks)
        self.id = f"127.0.0.1:{self._port}"
        self.url = f"http://{self.id}"
        self.events = f"tcp://127.0.0.1:{self._port + 1}"
        self.replay = f"tcp://127.0.0.1:{self._port + 1 + ranks}" if has_replay else None
        self.publishers = []
        if autostart:
            self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """A new process: an empty cache, and counters from zero."""
        self.started_s = time.time()
        self.prompt_tokens = self.cached_tokens = 0
        self.caches = [OrderedDict() for _ in range(self.ranks)]
        self._queued = [[self.dialect.cleared()] if self.dialect.engine == "sglang" else [] for _ in self.caches]
        self._turns = itertools.cycle(range(self.ranks))
        self.publishers = [
            Publisher(
                f"tcp://127.0.0.1:{self._port + 1 + rank}",
                self.replay and f"tcp://127.0.0.1:{self._port + 1 + self.ranks + rank}",
                binds=self.binds,
                buffer_steps=self._buffer_steps,
                topic_in_replay=not self.dialect.arrays,
            )
            for rank in range(self.ranks)
        ]
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        serving = self._serve(socket.create_server(("127.0.0.1", self._port), backlog=1024))
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[serving], daemon=True)
        self._thread.start()

    def stop(self):
        if self.publishers:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self._loop.close()
        while self.publishers:
            self.publishers.pop().close()

    def restart(self):
        self.stop()
        self.start()

    def reset(self, rank=None, *, announce=True):
        for number in range(self.ranks) if rank is None else [rank]:
            self.caches[number].clear()
            if announce:
                self.publish([self.dialect.cleared()], number)

    def publish(self, events, rank=0):
        self.publishers[rank].publish(pack_batch(events, rank=rank))

    def complete(self, prompt, rank=None, **fields):
        """Sends a completion straight to the engine, and returns its cached tokens."""
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        reply = http.post(f"{self.url}/v1/completions", json={"prompt": prompt} | fields, headers=headers)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def tokenize(self, body):
        text = self._chat_text(body["messages"]) if "messages" in body else body["prompt"]
        if isinstance(text, list):
            return text
        return self._tokenizer.encode(text, add_special_tokens=False).ids if self._tokenizer else list(text.encode())

    def prefill(self, tokens, rank=0, salt=None, adapter=None):
        """Caches the prompt, evicting the least recently used leaves, and returns its cached tokens."""
        cache, size = self.caches[rank], self.block_size
        digests = chain_digests(tokens, size, salt, adapter, self.adapters.get(adapter))
        held = len(list(itertools.takewhile(cache.__contains__, digests)))
        for digest in reversed(digests):
            cache[digest] = None
            cache.move_to_end(digest)
        evicted = [cache.popitem(last=False)[0] for _ in range(len(cache) - self.capacity_tokens // size)]
        events, self._queued[rank] = self._queued[rank], []
        if evicted:
            events.append(self.dialect.removed(evicted))
        if held < len(digests):
            parent, new_tokens = digests[held - 1] if held else None, tokens[held * size : len(digests) * size]
            events.append(self.dialect.stored(digests[held:], parent, new_tokens, size, salt=salt, adapter=adapter))
        if events:
            self.publish(events, rank)
        cached_tokens = min(held, (len(tokens) - 1) // size) * size
        self.prompt_tokens += len(tokens)
        self.cached_tokens += cached_tokens
        return cached_tokens

    def metrics_text(self):
        size, capacity = self.block_size, self.capacity_tokens
        if self.dialect.engine == "sglang":
            lines = [f"sglang:prompt_tokens_total {self.prompt_tokens}"]
            lines += [f'sglang:cached_tokens_total{{cache_source="device"}} {self.cached_tokens}']
            gauges = {"num_queue_reqs": self.waiting, "page_size": size, "max_total_num_tokens": capacity}
            lines += [f'sglang:{n}{{dp_rank="{r}"}} {v}' for r in range(self.ranks) for n, v in gauges.items()]
            return "\n".join(lines) + "\n"
        lines = [f"process_start_time_seconds {self.started_s}"]
        lines += [f'vllm:prefix_cache_queries_total{{engine="0"}} {self.prompt_tokens}']
        lines += [f'vllm:prefix_cache_hits_total{{engine="0"}} {self.cached_tokens}']
        for rank in range(self.ranks):
            config = f'block_size="{size}",num_gpu_blocks="{capacity // size * self.ranks}"'
            lines += [f'vllm:cache_config_info{{{config},engine="{rank}"}} 1.0']
            lines += [f'vllm:num_requests_waiting{{engine="{rank}"}} {self.waiting}']
        return "\n".join(lines) + "\n"

    def cards(self):
        base = {"id": self.name, "object": "model", "owned_by": self.dialect.engine, "root": self.name, "parent": None}
        return [base] + [base | {"id": name, "root": path, "parent": self.name} for name, path in self.adapters.items()]

    def _chat_text(self, messages):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": SYSTEM}, *messages]
        joint, text = " " if self.dialect.engine == "sglang" else "\n", ""
        for message in messages:
            content = message.get("content") or ""
            if isinstance(content, list):
                content = joint.join(part["text"] for part in content if "text" in part)
            text += f"<|im_start|>{message['role']}\n{content}<|im_end|>\n"
        return text + "<|im_start|>assistant\n"

    async def _serve(self, sock):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.SockSite(runner, sock).start()
        await self._stopping.wait()
        await runner.cleanup()

    async def _handle(self, request):
        match None if request.path in self.missing else request.path:
            case "/health":
                return web.Response()
            case "/metrics":
                return web.Response(text=self.metrics_text())
            case "/v1/models":
                return web.json_response({"object": "list", "data": self.cards()})
            case "/server_info" if self.dialect.engine == "sglang":
                return web.json_response({"kv_events": {"block_size": self.block_size, "dp_size": self.ranks}})
            case "/tokenize":
                tokens = self.tokenize(await request.json())
                return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": 1 << 20})
            case "/reset_prefix_cache" | "/flush_cache":
                self.reset()
                return web.json_response({"success": True})
            case "/v1/completions" | "/v1/chat/completions":
                return self._generate(request, await request.json())
        raise web.HTTPNotFound

    def _generate(self, request, body):
        model = body.get("model") or self.name
        if model != self.name and model not in self.adapters:
            return web.json_response({"error": {"message": f"no model {model}"}}, status=404)
        chosen = request.headers.get("X-data-parallel-rank")
        rank = next(self._turns) if chosen is None else int(chosen)
        self.received.append((request.path, body, rank))
        tokens = self.tokenize(body)
        cached = self.prefill(tokens, rank, body.get("cache_salt"), model if model in self.adapters else None)
        usage = {"prompt_tokens": len(tokens), "completion_tokens": 1, "total_tokens": len(tokens) + 1}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        member = "delta" if body.get("stream") else "message"
        said = {member: {"role": "assistant", "content": "ok"}} if "messages" in body else {"text": "ok"}
        choice = {"index": 0, "finish_reason": "stop"} | said
        reply = {"id": f"cmpl-{uuid.uuid4().hex}", "model": model, "choices": [choice]}
        if not body.get("stream"):
            return web.json_response(reply | {"usage": usage})
        chunks = [json.dumps(reply)]
        if (body.get("stream_options") or {}).get("include_usage"):
            chunks.append(json.dumps(reply | {"choices": [], "usage": usage}))
        text = "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"])
        return web.Response(text=text, content_type="text/event-stream")


class Sidecar(Process):
    """`kill()` and then `start()` restart it with its state; `forget()` in between loses that."""

    def __init__(self, engine, *flags):
        self.engine = engine
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.state_dir = tempfile.mkdtemp()
        flags = ["--port", self.port, "--state-dir", self.state_dir, "--engine", engine.dialect.engine, *flags]
        flags += ["--engine-url", engine.url, "--events", engine.events]
        flags += ["--replay", engine.replay] if engine.replay else []
        super().__init__([*WARMROUTE, "sidecar", *flags, *([] if engine.binds else ["--events-bind"])])

    def __exit__(self, *error):
        try:
            super().__exit__(*error)
        finally:
            self.forget()

    def forget(self):
        shutil.rmtree(self.state_dir, ignore_errors=True)

    def get(self, path):
        return http.get(self.url + path).json()

    def status(self, rank=0):
        with http.stream("GET", f"{self.url}/cache/events?rank={rank}") as reply:
            return json.loads(next(reply.iter_lines()))

    def metric(self, name, rank=0):
        label = f'warmroute_sidecar_{name}{{rank="{rank}"}} '
        lines = http.get(f"{self.url}/metrics").text.splitlines()
        return next(float(line.removeprefix(label)) for line in lines if line.startswith(label))

    def ready(self):
        """Waits until it is subscribed to every rank, and has polled the engine."""
        wait_for(lambda: self._answers(f"{self.url}/health") and self.get("/health")["engine"] == "ok")
        wait_for(lambda: all(publisher.subscribed() for publisher in self.engine.publishers))
        wait_for(lambda: len(self.get("/health")["feeds"]) == self.engine.ranks)
        return self

    def caught_up(self):
        """Waits until it has applied the last batch of each rank."""
        for rank, publisher in enumerate(self.engine.publishers):
            wait_for(lambda: self.metric("next_batch", rank) == publisher.seq)  # noqa: B023
        return self
