"""Blocks, evictions and requests' pins on the admin port, for our worker and for a stock engine."""

import json

import anthropic
import openai

from tests.support.processes import Router, Worker, http, wait_for
from tests.support.traffic import tokens, words
from tests.support.zmq_engine import Sidecar, ZmqEngine


def test_a_stock_engines_blocks_evictions_and_request_pins_are_seen_on_both_routers(start, redis, smollm2):
    engine = start(ZmqEngine(capacity_tokens=2048, model=smollm2))
    sidecar = start(Sidecar(engine, "--redis-url", redis.url))
    first, second = (start(Router("--redis-url", redis.url, "--model", smollm2)) for _ in range(2))
    sidecar.ready()
    for router in (first, second):
        wait_for(lambda router=router: router.ready().workers()[engine.id]["index"] == "exact")
        wait_for(lambda router=router: router.get("/stats")["routers"] == 2)

    def held(router):
        return {each["hash"] for each in json.loads(router.cli("cache", "blocks", "--json").stdout)["blocks"]}

    reply = first.complete(tokens("pinned", 500), pin_prefix=320)
    first.record(reply)
    request = first.get(f"/cache/requests/{reply.headers['x-request-id']}")
    hashes = request["block_hashes"]
    assert (request["worker"], request["prompt_tokens"], len(hashes)) == (engine.id, 500, 31)
    wait_for(lambda: held(second) == set(hashes))
    page = second.get(f"/cache/blocks?worker={engine.id}&limit=20")
    rest = second.get(f"/cache/blocks?worker={engine.id}&cursor={page['next']}")
    assert ([each["hash"] for each in page["blocks"] + rest["blocks"]], rest["next"]) == (sorted(hashes), None)

    [pin] = wait_for(lambda: second.get("/pins")["pins"])
    assert (pin["name"], pin["tokens"], pin["best_effort"]) == (f"request:{hashes[19]}", 320, True)
    for number in range(5):
        engine.complete(tokens(number, 500))
    wait_for(lambda: second.get("/cache/stats")["evicted_blocks"] >= 31)
    wait_for(lambda: held(second) >= set(hashes[:20]))
    assert "Removed" in second.cli("pin", "remove", pin["name"]).stdout
    wait_for(lambda: not first.get("/pins")["pins"])
    assert engine.id in first.cli("cache", "stats").stdout


def test_our_worker_serves_the_makers_other_apis_and_shows_its_pins_at_the_router(start, tiny_model):
    worker = start(Worker(tiny_model))
    router = start(Router("--worker-urls", worker.url, "--model", tiny_model))
    worker.ready()
    router.ready().caught_up(worker)
    reply = router.complete(tokens("pinned", 100), pin_prefix=True)
    path = f"/cache/requests/{reply.headers['x-request-id']}"
    router.record(reply)
    assert router.get(path).items() >= worker.get(path).items()
    assert router.get("/cache/blocks").items() >= worker.get("/cache/blocks").items()
    [pin] = router.get("/pins")["pins"]
    assert (pin["tokens"], pin["best_effort"], pin["name"] in router.cli("pin", "list").stdout) == (96, False, True)
    assert http.delete(f"{router.admin_url}/pins/{pin['name']}").json()["removed"]
    assert worker.get("/cache/pins")["pins"] == []

    responses = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none").responses
    messages = anthropic.Anthropic(base_url=router.url, api_key="none").messages
    asked = {"model": "m", "instructions": words(1, 100), "input": "Name a river.", "max_output_tokens": 4}
    cold = responses.create(**asked)
    router.caught_up(worker)
    raw = responses.with_raw_response.create(**asked)
    predicted = int(raw.headers["x-warmroute-predicted-tokens"])
    assert raw.parse().usage.input_tokens_details.cached_tokens == predicted > 90
    with responses.stream(**asked | {"previous_response_id": cold.id, "input": "Another."}) as stream:
        last = list(stream)[-1].response
    assert (
        last.usage.input_tokens > cold.usage.input_tokens and last.usage.input_tokens_details.cached_tokens >= predicted
    )
    assert responses.retrieve(cold.id) == cold

    chat = {"model": "m", "system": asked["instructions"], "messages": [{"role": "user", "content": "Name a river."}]}
    with messages.stream(**chat, max_tokens=4) as stream:
        usage = stream.get_final_message().usage
        assert (
            int(stream.response.headers["x-warmroute-predicted-tokens"]) == usage.cache_read_input_tokens == predicted
        )
    assert messages.count_tokens(**chat).input_tokens == usage.input_tokens + predicted == cold.usage.input_tokens

    tools = [{"name": "search", "input_schema": {"type": "object"}}]
    warned = messages.with_raw_response.create(**chat, tools=tools, max_tokens=1)
    assert "leaves tools out" in warned.headers["x-warmroute-warning"]
    stats = worker.get("/cache/stats")

    def counted():
        [row] = router.get("/usage")["usage"]
        return row["prompt_tokens"], row["cached_tokens"], row["estimated"]

    wait_for(lambda: counted() == (stats["hit_tokens"] + stats["miss_tokens"], stats["hit_tokens"], False))
