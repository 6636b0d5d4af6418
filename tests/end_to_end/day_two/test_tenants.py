"""Tenants' usage and limits, over two routers."""

import asyncio
import json
import random
import signal
from collections import Counter, defaultdict

from tests.support.counting_engine import CountingEngine
from tests.support.rollouts import model, pool
from tests.support.stand_in import until
from tests.support.traffic import words

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


def access(*tenants):
    return {"isolate_tenants": False, "tenants": [each | {"api_keys": [f"key-{each['name']}"]} for each in tenants]}


def mixed_request(rng):
    tenant, name, text = rng.choice(["search", "support"]), rng.choice(["chat", "code"]), words(rng.randrange(300), 40)
    body = {"model": name, "user": tenant, "max_tokens": rng.randrange(1, 50)}
    chat = {"messages": [{"role": "user", "content": text}]}
    path, fields = rng.choice(
        [
            ("/v1/completions", {"prompt": text}),
            ("/v1/completions", {"prompt": text, "stream": True}),
            ("/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}}),
            ("/v1/chat/completions", chat),
            ("/v1/messages", chat),
            ("/v1/embeddings", {"input": text, "max_tokens": 0, "dimensions": 8}),
        ]
    )
    return path, body | fields


async def usage_of(fleet, on=0):
    return {(row["tenant"], row["model"]): row for row in (await fleet.admin("GET /usage", on=on))["usage"]}


async def test_the_usage_of_10000_mixed_requests_is_the_engines_own_count(enter, replicas, tmp_path):
    engines = [await enter(CountingEngine(name)) for name in ("chat", "chat", "code")]
    specs = model(pool("main", *engines[:2]), name="chat"), model(pool("main", engines[2]), name="code")
    log = tmp_path / "access.jsonl"
    tenants = access({"name": "search"}, {"name": "support"})
    fleet = await replicas(engines, *specs, flags=["--access-log", log], access=tenants)
    rng = random.Random(0)
    requests = [mixed_request(rng) for _ in range(9_999)]
    requests.append(("/v1/embeddings", {"model": "code", "user": "search", "input": "a b", "dimensions": 4_000_000}))

    async def client(on):
        while requests:
            engines[0].fails = len(requests) % 2000 > 1995
            path, body = requests.pop()
            assert (await fleet.post(body, on, f"key-{body['user']}", path)).status == 200

    await asyncio.gather(*(client(number % 2) for number in range(16)))
    expected = defaultdict(Counter)
    for engine in engines:
        for key, counts in engine.counts.items():
            expected[key].update(counts)
    assert sum(each["requests"] for each in expected.values()) == 10_000 and all(
        each["cached_tokens"] for each in expected.values()
    )
    fleet.routers[1].signal(signal.SIGTERM)
    await asyncio.to_thread(fleet.routers[1].process.wait)
    usage = await usage_of(fleet)
    assert {key: {name: row[name] for name in COUNTS} for key, row in usage.items()} == expected
    assert not any(row["estimated"] for row in usage.values())

    await until(lambda: len(log.read_text().splitlines()) == 10_000)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert any(line["failed_on"] for line in lines)
    for name in COUNTS[1:]:
        assert sum(line[name] for line in lines) == sum(each[name] for each in expected.values())
    metrics = await fleet.admin("GET /metrics")
    assert 'warmroute_usage_output_tokens_total{model="code",tenant="search"}' in metrics
    assert 'warmroute_model_time_to_first_token_seconds_count{model="chat"}' in metrics
    listed = (await fleet.cli("usage", "--tenant", "support")).stdout.splitlines()
    assert [line.split()[:3] for line in listed[1:]] == [
        ["support", name, str(expected["support", name]["requests"])] for name in ("chat", "code")
    ]


async def test_a_cancelled_stream_counts_once_as_an_estimate_and_an_outage_loses_nothing(enter, replicas, redis):
    engine = await enter(CountingEngine())
    fleet = await replicas([engine], model(pool("main", engine)), access=access({"name": "a"}))
    body = {"model": "m", "user": "a", "prompt": words(0, 40), "max_tokens": 5}
    hanging = body | {"stream": True, "suffix": "hang"}
    url = f"{fleet.routers[0].url}/v1/completions"
    async with fleet.session.post(url, json=hanging, headers={"x-api-key": "key-a"}) as reply:
        await reply.content.readline()
    [row] = (await until(lambda: usage_of(fleet, on=1))).values()
    assert (row["requests"], row["output_tokens"], row["estimated_requests"], row["estimated"]) == (1, 1, 1, True)
    assert row["prompt_tokens"] > 0

    redis.freeze()
    assert [(await fleet.post(body, on, "key-a")).status for on in (0, 1)] == [200, 200]
    assert (await fleet.admin("GET /usage"))[0] == 503
    redis.thaw()

    async def has_all():
        totals = [await fleet.admin("GET /usage", on=on) for on in (1, 0, 1)]
        return all(isinstance(each, dict) for each in totals) and totals[-1]["usage"][0]

    row = await until(has_all)
    assert (row["requests"], row["output_tokens"]) == (3, 11)


async def test_a_token_quota_holds_over_both_routers_and_lists_and_priorities_are_kept(enter, replicas, tmp_path):
    chat, code = await enter(CountingEngine("chat")), await enter(CountingEngine("code"))
    specs = model(pool("main", chat), name="chat", aliases=["talk"]), model(pool("main", code), name="code")
    small = {"name": "small", "tokens_per_minute": 1000, "models": ["talk"], "max_priority": "standard"}
    log = tmp_path / "access.jsonl"
    fleet = await replicas([chat, code], *specs, flags=["--access-log", log], access=access(small, {"name": "free"}))
    body = {"model": "chat", "user": "small", "prompt": "a b", "max_tokens": 1998}
    served = await fleet.post(body, 0, "key-small", headers={"x-warmroute-priority": "interactive"})
    assert (served.status, served.headers["x-ratelimit-limit-tokens"]) == (200, "1000")
    assert 900 < int(served.headers["x-ratelimit-remaining-tokens"]) < 1000
    assert json.loads(await until(log.read_text))["priority"] == "standard"

    async def refused(on):
        reply = await fleet.post(body | {"prompt": "a" * 8000}, on, "key-small")
        return reply.headers["x-ratelimit-remaining-tokens"] == "0" and await fleet.post(body, on, "key-small")

    for on in (1, 0):
        reply = await until(lambda on=on: refused(on))
        assert (reply.status, 30 < int(reply.headers["Retry-After"]) < 70) == (429, True)
    fleet.routers[1].kill()
    fleet.routers[1].start()
    await fleet.all_have(chat, code)
    assert (await until(lambda: refused(1))).status == 429
    other = await fleet.post(body, 1, "key-free")
    assert (other.status, "x-ratelimit-limit-tokens" in other.headers) == (200, False)
    row = (await usage_of(fleet))["small", "chat"]
    assert (row["requests"], row["rate_limited_requests"] >= 2) == (1, True)

    for fields in ({"model": "code"}, {"model": "nowhere"}, {"lora_path": "theirs"}, {"priority": -5}):
        reply = await fleet.post(body | fields, 0, "key-small")
        assert (reply.status, b"code," in reply.data) == (403, False)
    for key, names in (("key-small", ["chat", "talk"]), ("key-free", ["chat", "talk", "code"])):
        async with fleet.session.get(f"{fleet.routers[0].url}/v1/models", headers={"x-api-key": key}) as listing:
            assert [card["id"] for card in (await listing.json())["data"]] == names


async def test_an_interactive_request_passes_batch_work_on_engines_without_a_feed(enter, replicas):
    engines = [await enter(CountingEngine(slots=1)) for _ in range(2)]
    finished = engines[1].finished = engines[0].finished
    flags = ["--worker-urls", *(each.url for each in engines), "--worker-max-concurrent", 1]
    fleet = await replicas(engines, flags=flags)
    for engine in engines:
        engine.gate.clear()

    def send(priority, number):
        body = {"model": "m", "user": priority, "prompt": words(number, 40), "max_tokens": 1}
        return asyncio.create_task(fleet.post(body, headers={"x-warmroute-priority": priority}))

    async def queue_is(length):
        return (await fleet.admin("GET /stats"))["queue_length"] == length

    replies = [send("batch", number) for number in range(8)]
    await until(lambda: queue_is(6))
    replies.append(send("interactive", 8))
    await until(lambda: queue_is(7))
    assert [each.open_requests for each in engines] == [1, 1]
    for engine in engines:
        engine.gate.set()
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}
    assert finished.index("interactive") <= 3
