"""Two real vLLMs with NIXL and the real model, behind the router."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.live.engines import MODEL_NAME, NixlVllm
from tests.live.fleet import Sidecar, doctor
from tests.support.processes import Redis, Router, wait_for
from tests.support.traffic import words

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

PATHS = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
PREFILL_WORKER = "x-warmroute-prefill-worker"


@pytest.fixture(scope="module")
def pair(smollm2, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(NixlVllm(smollm2, role)) for role in ("kv_producer", "kv_consumer")]
        redis = stack.enter_context(Redis())
        sidecars = [stack.enter_context(Sidecar(each, redis, tmp_path_factory.mktemp("state"))) for each in engines]
        for engine in engines:
            engine.ready()
        yield engines, sidecars


@pytest.fixture
def split(pair, smollm2, start):
    (prefill, decode), sidecars = pair
    for engine in (prefill, decode):
        if engine.process.poll() is not None:
            engine.start()
    prefill.ready(), decode.ready()
    urls = "--prefill-urls", sidecars[0].url, "--decode-urls", sidecars[1].url
    router = start(Router("--model", smollm2, *urls, "--split", "always")).ready(2)
    wait_for(lambda: all(worker["feed"] and worker["block_size"] for worker in router.workers().values()))
    return router, prefill, decode


def body_for(path, text, tokens=12, **fields):
    body = {"model": MODEL_NAME, "temperature": 0} | fields
    if path == "/v1/responses":
        return body | {"input": text, "max_output_tokens": tokens}
    prompt = {"prompt": text} if path == "/v1/completions" else {"messages": [{"role": "user", "content": text}]}
    return body | prompt | {"max_tokens": tokens}


def story(word, filler=60):
    return f"The secret word is {word}. {words(word, filler)}. What is the secret word? It is"


def text_of(reply):
    assert reply.status_code == 200, reply.text
    if not reply.headers["content-type"].startswith("text/event-stream"):
        whole = reply.json()
        if choices := whole.get("choices"):
            return choices[0].get("text") or choices[0]["message"]["content"]
        return (whole["output"][0] if "output" in whole else whole)["content"][0]["text"]
    parts = []
    for line in reply.text.splitlines():
        event = json.loads(line[6:]) if line.startswith("data: {") else {}
        assert not event.get("error"), event
        for choice in event.get("choices", ()):
            parts.append(choice.get("text") or choice.get("delta", {}).get("content") or "")
        if event.get("type") in ("content_block_delta", "response.output_text.delta"):
            parts.append(event["delta"] if isinstance(event["delta"], str) else event["delta"]["text"])
    return "".join(parts)


def unsplit_text(engine, path, body):
    """Computed by one engine, under a salt that shares nothing with the split request."""
    return text_of(engine.post(path, body | {"cache_salt": "alone"}))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_split_request_has_the_unsplit_text_and_one_transfer(split, path, stream):
    router, prefill, decode = split
    body = body_for(path, story(f"walnut{PATHS.index(path)}{stream}"), stream=stream)
    transfers = decode.transfers()
    reply = router.post(path, body)
    assert (reply.headers[PREFILL_WORKER], reply.headers["x-warmroute-worker"]) == (prefill.id, decode.id)
    wait_for(lambda: decode.transfers() == transfers + 1)
    assert text_of(reply) == unsplit_text(decode, path, body) != ""
    assert router.get("/stats")["splits"] == {"split": 1}


def test_a_second_turn_hits_on_the_prefill_worker_and_is_counted_once(split):
    router, *_ = split
    first = body_for(PATHS[0], story("copper"), min_tokens=4, max_completion_tokens=12)
    answer = {"role": "assistant", "content": text_of(router.post(PATHS[0], first))}
    second = first | {"messages": [*first["messages"], answer, {"role": "user", "content": "Spell it."}]}
    wait_for(lambda: router.explain(second)["reason"] == "cache_match")
    reply = router.post(PATHS[0], second)
    usage, record = reply.json()["usage"], router.record(reply)
    assert usage["prompt_tokens_details"]["cached_tokens"] == record["cached_tokens"] == record["predicted_tokens"] > 0
    [row] = wait_for(lambda: [row for row in router.get("/usage")["usage"] if row["requests"] == 2])
    assert row["prompt_tokens"] == router.get("/stats")["prompt_tokens"] < 2 * usage["prompt_tokens"]
    assert not any(worker["drift"]["counts"] for worker in router.workers().values())
    assert doctor(router) == (0, [])


def test_a_router_that_stalls_past_the_lease_sends_no_stale_parameters(split):
    router, prefill, decode = split
    body = body_for(PATHS[0], story("tulip", 600))
    transfers = decode.transfers()
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(router.post, PATHS[0], body)
        wait_for(lambda: router.workers()[prefill.id]["in_flight"])
        router.signal(signal.SIGSTOP)
        time.sleep(36)  # the lease is the engine's own timer
        for number in range(5):
            prefill.post(PATHS[1], body_for(PATHS[1], words(f"other{number}", 900), 1))
        router.signal(signal.SIGCONT)
        reply = sent.result()
    assert text_of(reply) == unsplit_text(decode, PATHS[0], body)
    assert (decode.transfers(), router.get("/stats")["splits"]) == (transfers, {"fallback": 1})


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_killing_an_engine_in_mid_request_gives_no_wrong_text_and_no_hang(split, victim):
    """The requests are staggered, so that the kill finds them at different stages."""
    router, prefill, decode = split
    killed, survivor = (prefill, decode) if victim == "prefill" else (decode, prefill)
    bodies = [body_for(PATHS[0], story(f"{victim}{n}", 200), 24, stream=bool(n % 2)) for n in range(6)]
    transfers = decode.transfers()
    with ThreadPoolExecutor(len(bodies)) as pool:
        sent = [pool.submit(router.post, PATHS[0], body) for body in bodies]
        wait_for(lambda: decode.transfers() > transfers, 120)
        assert not all(each.done() for each in sent)
        os.killpg(killed.process.pid, signal.SIGKILL)
        killed.process.wait()
    served = 0
    for body, future in zip(bodies, sent, strict=True):
        assert not isinstance(future.exception(), httpx.TimeoutException)
        reply = future.result()
        if '"error"' in reply.text:  # only a stream that had begun cannot be sent again
            assert body["stream"] and reply.status_code == 200 and victim == "decode", reply.text
        else:
            assert text_of(reply) == unsplit_text(survivor, PATHS[0], body)
            served += 1
    print(f"{served} of {len(bodies)} were served:", router.get("/stats")["splits"])
    assert served >= 3
