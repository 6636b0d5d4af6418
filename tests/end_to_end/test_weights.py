"""Real workers take new weights under load."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.checkpoints import trained
from tests.support.processes import Router, Worker, wait_for
from tests.support.tiny_models import write_tiny_model
from tests.support.traffic import tokens

VERSION = "x-warmroute-weights-version"
PROMPTS = [tokens("shared", 96) + tokens(number, 40) for number in range(4)]
LOAD = "--path", "/update_weights_from_disk", "--body"


def sampled(reply):
    return reply.raise_for_status().json()["choices"][0]["token_ids"]


def greedy(server, prompt):
    return server.complete(prompt, max_tokens=6, min_tokens=6, return_token_ids=True)


def test_every_reply_is_a_fresh_workers_for_the_version_that_it_names(tiny_model, tmp_path, start, redis):
    folders = {f"step-{seed}": trained(tiny_model, tmp_path / str(seed), seed) for seed in (1, 2, 3)}
    fresh = {version: start(Worker(folder)) for version, folder in folders.items()}
    workers = [start(Worker(tiny_model, "--redis-url", redis.url, "--host-cache-tokens", 1024)) for _ in range(2)]
    routers = [start(Router("--redis-url", redis.url, "--model", tiny_model, "--processes", n)) for n in (1, 2)]
    fresh[None] = workers[0]
    expected = {version: [sampled(greedy(w.ready(), each)) for each in PROMPTS] for version, w in fresh.items()}
    assert len({json.dumps(each) for each in expected.values()}) == 4
    for router in routers:
        router.ready(2)
    assert routers[0].cli("pin", "add", "system", "--system", "Be brief. " * 30).returncode == 0
    seen, stop = Counter(), threading.Event()

    def ask(number):
        while not stop.is_set():
            reply = greedy(routers[number % 2], PROMPTS[number])
            version = reply.headers.get(VERSION)
            assert sampled(reply) == expected[version][number], version
            seen[version] += reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask, number) for number in range(4)]
        try:
            for number, (version, folder) in enumerate(folders.items()):
                body = json.dumps({"model_path": str(folder)})
                done = routers[number % 2].cli("weights", "update", "--version", version, *LOAD, body)
                assert f"version {version}, serving" in done.stdout, done.stderr
                wait_for(lambda version=version: seen[version] >= 8 or any(each.done() for each in clients))
        finally:
            stop.set()
    assert [each.result() for each in clients] == [None] * 4
    wait_for(lambda: any(worker.get("/cache/stats")["pinned_blocks"] for worker in workers))

    other_shape = write_tiny_model("qwen3", tmp_path / "other", vocab_size=49152)
    for folder in (other_shape, tmp_path / "absent"):
        assert workers[0].post("/update_weights_from_disk", {"model_path": str(folder)}).status_code == 400
    assert sampled(greedy(workers[0], PROMPTS[0])) == expected["step-3"][0]
