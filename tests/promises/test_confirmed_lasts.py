"""Revisions, rollbacks, pins and drains survive a restart, a kill -9 and an emptied Redis. Fleets keep apart."""

import json
import stat
import threading

import httpx
import pytest

from tests.promises.calls import BODY, admin, restart, status
from tests.support.processes import Router, run_cli, wait_for
from tests.support.rollouts import model, pool, write_fleet
from tests.support.storing_engine import StoringEngine
from tests.support.traffic import words

PIN = {"name": "p", "prompt": words(9, 100)}
AT_ONCE = {"steps": [100], "step_s": 0, "gates": {"min_samples": 0}}


def confirmed(router):
    rollout = router.get("/rollout")
    return rollout["revision"], rollout["drained"], [pin["name"] for pin in router.get("/pins")["pins"]]


def refused_start(*flags):
    result = run_cli("router", "--port", 0, "--admin-port", 0, *flags)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    return result.stderr


def test_a_restart_does_not_promote_what_was_rolled_back(start, engine, file):
    failing, numbers = start(StoringEngine(status=500)), iter(range(10**6))
    router = start(Router("--config", write_fleet(file, model(pool("blue", engine))))).ready()

    def served():
        return status(router, body={"model": "m", "prompt": words(next(numbers), 30)})

    write_fleet(file, model(pool("green", failing)))
    wait_for(lambda: served() and router.get("/rollout")["state"] == "rolled_back")
    restart(router)
    assert {served() for _ in range(20)} == {200} and list(router.workers()) == [engine.id]


@pytest.mark.parametrize("with_redis", [False, True])
def test_what_was_confirmed_outlasts_the_router_and_its_redis(start, engine, redis, file, tmp_path, with_redis):
    green, spare = start(StoringEngine()), start(StoringEngine())
    flags = ["--redis-url", redis.url] if with_redis else []
    router = start(Router("--config", write_fleet(file, model(pool("blue", engine))), *flags)).ready()
    applied = write_fleet(tmp_path / "next.yaml", model(pool("green", green, spare), rollout=AT_ONCE))
    assert router.cli("apply", applied, "--wait").returncode == 0
    for path, body in (("/pins", PIN), ("/pins", PIN | {"name": "gone"}), ("/drain", {"worker": spare.id})):
        assert admin(router, path, body).status_code == 200
    assert admin(router, "/pins/gone", method="DELETE").status_code == 200
    router.kill()
    redis.client.flushall()
    assert confirmed(restart(router)) == (2, [spare.id], ["p"])
    assert router.post("/v1/completions", BODY).headers["x-warmroute-worker"] == green.id
    [folder] = (router.state_home / "warmroute").iterdir()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})
    if with_redis:
        newcomer = start(Router("--config", file, *flags)).ready()
        wait_for(lambda: confirmed(newcomer) == (2, [spare.id], ["p"]))


def test_a_router_that_was_down_does_not_bring_back_a_removed_pin(start, engine, redis):
    first, second = (start(Router("--worker-urls", engine.url, "--redis-url", redis.url)) for _ in range(2))
    admin(first.ready(), "/pins", PIN)
    wait_for(lambda: second.get("/pins")["pins"] and '"p"' in next(second.state_home.glob("*/*/*.json")).read_text())
    second.kill()
    admin(first, "/pins/p", method="DELETE")
    redis.client.flushall()
    restart(second)
    wait_for(lambda: redis.client.hget("warmroute:v1:pins", "origin") and not second.get("/pins")["pins"])
    assert first.get("/pins")["pins"] == []


def test_a_kill_in_mid_write_loses_nothing_that_was_confirmed(start, engine):
    router, names = start(Router("--worker-urls", engine.url)).ready(), []

    def add_pins(prefix):
        try:
            for number in range(10**6):
                if admin(router, "/pins", {"name": f"{prefix}-{number}", "prompt": "x" * 50_000}).is_success:
                    names.append(f"{prefix}-{number}")
        except httpx.TransportError:
            return

    for round_number in range(1, 4):
        adding = threading.Thread(target=add_pins, args=[round_number])
        adding.start()
        wait_for(lambda: f"{round_number}-{3 * round_number}" in names)  # noqa: B023
        router.kill()
        adding.join()
        assert set(names) <= set(confirmed(restart(router))[2])


