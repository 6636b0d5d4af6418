"""Which routes reach an engine, and how those outside OpenAI's API are placed and kept to their tenant."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from router.config.access import Access, TenantSpec
from router.config.schema import ModelSpec, PoolSpec
from router.config.web_addresses import route_path
from router.prompts.stored import stored_use
from router.proxy.relay import HOLD_S
from router.proxy.routes import AllowedRoutes
from router.scheduling.request import NO_USE
from tests.support.stand_in import StandIn, live_router, open_stream, sse, warm
from tests.support.traffic import words
from worker.protocol.errors import RequestError, SetupError
from worker.protocol.hashing import unpack_tokens

NATIVE = "/tokenize /detokenize /score /rerank /v2/rerank /pooling /classify /generate /inference/v1/generate".split()
# Of vLLM 0.36 and SGLang 1.0.1, and then some that no engine has yet.
CONTROLS = """
    /v1/fault_tolerance/apply /v1/fault_tolerance/status /fault_tolerance/apply /v1/load_lora_adapter
    /v1/unload_lora_adapter /v1/set_lora /v1/merge_lora_weights /v1/list_loras /v1/model_info /v1/loads
    /inference/v1/abort_requests /abort_request /sleep /pause /reset_prefix_cache /flush_cache /collective_rpc
    /update_weights_from_disk /invocations /metrics /server_info /rollout/generate /cache/pins
    /v1/shutdown /v2/reload /v1/chat/completions/abort /generate/abort /v1/responses/a/b/c /v1/audio/reload
    /v1/responses/../sleep /v1/responses/%2e%2e /v1/responses/. /v1//completions /v1/Completions /
