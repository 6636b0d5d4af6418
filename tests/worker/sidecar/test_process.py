"""A sidecar in its own process, over real ZMQ sockets."""

from itertools import islice
from pathlib import Path

import pytest

from router.cli.main import main
from tests.support.processes import http, wait_for
from tests.support.traffic import tokens, words
from tests.support.zmq_engine import Sidecar, ZmqEngine
from worker.protocol.hashing import block_hashes, format_hash
from worker.protocol.redis_layout import FleetKeys, feed_name

A, B, C = (tokens(seed, 64) for seed in "abc")


def publishes(sidecar, coverage, *prompts):
    """Waits until the sidecar lists exactly the blocks of these prompts."""

    def agrees():
        page = sidecar.get("/cache/blocks")
        expected = {format_hash(each) for prompt in prompts for each in block_hashes(prompt, 32)}
        return {block["hash"] for block in page["blocks"]} == expected and sidecar.status()["coverage"] == coverage

    wait_for(agrees)


@pytest.mark.parametrize(("dialect", "binds"), [("vllm", False), ("sglang-arrays", True)])
def test_it_waits_for_its_engine_and_follows_it_through_a_gap_and_a_restart(start, dialect, binds):
    page_tokens = 32 if dialect == "vllm" else 1
    engine = start(ZmqEngine(dialect, block_size=page_tokens, capacity_tokens=128, binds=binds, started=False))
    sidecar = start(Sidecar(engine, "--min-block-size", 32))
    assert wait_for(lambda: sidecar.get("/health"))["engine"] == "waiting"
    assert sidecar.status()["coverage"] == "none"

    engine.waiting = 3
    engine.start()
    sidecar.ready()
    wait_for(lambda: sidecar.status()["load"]["waiting"] == 3)
    worker = sidecar.status()["worker"]
    assert (worker["block_size"], worker["capacity_tokens"], worker["models"]) == (32, 128, ["m"])

    engine.complete(A)
    engine.publishers[0].lose = 1
    engine.complete(B)
    engine.complete(C)
    publishes(sidecar, "exact", B, C)
    assert sidecar.metric("replayed_batches_total") >= 1

    engine.restart()
    publishes(sidecar, "exact")
    engine.complete(A)
    publishes(sidecar, "exact", A)


def test_its_map_outlives_it_and_is_dropped_if_the_engine_restarted_meanwhile(start):
    engine = start(ZmqEngine(block_size=32, capacity_tokens=128, buffer_steps=2))
    sidecar = start(Sidecar(engine)).ready()
    for prompt in (C, B, A):
        engine.complete(prompt)
    sidecar.caught_up().process.terminate()
    assert sidecar.process.wait() == 0
    engine.complete(A + C)
    sidecar.start()
    publishes(sidecar, "exact", A + C)

    sidecar.kill()
    engine.restart()
    engine.complete(B)
    sidecar.start()
    publishes(sidecar, "exact", B)


@pytest.mark.slow
def test_without_a_usable_state_file_it_is_partial_and_lists_what_it_can(start):
    engine = start(ZmqEngine(block_size=32, buffer_steps=1))
    sidecar = start(Sidecar(engine)).ready()
    engine.complete(A)
    engine.complete(B)
    [state] = wait_for(lambda: list(Path(sidecar.state_dir).glob("*.state")))
    sidecar.kill()
    state.write_bytes(state.read_bytes()[:-1])
    sidecar.start()
    publishes(sidecar, "partial", B)
    assert "it is damaged" in sidecar.log and "buffer_steps" in sidecar.status()["problem"]
    engine.reset()
    publishes(sidecar, "exact")


def test_a_redis_outage_leaves_it_healthy_and_redis_is_filled_again(start, redis):
    redis.kill()
    engine = start(ZmqEngine(block_size=32))
    sidecar = start(Sidecar(engine, "--redis-url", redis.url)).ready()
    keys = FleetKeys().feed(feed_name(engine.id, 0))
    for prompts in ([A], [A, B]):
        engine.complete(prompts[-1])
        publishes(sidecar, "exact", *prompts)
        wait_for(lambda: sidecar.get("/health")["redis"] == "down")
        assert http.get(f"{sidecar.url}/health").status_code == 200
        redis.start()
        wait_for(lambda: redis.client.scard(keys.blocks) == 2 * len(prompts))  # noqa: B023
        redis.kill()


