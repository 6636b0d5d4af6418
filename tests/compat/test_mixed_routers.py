"""A released and a current router share one Redis, as they do in the middle of an upgrade."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.compat import engines
from tests.compat.engines import CHAT, HOLD_HEADER, add_engine, prompt, rollout_reaches, write_fleet
from tests.compat.versions import CURRENT, RELEASED, VERSIONS
from tests.support.processes import Redis, http, wait_for

pytestmark = pytest.mark.compat


@pytest.fixture(scope="module")
def running(smollm2, tmp_path_factory):
    """Both routers, and the sidecars by id. Each test leaves the blue pool serving."""
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        redis = start(Redis())
        versions = {"blue-1": RELEASED, "blue-2": CURRENT, "green": CURRENT}
        sidecars = {name: add_engine(start, version, redis, name, smollm2) for name, version in versions.items()}
        file = write_fleet(tmp_path_factory.mktemp("fleet") / "fleet.yaml", redis, engines.model(smollm2, "blue"))
        routers = [start(version.router("--config", file)) for version in VERSIONS]
        for server in sidecars.values():
            server.ready()
        for router in routers:
            router.ready(2)
        wait_for(lambda: [router.get("/stats")["routers"] for router in routers] == [2, 2])
        yield routers, sidecars


@pytest.fixture(params=["released_to_current", "current_to_released"])
def fleet(request, running):
    """The tests tell `writer` something, and expect `reader` to know it."""
    routers, sidecars = running
    writer, reader = routers if request.param == "released_to_current" else routers[::-1]
    for sidecar in sidecars.values():
        sidecar.engine.go_on.clear()
    return SimpleNamespace(writer=writer, reader=reader, sidecars=sidecars)


def post(router, path, body=None):
    return http.post(router.admin_url + path, json=body)


def complete(router, seed, headers=None):
    reply = router.post("/v1/completions", {"model": "m", "prompt": prompt(seed)}, headers=headers)
    return reply.raise_for_status().headers


def test_a_session_made_on_one_is_followed_by_the_other(fleet):
    sessions = [{"x-session-id": f"{fleet.writer.url}/{number}"} for number in range(4)]
    earlier_sessions = fleet.reader.get("/stats")["sessions"]
    workers = [complete(fleet.writer, f"first {session}", session)["x-warmroute-worker"] for session in sessions]
    wait_for(lambda: fleet.reader.get("/stats")["sessions"] == earlier_sessions + len(sessions))
    replies = [complete(fleet.reader, f"second {session}", session) for session in sessions]
    assert [(each["x-warmroute-worker"], each["x-warmroute-reason"]) for each in replies] == [
        (worker, "session") for worker in workers
    ]


def test_a_request_in_flight_on_one_is_load_to_the_other(fleet):
    def seen_load():
        return {
            name: each["other_in_flight"] for name, each in fleet.reader.workers().items() if each["other_in_flight"]
        }

    # The engines report no load of their own, so the reader can learn of it only through Redis.
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(complete, fleet.writer, "held", {HOLD_HEADER: "1"})
        try:
            load = wait_for(seen_load)
        finally:
            for sidecar in fleet.sidecars.values():
                sidecar.engine.go_on.set()
        assert load == {held.result()["x-warmroute-worker"]: 1}
    wait_for(lambda: not seen_load())


def test_a_pin_added_on_one_is_kept_and_removed_by_the_other(fleet):
    added = post(fleet.writer, "/pins", {"name": "rivers", "replicas": 2, "ttl_s": 3600} | CHAT).json()
    [seen] = wait_for(lambda: [pin for pin in fleet.reader.get("/pins")["pins"] if pin["actual"] == 2])
    assert (seen["name"], seen["replicas"], seen["tokens"]) == ("rivers", 2, added["tokens"])
    assert http.delete(f"{fleet.reader.admin_url}/pins/rivers").json()["removed"]
    wait_for(lambda: fleet.writer.get("/pins")["pins"] == [])


def test_a_worker_drained_on_one_is_spared_and_undrained_by_the_other(fleet):
    post(fleet.writer, "/drain", {"worker": "blue-1"})
    wait_for(lambda: fleet.reader.workers()["blue-1"]["state"] == "draining")
    assert {complete(fleet.reader, seed)["x-warmroute-worker"] for seed in range(4)} == {"blue-2"}
    post(fleet.reader, "/undrain", {"worker": "blue-1"})
    wait_for(lambda: fleet.writer.workers()["blue-1"]["state"] == "ready")


def test_a_rollout_started_on_one_is_judged_on_the_traffic_of_both_and_undone_by_the_other(fleet, smollm2):
    routers = fleet.writer, fleet.reader
    revision = fleet.writer.get("/rollout")["revision"] + 1
    post(fleet.writer, "/rollout", {"models": [engines.model(smollm2, "green", min_samples=4)]})
    for router in routers:
        rollout_reaches(router, target=revision, percent=100)
        wait_for(lambda: router.workers()["green"]["state"] == "ready")  # noqa: B023
    assert post(fleet.reader, "/rollout", {"models": [engines.model(smollm2, "red")]}).status_code == 409

    # Whichever router leads, it has only half of the samples that the gate needs.
    workers = [
        complete(router, f"{revision}/{number}")["x-warmroute-worker"] for number, router in enumerate(routers * 2)
    ]
    assert workers == ["green"] * 4
    histories = [rollout_reaches(router, revision=revision, state="complete")["history"] for router in routers]
    assert [history[-1]["outcome"] for history in histories] == ["complete", "complete"]

    post(fleet.reader, "/rollout/rollback")
    for router in routers:
        rollout_reaches(router, revision=revision + 1, state="complete")
        wait_for(lambda: [pool["name"] for pool in router.get("/rollout")["pools"]] == ["blue"])  # noqa: B023
