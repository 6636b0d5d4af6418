"""A stand-in for a stock engine that stores responses and jobs, on a thread of its own.

From the source of vLLM 0.36 and SGLang 1.0.1: a stored response or a video goes to anyone who has its id,
`request_id` becomes a response's id, a path with a trailing slash is redirected by its `Host` header, and
`system_fingerprint` is on a stream's usage event if there is one and otherwise on its finishing event.
Its tokens are words, and it caches them in blocks of 16.
"""

import asyncio
import json
import socket
import threading
import uuid

from aiohttp import web

BLOCK_WORDS = 16


class StoringEngine:
    def __init__(self, model="m", owner="vllm", *, api_key=None, unsalted=(), counts=True, caches=True, status=200):
        self.model, self.owner, self.api_key = model, owner, api_key
        self.unsalted, self.counts, self.caches, self.status = unsalted, counts, caches, status
        self.breaks_jobs = False  # takes a job, and then drops the connection
        self.received = []  # (path, headers, fields)
        self.stored = {}
        self._blocks = set()
        self._sock = socket.create_server(("127.0.0.1", 0))
        self.id = f"127.0.0.1:{self._sock.getsockname()[1]}"
        self.url = f"http://{self.id}"

    def __enter__(self):
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.SockSite(runner, self._sock).start()
        await self._stopping.wait()
        await runner.cleanup()

    async def _handle(self, request):
        path = request.path
        if not path.startswith("/v1/"):
            return web.Response(status=200 if path in ("/health", "/ready") else 404)
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if path == "/v1/models":
            return web.json_response({"data": [{"id": self.model, "owned_by": self.owner}]})
        if path.endswith("/"):
            return web.Response(
                status=307, headers={"Location": str(request.url.with_path(path[:-1], keep_query=True))}
            )
        is_form = request.content_type == "multipart/form-data"
        fields = dict(await request.post()) if is_form else json.loads(await request.read() or "{}")
        self.received.append((path, request.headers, fields))
        if self.status != 200:
            return web.json_response({"error": {"message": "from the engine"}}, status=self.status)
        if path.split("/")[2] in ("responses", "videos"):
            return self._store(request, fields)
        if path in ("/v1/completions", "/v1/chat/completions", "/v1/messages"):
            return self._generate(path, fields)
        return web.json_response({"model": self.model, "asked": fields.get("model")})

    def _store(self, request, fields):
        collection, *rest = request.path.split("/")[2:]
        if not rest and request.method == "GET":
            return web.json_response({"data": list(self.stored.values())})
        named = rest[0] if rest and rest[0] != "input_tokens" else fields.get("previous_response_id")
        if named and named not in self.stored:
            return web.json_response({"error": {"message": "not stored here"}}, status=404)
        if rest:
            return web.json_response(self.stored.pop(named) if request.method == "DELETE" else self.stored.get(named))
        item = {"id": fields.get("request_id") or f"{collection}_{uuid.uuid4().hex}", "input": fields.get("input")}
        tokens, cached_tokens = self._prefill(request.path, fields)
        item["usage"] = {"input_tokens": tokens, "input_tokens_details": {"cached_tokens": cached_tokens}}
        if fields.get("store", True):
            self.stored[item["id"]] = item
        if self.breaks_jobs:
            request.transport.abort()
        if fields.get("stream"):
            created = {"type": "response.created", "response": {"id": item["id"]}}
            return events(created, {"type": "response.completed", "response": item})
        return web.json_response(item)

    def _generate(self, path, fields):
        if path not in self.unsalted and not isinstance(fields.get("cache_salt"), str | None):
            return web.json_response({"error": {"message": "cache_salt: Input should be a valid string"}}, status=400)
        tokens, cached_tokens = self._prefill(path, fields)
        if path == "/v1/messages":
            counted = {"cache_read_input_tokens": cached_tokens} if self.counts else {}
            return web.json_response({"usage": {"input_tokens": tokens - cached_tokens * self.counts} | counted})
        counted = {"prompt_tokens_details": {"cached_tokens": cached_tokens}} if self.counts else {}
        usage = {"usage": {"prompt_tokens": tokens, "completion_tokens": 1} | counted}
        finish, fingerprint = {"choices": [{"text": "ok", "finish_reason": "stop"}]}, {"system_fingerprint": "vllm-1"}
        if not fields.get("stream"):
            return web.json_response(finish | usage)
        if (fields.get("stream_options") or {}).get("include_usage"):
            return events(finish, {"choices": []} | usage | fingerprint, "[DONE]")
        return events(finish | fingerprint, "[DONE]")

    def _prefill(self, path, fields):
        turns = [str(turn["content"]) for turn in fields.get("messages", ())]
        words = " ".join([*turns, str(fields.get("prompt") or fields.get("input") or "")]).split()
        salt = None if path in self.unsalted else fields.get("cache_salt")
        blocks = [(salt, *words[:end]) for end in range(BLOCK_WORDS, len(words), BLOCK_WORDS)]
        cached_tokens = BLOCK_WORDS * sum(block in self._blocks for block in blocks)
        if self.caches:
            self._blocks.update(blocks)
        return len(words), cached_tokens


def events(*documents):
    lines = [each if isinstance(each, str) else json.dumps(each, separators=(",", ":")) for each in documents]
    return web.Response(text="".join(f"data: {line}\n\n" for line in lines), content_type="text/event-stream")