def test_its_routes_page_look_up_and_count(start, smollm2):
    engine = start(ZmqEngine(ranks=2, model=smollm2))
    sidecar = start(Sidecar(engine, "--model", smollm2, "--admin-token", "key")).ready()
    body, headers = {"prompt": words(1, 100)}, {"Authorization": "Bearer key"}
    hit_tokens = [engine.complete(body["prompt"], rank=1) for _ in range(2)][1]
    sidecar.caught_up()

    def get(path):
        return http.get(sidecar.url + path, headers=headers).json()

    found = http.post(f"{sidecar.url}/cache/lookup", json=body, headers=headers).json()
    assert (found["rank"], found["cached_tokens"]) == (1, hit_tokens) and hit_tokens >= 96
    first = get("/cache/blocks?rank=1&limit=4")
    rest = get(f"/cache/blocks?rank=1&cursor={first['next']}")
    assert [block["hash"] for block in first["blocks"] + rest["blocks"]] == sorted(found["block_hashes"])
    assert (get("/cache/blocks")["blocks"], get("/cache/stats")["hit_tokens"]) == ([], hit_tokens)
    assert get("/cache/blocks?rank=2")["error"]["message"] == "rank must be from 0 to 1"
    assert http.get(f"{sidecar.url}/cache/blocks").status_code == 401


class KeyedEngine(ZmqEngine):
    """Notes how its latest caller named itself."""

    async def _handle(self, request):
        self.authorization = request.headers.get("Authorization")
        return await super()._handle(request)


def test_its_secrets_are_rotated_in_their_files_and_its_feed_goes_to_its_fleet(start, tmp_path, redis):
    token, key = tmp_path / "token", tmp_path / "key"
    token.write_text("t1\n")
    key.write_text("k1\n")
    engine = start(KeyedEngine())
    flags = ["--admin-token-file", token, "--engine-api-key-file", key, "--redis-url", redis.url, "--fleet", "blue"]
    sidecar = start(Sidecar(engine, *flags)).ready()
    wait_for(lambda: redis.client.scard(FleetKeys("blue").feeds))
    assert all(name.startswith(b"warmroute:v1:fleet:blue:") for name in redis.client.scan_iter())
    assert engine.authorization == "Bearer k1"

    def status(given):
        return http.get(f"{sidecar.url}/cache/blocks", headers={"Authorization": f"Bearer {given}"}).status_code

    with http.stream("GET", f"{sidecar.url}/cache/events", headers={"Authorization": "Bearer t1"}) as feed:
        assert feed.status_code == 200
        token.write_text("t2")
        key.write_text("k2")
        assert len(list(islice(feed.iter_lines(), 30))) < 30
    wait_for(lambda: (status("t1"), status("t2"), engine.authorization) == (401, 200, "Bearer k2"))
    token.unlink()
    wait_for(lambda: status("t2") == 401)
    assert http.get(f"{sidecar.url}/cache/blocks").status_code == 401


def test_a_model_without_a_tokenizer_json_gets_a_warning_a_feed_and_lookups_by_token(start, tmp_path):
    for name in ("config.json", "tekken.json"):
        (tmp_path / name).write_text("{}")
    engine = start(ZmqEngine(block_size=32))
    sidecar = start(Sidecar(engine, "--model", tmp_path)).ready()
    engine.complete(A)
    publishes(sidecar, "exact", A)
    assert sidecar.status()["worker"]["fingerprint"] is None
    assert "has no tokenizer.json" in sidecar.log
    replies = [http.post(f"{sidecar.url}/cache/lookup", json={"prompt": each}) for each in ([*A, 1], "Hello", [-1])]
    assert [reply.status_code for reply in replies] == [200, 501, 400]
    assert replies[0].json()["cached_tokens"] == 64


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--events", "tcp://*:5557"], "add --events-bind"),
        (["--events", "5557"], "not a ZMQ endpoint"),
        (["--replay", "127.0.0.1:5557"], "must differ"),
        (["--revision", "main"], "need --model"),
    ],
)
def test_a_wrong_flag_is_one_line(capsys, flags, problem):
    assert main(["sidecar", *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert problem in line
