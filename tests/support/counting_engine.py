"""A stand-in for vLLM that keeps its own books, and loads LoRA adapters as vLLM does."""

import asyncio
import json
from collections import Counter, defaultdict

from aiohttp import web

from tests.support.stand_in import StandIn, open_stream, sse


class CountingEngine(StandIn):
    """A word is a token. A request's `user` says whom to count it for."""

    def __init__(self, model="m", slots=None, loads_adapters=True):
        super().__init__(model, "vllm")
        self.counts = defaultdict(Counter)  # by user and model
        self.fails = False
        self.finished = []
        self.gate = asyncio.Event()
        self.gate.set()
        self.adapter_calls = []
        self._loads_adapters = loads_adapters
        self._slots = asyncio.Semaphore(slots or 1 << 20)
        self._seen = set()

    async def answer(self, request):
        if request.path.endswith("_lora_adapter"):
            return self._change_adapter(request.path, await request.json())
        if request.content_type == "multipart/form-data":
            return web.json_response({"text": self.model})
        body = await request.json()
        if "user" not in body:
            return web.json_response({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}})
        if self.fails:
            return web.json_response({"error": {"message": "out of memory"}}, status=500)
        async with self._slots:
            await self.gate.wait()
            self.finished.append(body["user"])
            return await self._generate(request, body)

    async def _generate(self, request, body):
        text = body.get("prompt") or body.get("input") or body["messages"][-1]["content"]
        prompt_tokens, output_tokens = len(text.split()), body.get("max_tokens", 0)
        cached_tokens = prompt_tokens // 16 * 16 if text in self._seen else 0
        self._seen.add(text)
        counted = {"requests": 1, "prompt_tokens": prompt_tokens, "cached_tokens": cached_tokens}
        self.counts[body["user"], body["model"]].update(counted | {"output_tokens": output_tokens})
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
        usage |= {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
        if request.path == "/v1/embeddings":
            return web.json_response({"data": [{"embedding": [0.25] * body["dimensions"]}], "usage": usage})
        if request.path == "/v1/messages":
            usage = {"input_tokens": prompt_tokens - cached_tokens, "cache_read_input_tokens": cached_tokens}
            return web.json_response(
                {"type": "message", "content": [], "usage": usage | {"output_tokens": output_tokens}}
            )
        if not body.get("stream"):
            return web.json_response({"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage})
        response = await open_stream(request)
        await response.write(sse({"choices": [{"index": 0, "text": "all in one event"}]}))
        if body.get("suffix") == "hang":
            await asyncio.Event().wait()
        await response.write(sse({"choices": [{"index": 0, "text": "", "finish_reason": "length"}]}))
        if (body.get("stream_options") or {}).get("include_usage"):
            await response.write(sse({"choices": [], "usage": usage}))
        await response.write(sse(b"[DONE]"))
        return response

    def _change_adapter(self, path, body):
        name = body["lora_name"]
        self.adapter_calls.append((path, name))
        if not self._loads_adapters:
            return web.json_response({"detail": "Not Found"}, status=404)
        if "unload" in path:
            return web.Response(text="Success") if self.adapters.pop(name, None) else _refusal(404, "cannot be found")
        if name in self.adapters:
            return _refusal(400, "has already been loaded")
        if "missing" in body["lora_path"]:
            return _refusal(404, f"No adapter found for {body['lora_path']}")
        self.adapters[name] = body["lora_path"]
        return web.Response(text="Success")


def _refusal(status, message):
    return web.Response(
        status=status, text=json.dumps({"error": {"message": message}}), content_type="application/json"
    )
