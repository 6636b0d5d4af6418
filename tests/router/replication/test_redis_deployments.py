"""Every shape of Redis, with real servers and the least ACL, through everything that routers and workers keep there."""

import asyncio
import logging
import signal

import pytest
from redis.crc import key_slot

from router.replication.canary_reports import CanaryReport, CanaryReports
from router.replication.pin_store import PinStore
from router.replication.state_file import FleetPin
from tests.support.processes import Router, Worker, wait_for
from tests.support.publishing import Publisher, agrees, writing
from tests.support.redis_deployments import LOGIN, PASSWORD, Deployment, documented_acl
from tests.support.stand_in import live_router, until
from tests.support.zmq_engine import Sidecar, ZmqEngine
from worker.net.redis_link import RedisLink
from worker.protocol.pins import NamedPin
from worker.protocol.redis_layout import FleetKeys, feed_name


@pytest.fixture
def deployment(start, tmp_path):
    return lambda tls=False: start(Deployment(tmp_path, tls))


class Fleet:
    """Six workers, so that each master of a cluster has some, and two routers."""

    async def start(self, enter, url, renderer):
        self.workers = [await enter(Publisher(name=f"w{number}")) for number in range(6)]
        self.writers = []
        for worker in self.workers:
            worker.churn()
            self.writers.append(await enter(writing(url, worker.feed)))
        self.routers = [await enter(live_router([], renderer, redis_url=url)) for _ in range(2)]
        self.sessions = 0
        return self

    async def settles(self, source="redis"):
        for worker in self.workers:
            worker.churn()
        for router in self.routers:
            for worker in self.workers:
                await agrees(router, worker, source)

    async def shares_a_session(self):
        self.sessions += 1
        reply = await self.routers[0].post({"prompt": "hello"}, headers={"x-session-id": str(self.sessions)})
        assert reply.status == 200
        await until(lambda: len(self.routers[1].app.placer.sessions) == self.sessions)


async def lists_pins(router, *names):
    return tuple(pin["name"] for pin in (await router.admin("/pins"))["pins"]) == names


async def use_the_stores(url):
    link = RedisLink(url)
    pins = PinStore(link)
    canary_reports = CanaryReports(link)
    for name in "ab":
        await pins.put(FleetPin(NamedPin(name, prompt="text")))
    await pins.delete("a")
    other = PinStore(link)
    await other.refresh()
    assert list(other.pins) == ["b"]
    await canary_reports.exchange("old", CanaryReport(1, 0, {}))
    assert list(await canary_reports.exchange("new", CanaryReport(2, 0, {}))) == ["new"]
    await pins.delete("b")
    await link.aclose()


@pytest.mark.parametrize(
    ("shape", "tls"),
    [
        ("single", True),
        ("sentinel", False),
        ("cluster", False),
        pytest.param("sentinel", True, marks=pytest.mark.slow),
        pytest.param("cluster", True, marks=pytest.mark.slow),
    ],
)
async def test_feeds_sessions_pins_and_drains_work_with_the_least_acl(deployment, enter, renderer, shape, tls):
    redis = getattr(deployment(tls), shape)()
    fleet = await Fleet().start(enter, redis.url, renderer)
    await fleet.settles()
    await fleet.shares_a_session()
    await use_the_stores(redis.url)
    async with fleet.routers[0].session.post(f"{fleet.routers[0].admin_url}/drain", json={"worker": "w1"}) as reply:
        assert reply.status == 200
    await until(lambda: fleet.routers[1].app.fleet.members[fleet.workers[1].url].drained)
    await fleet.settles()
    assert {entry["object"] for entry in redis.refusals()} <= {"info"}
    needed = {f"cmdstat_{rule[1:]}" for rule in documented_acl()[0][1:] if shape == "cluster" or "cluster" not in rule}
    await until(lambda: needed <= {name for server in redis.servers for name in server.client.info("commandstats")})
    await until(lambda: all(server.client.dbsize() for server in redis.servers))


@pytest.mark.slow
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_sentinel_fails_over_to_a_replica_that_is_behind(deployment, enter, renderer, end):
    redis = deployment().sentinel()
    master, replica = redis.servers
    fleet = await Fleet().start(enter, redis.url, renderer)
    link = RedisLink(redis.url)
    pins = PinStore(link)
    await pins.put(FleetPin(NamedPin("removed", prompt="text")))
    await fleet.settles()
    await until(lambda: replica.client.exists(FleetKeys().pins))
    master.call("ACL", "SETUSER", "default", "-psync", "-sync")
    master.call("CLIENT", "KILL", "TYPE", "replica")
    await pins.delete("removed")
    await pins.put(FleetPin(NamedPin("added", prompt="text")))
    await fleet.shares_a_session()
    await fleet.settles()
    await until(lambda: lists_pins(fleet.routers[0], "added"))
    assert not replica.client.exists(FleetKeys().sessions)
    master.signal(end)
    while replica.client.info("replication")["role"] != "master":
        assert (await fleet.routers[0].post({"prompt": "meanwhile"})).status == 200
        await asyncio.sleep(0.05)
    await until(lambda: replica.client.exists(FleetKeys().sessions))
    await until(
        lambda: sorted(replica.client.hkeys(FleetKeys().pins)) == [b"origin", b"pin:added", b"revision", b"stamp"]
    )
    await fleet.settles()
    await fleet.shares_a_session()
    redis.watcher.kill()
    replica.call("CLIENT", "KILL", "USER", "warmroute")
    await fleet.shares_a_session()
    await fleet.settles()
    await link.aclose()