def test_where_nothing_can_be_written_it_serves_and_refuses_changes(start, engine, other_engine, redis, file):
    """Root can write in any folder, but nobody can make one under a file."""
    flags = "--config", write_fleet(file, model(pool("a", engine))), "--state-dir", file / "state"
    router, with_redis = start(Router(*flags)), start(Router(*flags, "--redis-url", redis.url))
    assert status(router.ready()) == 200
    changes = ("/pins", PIN), ("/rollout", {"models": [model(pool("a", engine, other_engine))]})
    for path, body in (*changes, ("/drain", {"worker": engine.id})):
        reply = admin(router, path, body)
        assert (reply.status_code, "cannot be written (Not a directory)" in reply.text) == (503, True)
        assert admin(wait_for(lambda: with_redis.workers() and with_redis), path, body).status_code == 200
    assert confirmed(router) == (1, [], []) and status(router) == 200
    assert "state_file" in [notice["kind"] for notice in router.get("/status")["notices"]]


@pytest.mark.parametrize(
    ("content", "said"),
    [('{"version": 1, "rev', "truncated"), ('{"version": 2}', "format version 2"), ("{}", "version")],
)
def test_a_state_file_that_cannot_be_used_stops_the_start_and_is_left_alone(tmp_path, content, said):
    (tmp_path / "state.json").write_text(content)
    error = refused_start("--worker-urls", "http://127.0.0.1:1", "--state-dir", tmp_path)
    assert said in error and "move it away" in error and (tmp_path / "state.json").read_text() == content


def test_two_routers_of_one_file_each_keep_their_own(start, engine, other_engine, file, tmp_path):
    flags = "--config", write_fleet(file, model(pool("a", engine, other_engine))), "--state-dir", tmp_path / "state"
    routers = [start(Router(*flags)).ready(2) for _ in range(2)]
    for router, drained in zip(routers, (engine, other_engine), strict=True):
        admin(router, "/drain", {"worker": drained.id})
        router.kill()
    assert [confirmed(restart(router))[1] for router in reversed(routers)] == [[other_engine.id], [engine.id]]


def test_a_second_fleet_on_one_redis_is_refused_or_kept_apart(start, engine, other_engine, redis, file, tmp_path):
    first = start(Router("--config", write_fleet(file, model(pool("a", engine)), redis=redis.url))).ready()
    admin(first, "/pins", PIN)
    theirs = write_fleet(tmp_path / "theirs.yaml", model(pool("a", other_engine)), redis=redis.url)
    assert "--fleet NAME" in refused_start("--config", theirs)
    assert "--fleet NAME" in refused_start("--worker-urls", other_engine.url, "--redis-url", redis.url)
    second = start(Router("--config", theirs, "--fleet", "two")).ready()
    admin(second, "/drain", {"worker": other_engine.id})
    assert (confirmed(first), confirmed(second)) == ((1, [], ["p"]), (1, [other_engine.id], []))
    assert (list(first.workers()), first.get("/stats")["routers"], other_engine.received) == ([engine.id], 1, [])


def test_a_fleet_that_finds_another_when_redis_returns_leaves_it_alone(start, engine, other_engine, redis, file):
    first = start(Router("--config", write_fleet(file, model(pool("a", engine)), redis=redis.url))).ready()
    theirs = write_fleet(file.with_name("theirs.yaml"), model(pool("a", other_engine), name="n"), redis=redis.url)
    redis.freeze()
    second = start(Router("--config", theirs))
    wait_for(lambda: "routing at" in second.log)
    redis.thaw()
    assert second.process.wait(30) == 2 and "holds another fleet" in second.log
    assert confirmed(first)[0] == 1 and status(first) == 200


def test_a_trace_keeps_its_ids_across_a_restart_or_is_not_appended_to(start, engine, tmp_path):
    trace = tmp_path / "trace.jsonl"
    flags = "--worker-urls", engine.url, "--record-trace", trace
    router = start(Router(*flags)).ready()
    for lines in (1, 2):
        status(router)
        wait_for(lambda: trace.read_text().count("\n") == lines)  # noqa: B023
        restart(router)
    first, second = (json.loads(line)["hash_ids"] for line in trace.read_text().splitlines())
    assert first == second and [path.name for path in tmp_path.iterdir()] == ["trace.jsonl"]
    assert "recorded with another key" in refused_start(*flags, "--state-dir", tmp_path / "elsewhere")
