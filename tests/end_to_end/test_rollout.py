"""Rollouts, reloads and stops, with real router processes and the real commands."""

import asyncio
import json
import signal

import httpx
import pytest
from aiohttp import web

from tests.support.fed_stand_in import hold_streams
from tests.support.processes import Router, http, wait_for
from tests.support.rollouts import QUICK, model, pool, steady_load, write_fleet
from tests.support.stand_in import StandIn, until
from tests.support.traffic import cached, words

run = asyncio.to_thread


@pytest.fixture
async def workers():
    async with StandIn() as blue, StandIn() as green:
        yield blue, green


async def reaches(router, **wanted):
    return await run(wait_for, lambda: wanted.items() <= (report := router.get("/rollout")).items() and report)


async def test_another_router_takes_over_when_the_leader_is_killed(start, redis, workers, tmp_path):
    blue, green = workers
    file = write_fleet(tmp_path / "blue.yaml", model(pool("blue", blue)), redis={"url": redis.url})
    routers = [start(Router("--config", file)) for _ in range(2)]
    by_id = {(await run(router.ready)).get("/rollout")["router"]: router for router in routers}
    next_file = write_fleet(tmp_path / "green.yaml", model(pool("green", green)))
    assert "add pool green" in (await run(routers[0].cli, "plan", next_file)).stdout
    assert (await run(routers[0].cli, "apply", next_file)).returncode == 0
    await reaches(routers[0], percent=25, leader=min(by_id))
    leader = by_id.pop(min(by_id))
    [(survivor_id, survivor)] = by_id.items()
    async with steady_load(survivor.url) as statuses:
        leader.kill()
        await reaches(survivor, leader=survivor_id)
        await reaches(survivor, state="complete", revision=2)
    assert set(statuses) == {(survivor.url, 200)}


async def test_apply_wait_shows_progress_and_exits_1_on_a_rollback(start, workers, tmp_path):
    blue, green = workers
    router = await run(start(Router("--config", write_fleet(tmp_path / "a.yaml", model(pool("blue", blue))))).ready)
    file = write_fleet(tmp_path / "b.yaml", model(pool("green", green)))

    async def fail(_):
        return web.Response(status=503)

    answer, green.answer = green.answer, fail
    async with steady_load(router.url) as statuses:
        failed = await run(router.cli, "apply", file, "--wait")
        green.answer = answer
        passed = await run(router.cli, "apply", file, "--wait")
        returned = await run(router.cli, "rollback", "--wait", "--json")
    assert (failed.returncode, "revision 2 was rolled back" in failed.stderr) == (1, True)
    assert (passed.returncode, "% moved" in passed.stdout, "Revision 3 is complete" in passed.stdout) == (0, True, True)
    assert (json.loads(returned.stdout)["revision"], set(statuses)) == (4, {(router.url, 200)})
    for command, state in (("drain", "draining"), ("undrain", "ready")):
        assert (await run(router.cli, command, blue.id)).returncode == 0
        assert router.workers()[blue.id]["state"] == state


async def test_a_config_map_swap_rolls_out_and_a_bad_file_changes_nothing(start, workers, tmp_path):
    blue, green = workers

    def swap(number, *pools, **sections):
        (tmp_path / f"..{number}").mkdir()
        write_fleet(tmp_path / f"..{number}" / "fleet.yaml", model(*pools), **sections)
        (tmp_path / "..data_tmp").symlink_to(f"..{number}")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    swap(1, pool("blue", blue))
    (tmp_path / "fleet.yaml").symlink_to("..data/fleet.yaml")
    router = await run(start(Router("--config", tmp_path / "fleet.yaml")).ready)
    async with steady_load(router.url) as statuses:
        swap(2, pool("green", green, wieght=1))
        assert "weight" in await run(wait_for, lambda: router.get("/rollout")["file_error"])
        router.signal(signal.SIGHUP)
        await until(lambda: router.log.count("the running configuration stays") == 2)
        swap(3, pool("green", green), listen={"admin_token": "s3cret", "port": 1}, sessions={"cookie": True})
        await run(wait_for, lambda: "error" in router.get("/rollout"))  # the new token is asked for at once
        router.admin_headers["Authorization"] = "Bearer s3cret"
        await reaches(router, revision=2, file_error=None, restart_needed=[])
    assert set(statuses) == {(router.url, 200)} and "s3cret" not in router.log
    assert "Set-Cookie" in (await run(router.complete, "hi")).headers


async def test_a_stopping_router_goes_unready_and_finishes_its_streams(start, workers):
    blue, _ = workers
    router = await run(start(Router("--worker-urls", blue.url, "--shutdown-delay-s", 2)).ready)
    answer, gate = blue.answer, hold_streams(blue)
    stream = asyncio.create_task(run(router.complete, "hi", stream=True))
    await until(lambda: blue.open_requests)
    blue.answer = answer
    router.signal(signal.SIGTERM)
    await run(wait_for, lambda: http.get(f"{router.admin_url}/readiness").status_code == 503)
    assert (await run(router.complete, "hi")).status_code == 200
    await until(lambda: not _answers(router.url))
    gate.set()
    assert (await stream).text.endswith("[DONE]\n\n") and await run(router.process.wait, 20) == 0


def _answers(url):
    try:
        return bool(http.get(f"{url}/health"))
    except httpx.TransportError:
        return False


def test_up_replaces_local_workers_warm(start, tiny_model, tmp_path):
    def fleet(name, *args):
        local = {"name": name, "local": {"workers": 1, "args": ["--cache-tokens", "2048", *args]}}
        rollout = QUICK | {"steps": [100], "step_s": 0, "gates": {"min_samples": 0}}
        return write_fleet(tmp_path / f"{name}.yaml", model(local, source=str(tiny_model), rollout=rollout))

    router = start(Router(command=("up", fleet("blue")))).ready()
    [old] = router.workers().values()
    for number in range(5):
        router.complete(f"{words('system', 100)} {number} {words(number, 20)}")
    assert router.cli("apply", fleet("green", "--block-size", "8"), "--wait").returncode == 0
    reply = router.complete(f"{words('system', 100)} new {words('new', 20)}")
    assert reply.headers["x-warmroute-worker"] != old["id"] and cached(reply) >= 96
    wait_for(lambda: not _answers(old["url"]))