@pytest.mark.slow
async def test_a_cluster_moves_a_slot_and_loses_the_only_node_that_the_url_names(deployment, enter, renderer):
    redis = deployment().cluster(replica=True)
    fleet = await Fleet().start(enter, redis.url, renderer)
    await fleet.settles()
    feeds = [FleetKeys().feed(feed_name(f"w{number}")) for number in range(6)]
    keys = next(each for each in feeds if key_slot(each.lease.encode()) > 10922)
    slot = key_slot(keys.lease.encode())
    source = redis.servers[2]
    target = redis.servers[1]
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.call("CLUSTER", "MYID"))
    source.call(
        "MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *source.call("CLUSTER", "GETKEYSINSLOT", slot, 99)
    )
    await until(lambda: any(writer.problem for writer in fleet.writers))
    for node in (target, source, redis.servers[0]):
        node.call("CLUSTER", "SETSLOT", slot, "NODE", target.call("CLUSTER", "MYID"))
    await fleet.settles()
    assert target.client.exists(keys.blocks)
    redis.servers[0].kill()
    await fleet.settles("http")
    await until(lambda: redis.servers[3].client.info("replication")["role"] == "master", 30)
    await fleet.settles()
    await fleet.shares_a_session()


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["sentinel", "cluster"])
def test_real_processes_take_the_url_from_the_environment(deployment, start, tiny_model, monkeypatch, shape):
    monkeypatch.setenv("WARMROUTE_REDIS_URL", getattr(deployment(tls=True), shape)().url)
    worker = start(Worker(tiny_model)).ready()
    engine = start(ZmqEngine(model=tiny_model))
    sidecar = start(Sidecar(engine)).ready()
    router = start(Router("--model", tiny_model)).ready(2)
    worker.complete("word " * 100)
    engine.complete(list(range(100)))
    wait_for(lambda: [(w["feed"], w["cached_blocks"] > 0) for w in router.workers().values()] == [("redis", True)] * 2)
    router.caught_up(worker)
    assert router.complete("word " * 100).headers["x-warmroute-reason"] == "cache_match"
    assert "Zq7" not in router.log + worker.log + sidecar.log


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://warmroute:Zq7wrong@{plain}", "invalid username-password"),
        ("redis://{login}{old}", "unknown command"),
        ("rediss://{login}{tls}", "certificate verify failed"),
        ("redis+cluster://{login}{plain}", "cluster support disabled"),
        ("redis://{sentinel}", "redis+sentinel://"),
        ("redis+sentinel://{login}{sentinel}/other", "no master 'other'"),
    ],
)
async def test_a_fault_is_named_and_no_password_is_shown(deployment, enter, renderer, caplog, url, cause):
    caplog.set_level(logging.INFO)
    lines = ['rename-command AUTH ""'] if "{old}" in url else []
    server = deployment(tls="{tls}" in url).add(*lines, sentinel="{sentinel}" in url)
    url = url.format(login=LOGIN, **dict.fromkeys(["plain", "old", "tls", "sentinel"], server.address))
    worker = await enter(Publisher())
    writer = await enter(writing(url, worker.feed))
    router = await enter(live_router([worker], renderer, redis_url=url))
    await until(lambda: cause in writer.problem and cause in (router.app.leases.problem or ""))
    assert (await router.post({"prompt": "hello"})).status == 200
    shown = [await router.admin(path) for path in ("/workers", "/stats", "/metrics", "/rollout")]
    refusal = await router.admin("/drain", {"worker": worker.url})
    assert cause in refusal["error"]["message"]
    assert PASSWORD[:3] not in repr([shown, refusal, writer.problem]) + caplog.text


async def test_connections_do_not_grow_with_the_fleet(deployment, enter, renderer):
    redis = deployment().single()
    workers = [await enter(Publisher(name=f"w{number}")) for number in range(40)]
    for worker in workers:
        worker.churn()
        await enter(writing(redis.url, worker.feed))
    client = redis.servers[0].client
    client.acl_setuser("warmroute", enabled=True, commands=["+client|setname"])
    router = await enter(live_router([], renderer, redis_url=f"{redis.url}client_name=router"))
    for worker in workers:
        worker.churn()
    for worker in workers:
        await agrees(router, worker, "redis")
    own = [each for each in client.client_list() if each["name"] == "router"]
    assert 0 < len(own) <= 11 and sum("b" in each["flags"] for each in own) <= 2