""".split()
TENANTS = Access(tenants=(TenantSpec(name="a", api_keys=("key-a",)), TenantSpec(name="b", api_keys=("key-b",))))
A, B = {"x-api-key": "key-a"}, {"x-api-key": "key-b"}


class NativeEngine(StandIn):
    """It has the routes outside /v1, and counts hits on the two that generate as their engines do."""

    def __init__(self, model="m", *, obeys_salt=True):
        super().__init__(model)
        self.app.add_routes([web.post(path, self._handle) for path in NATIVE])
        self._obeys_salt = obeys_salt
        self._seen = set()

    async def answer(self, request):
        if request.content_type == "multipart/form-data":
            return web.json_response({"text": ""})
        fields = json.loads(await request.read())
        prompt = str(fields.get("text") or fields.get("token_ids")), self._obeys_salt and fields.get("cache_salt")
        cached_tokens = 16 * (prompt in self._seen)
        self._seen.add(prompt)
        if request.path == "/generate":
            return web.json_response({"text": "a", "meta_info": {"prompt_tokens": 99, "cached_tokens": cached_tokens}})
        usage = {"prompt_tokens": 99, "prompt_tokens_details": {"cached_tokens": cached_tokens}}
        return web.json_response({"choices": [], "usage": usage})


def status_of(routes, method, path):
    try:
        routes.check(method, path)
    except RequestError as error:
        return error.status
    return 200


def test_no_control_passes_with_any_method():
    methods = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
    routes = AllowedRoutes()
    assert [path for path in CONTROLS if {status_of(routes, method, path) for method in methods} != {404}] == []


def test_a_post_cannot_pass_as_the_id_of_a_stored_item():
    with pytest.raises(RequestError) as refusal:
        AllowedRoutes().check("POST", "/v1/responses/abort_all")
    assert (refusal.value.status, refusal.value.headers["Allow"]) == (405, "GET, DELETE, HEAD, OPTIONS")


def test_an_operator_can_add_a_path_or_a_tree():
    routes = AllowedRoutes([route_path("/v1/ocr/"), route_path("/v1/threads/*")])
    passing = ["/v1/ocr", "/v1/threads", "/v1/threads/a/runs"]
    others = ["/v1/ocr/more", "/v1/threadsx", "/v1/threads/../sleep", "/v1/threads//a"]
    assert [path for path in passing + others if status_of(routes, "PATCH", path) == 200] == passing
    for text in ("/*", "v1/ocr", "/v1/*/runs", "/v1/../sleep"):
        with pytest.raises(SetupError, match="must be a path"):
            route_path(text)


def test_the_native_routes_store_nothing_and_an_added_one_may():
    assert {stored_use("POST", path, {}) for path in NATIVE} == {NO_USE}
    assert stored_use("POST", "/ocr", {}).starts_job


async def test_only_listed_routes_reach_a_worker(fleet):
    router, worker = await fleet(extra_paths=("/v1/ocr",))
    refused = await router.post({"instruction": "pause"}, "/v1/fault_tolerance/apply")
    assert (refused.status, b"--extra-paths" in refused.data, worker.received) == (404, True, [])
    assert (await router.post({}, "/v1/ocr")).status == 200


async def test_each_route_and_an_upload_go_by_their_model(enter, renderer):
    engines = [await enter(NativeEngine(name)) for name in ("one", "two")]
    models = tuple(ModelSpec(name=each.model, pools=(PoolSpec(urls=(each.url,)),)) for each in engines)
    router = await enter(live_router([], renderer, models=models))
    for engine in engines:
        form = aiohttp.FormData()
        form.add_field("file", b"RIFF", filename="a.wav")
        form.add_field("model", engine.model)
        replies = [await router.post({"model": engine.model, "text": "a"}, path) for path in NATIVE]
        replies.append(await router.session.post(f"{router.url}/v1/audio/transcriptions", data=form))
        assert {(each.status, each.headers["x-warmroute-worker"]) for each in replies} == {(200, engine.id)}
    assert {(await router.post({"text": "a"}, path)).status for path in NATIVE} == {400}


async def test_a_native_prompt_finds_the_worker_that_has_it(enter, renderer):
    engines = [await enter(NativeEngine()) for _ in range(3)]
    router = await enter(live_router(engines, renderer))
    text = words(1, 400)
    token_ids = unpack_tokens(renderer.completion({"prompt": text})[0].tokens).tolist()
    query = words(2, 400)
    groups = [
        [
            ("/v1/completions", {"prompt": text}),
            ("/generate", {"text": text + " more"}),
            ("/generate", {"input_ids": token_ids}),
            ("/inference/v1/generate", {"token_ids": token_ids, "sampling_params": {"max_tokens": 3}}),
        ],
        [("/rerank", {"query": query, "documents": ["a"]}), ("/score", {"text_1": query, "text_2": "b"})],
        [("/pooling", {"input": words(3, 400)}), ("/classify", {"input": words(3, 400)})],
    ]
    for group in groups:
        first, *later = [(await router.post(body, path)).headers for path, body in group]
        assert {each["x-warmroute-worker"] for each in later} == {first["x-warmroute-worker"]}
        assert min(int(each["x-warmroute-predicted-tokens"]) for each in later) > 200
    with_image = await router.post({"text": text, "image_data": "a.png"}, "/generate")
    only_tokenized = await router.post({"prompt": text}, "/tokenize")
    assert [each.headers["x-warmroute-predicted-tokens"] for each in (with_image, only_tokenized)] == ["0", "0"]


async def test_tenants_are_apart_on_the_native_routes(enter, renderer):
    engine = await enter(NativeEngine())
    router = await enter(live_router([engine], renderer, access=TENANTS))
    for seed, path in enumerate(NATIVE):
        body = {"text": words(seed, 200), "token_ids": list(range(200)), "cache_salt": None}
        assert (await router.post(body, path)).status == 401
        await router.post(body, path, headers=A)
        reply = await router.post(body, path, headers=B)
        salts = [json.loads(sent)["cache_salt"] for _, sent in engine.received[-2:]]
        assert (reply.headers["x-warmroute-predicted-tokens"], salts) == ("0", ["tenant:a:", "tenant:b:"]), path

    image = {"type": "image_url", "uuid": "theirs"}
    shared = [
        ("/inference/v1/generate", {"content_parts": [image]}),
        ("/inference/v1/generate", {"features": {"mm_hashes": {"image": ["theirs"]}}}),
        ("/generate", {"kv_hints": {"actions": []}}),
        ("/generate", {"session_params": {"id": "theirs"}}),
        ("/rerank", {"query": {"content": [image]}}),
        ("/score", {"data_2": ["a", {"content": [image]}]}),
        ("/v1/chat/completions/batch", {"messages": [[{"role": "user", "content": [image]}]]}),
    ]
    engine.received.clear()
    assert {(await router.post(body, path, headers=A)).status for path, body in shared} == {400}
    assert engine.received == []


@pytest.mark.parametrize("path", ["/generate", "/inference/v1/generate"])
async def test_an_engine_that_drops_the_salt_on_a_native_route_serves_no_tenant_there(enter, renderer, path):
    engine = await enter(NativeEngine(obeys_salt=False))
    router = await enter(live_router([engine], renderer, access=TENANTS))
    reply = await router.post({"text": "a", "token_ids": [1]}, path, headers=A)
    assert (reply.status, b"cannot_isolate" in reply.data) == (403, True)


@pytest.mark.parametrize(
    ("path", "event"),
    [
        ("/generate", {"text": "a", "meta_info": {"prompt_tokens": 7, "completion_tokens": 1, "cached_tokens": 0}}),
        ("/inference/v1/generate", {"choices": [{"token_ids": [5]}], "usage": {"prompt_tokens": 7}}),
    ],
)
async def test_a_native_stream_is_judged_counted_and_not_held_back(enter, renderer, path, event):
    engines = [await enter(NativeEngine()) for _ in range(2)]
    router = await enter(live_router(engines, renderer))
    text = words(1, 100)
    token_ids = unpack_tokens(renderer.completion({"prompt": text})[0].tokens).tolist()
    holder, other = await warm(router, {"prompt": text}, *engines)
    counted_tokens = (await router.admin("/stats"))["prompt_tokens"]
    seen = asyncio.Event()

    async def erring(request):
        response = await open_stream(request)
        await response.write(sse({"error": {"message": "out of memory", "code": 500}}, b"[DONE]"))
        return response

    async def streaming(request):
        response = await open_stream(request)
        await response.write(sse(event))
        await seen.wait()
        await response.write(sse(b"[DONE]"))
        return response

    holder.answer = erring
    other.answer = streaming
    body = {"text": text, "token_ids": token_ids, "stream": True}
    async with asyncio.timeout(HOLD_S / 2), router.session.post(router.url + path, json=body) as reply:
        assert await reply.content.readuntil(b"\n\n") == sse(event)
        seen.set()
        assert await reply.read() == sse(b"[DONE]")
    assert (len(holder.received), (await router.admin("/stats"))["prompt_tokens"]) == (1, counted_tokens + 7)
