"""The whole path: the `openai` client, a router, Redis and two workers with the real model."""

import pytest

from tests.support.chats import Chat
from tests.support.processes import Redis, Router, Worker, wait_for
from worker.protocol.redis_layout import FleetKeys, feed_name


@pytest.fixture(scope="module")
def fleet(smollm2):
    with (
        Redis() as redis,
        Worker(smollm2, "--redis-url", redis.url) as first,
        Worker(smollm2, "--redis-url", redis.url) as second,
        Router("--redis-url", redis.url, "--model", smollm2) as router,
    ):
        yield redis, router.ready(2), [first, second]


@pytest.fixture(scope="module")
def chats(fleet):
    chats = [Chat(seed) for seed in range(4)]
    for chat in chats:
        chat.turn(fleet[1])
    return chats


def take_exact_turns(router, workers, chats, stream=False):
    for chat in chats:
        router.caught_up(*workers)
        headers, cached_tokens = chat.turn(router, stream)
        assert int(headers["x-warmroute-predicted-tokens"]) == cached_tokens >= 64
        assert headers["x-warmroute-reason"] == "cache_match"


def sources(router):
    return {worker["feed"] for worker in router.workers().values()}


def test_interleaved_chats_go_home_and_every_prediction_is_exact(fleet, chats):
    _, router, workers = fleet
    assert {chat.home for chat in chats} == {worker.id for worker in workers}
    for stream in (False, True):
        take_exact_turns(router, workers, chats, stream)
    assert sources(router) == {"redis"}


def test_a_later_router_makes_the_same_choices_with_no_traffic(fleet, chats, start, smollm2):
    redis, first, workers = fleet
    first.caught_up(*workers)
    second = start(Router("--redis-url", redis.url, "--model", smollm2)).ready(2)
    assert sources(second) == {"redis"}
    for chat in chats:
        views = [router.explain({"messages": chat.messages}) for router in (first, second)]
        assert [view["chosen"] for view in views] == [chat.home] * 2
        assert views[0]["predicted_tokens"] == views[1]["predicted_tokens"] > 0
    take_exact_turns(second, workers, chats)


def test_a_router_without_redis_is_exact_too(fleet, chats, start, smollm2):
    workers = fleet[2]
    router = start(Router("--worker-urls", *(worker.url for worker in workers), "--model", smollm2)).ready(2)
    take_exact_turns(router, workers, chats[:2])


@pytest.mark.parametrize("fault", ["frozen", "stopped", "emptied"])
def test_chats_go_home_through_a_redis_fault_and_the_sets_come_back(fleet, chats, fault):
    redis, router, workers = fleet
    {"frozen": redis.freeze, "stopped": redis.kill, "emptied": redis.client.flushall}[fault]()
    newcomer = Chat(fault)
    for chat in (newcomer, *chats, newcomer):
        cached_tokens = chat.turn(router)[1]
        assert cached_tokens >= 64 or len(chat.messages) == 2
    if fault != "emptied":
        wait_for(lambda: sources(router) == {"http"} and router.get("/health")["status"] == "degraded")
        take_exact_turns(router, workers, [newcomer])
        {"frozen": redis.thaw, "stopped": redis.start}[fault]()

    def published(worker):
        members = redis.client.smembers(FleetKeys().feed(feed_name(worker.id)).blocks)
        return {member[::-1].hex() for member in members} == {b["hash"] for b in worker.get("/cache/blocks")["blocks"]}

    wait_for(lambda: all(map(published, workers)), timeout_s=10)
    wait_for(lambda: sources(router) == {"redis"})
