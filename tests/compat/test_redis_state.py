"""What released programs left in Redis is all there for a current router, and current programs write the same keys."""

import contextlib
import itertools
import json
import re
from types import SimpleNamespace

import pytest

from tests.compat import engines
from tests.compat.engines import CHAT, add_engine, caught_up, prompt, rollout_reaches, write_fleet
from tests.compat.facts import shape_facts, value_facts
from tests.compat.versions import CURRENT, RELEASED
from tests.support.processes import Redis, http, wait_for

pytestmark = pytest.mark.compat

BELL = "warmroute:v1:bell"
# What the last two hold depends on the moment. test_mixed_routers.py has each version read the other's.
SHORT_LIVED = {BELL, "warmroute:v1:{routers}:load", "warmroute:v1:{routers}:witnesses"}
ENGINES = ("blue", "green-1", "green-2", "green-3")
SESSIONS = [f"session-{number}" for number in range(6)]
PINS = [
    {"name": "rivers", "replicas": 2, "ttl_s": 3600, "cache_salt": "salt", "add_generation_prompt": True} | CHAT,
    {"name": "ids/ü", "prompt": prompt("pin")},
]


def post(router, path, body=None):
    return http.post(router.admin_url + path, json=body).raise_for_status().json()


def turn(router, session, seed):
    reply = router.post("/v1/completions", {"model": "m", "prompt": prompt(seed)}, headers={"x-session-id": session})
    return reply.headers["x-warmroute-worker"], reply.headers["x-warmroute-reason"]


def used_fleet(start, version, source, folder):
    """A fleet that has moved from blue to green and given up a move to red, with pins, sessions and a drain."""
    redis = start(Redis())
    sidecars = [add_engine(start, version, redis, name, source) for name in ENGINES]
    file = write_fleet(folder / f"{version.name}.yaml", redis, engines.model(source, "blue"))
    router = start(version.router("--config", file))
    for sidecar in sidecars:
        sidecar.ready()
    post(router.ready(), "/rollout", {"models": [engines.model(source, "green", policy="round_robin")]})
    rollout_reaches(router, revision=2, state="complete")
    post(router, "/rollout", {"models": [engines.model(source, "red")]})
    post(router, "/rollout/rollback")
    post(router.ready(3), "/drain", {"worker": "green-3"})
    for pin in PINS:
        post(router, "/pins", pin)
    bindings = {session: turn(router, session, session)[0] for session in SESSIONS}
    wait_for(lambda: redis.client.xlen("warmroute:v1:{routers}:sessions") >= len(SESSIONS))
    caught_up(router, *sidecars[1:])
    wait_for(lambda: all(worker["feed"] == "redis" for worker in router.workers().values()))
    return SimpleNamespace(redis=redis, sidecars=sidecars, file=file, router=router, bindings=bindings)


def settings(router):
    """What an operator has told the fleet."""
    rollout = router.get("/rollout")
    pins = {pin["name"]: pin for pin in router.get("/pins")["pins"]}
    return {
        "rollout": {name: rollout[name] for name in ("revision", "state", "history", "drained", "file_differs")},
        "pools": [(pool["name"], pool["share"]) for pool in rollout["pools"]],
        "pins": {name: (pin["replicas"], pin["tokens"], pin["expires_in_s"] is None) for name, pin in pins.items()},
        "workers": {
            name: (each["state"], each["feed"], each["cached_blocks"]) for name, each in router.workers().items()
        },
    }


def entry_facts(key, entries):
    for field, value in (item for entry in entries for item in entry.items()):
        path = f"{key} {field.decode()}"
        yield f"{path} exists"
        if value.startswith((b"{", b"[")):
            yield from shape_facts(json.loads(value), path, exact={"version"})


def layout(fleet):
    """Each key with its type, the fields of its hash or stream, and the shape of the JSON in them."""
    client, seeds = fleet.redis.client, itertools.count()

    def notifications():
        fleet.sidecars[0].engine.complete(prompt(next(seeds)))
        return [entry for _, entry in client.xrange(BELL)]

    facts = set(entry_facts(BELL, wait_for(notifications)))
    for key in {key.decode() for key in client.scan_iter()} - SHORT_LIVED:
        kind = client.type(key).decode()
        facts.add(f"{key} is a {kind}")
        if kind == "hash":
            facts.update(entry_facts(key, [client.hgetall(key)]))
        if kind == "stream":
            facts.update(entry_facts(key, [entry for _, entry in client.xrange(key)]))
    # Which worker holds blocks is for the router to choose, so any one of them may stand for all.
    return {re.sub("|".join(ENGINES), "ID", fact) for fact in facts}


@pytest.fixture(scope="module")
def upgraded(smollm2, tmp_path_factory):
    """A used fleet whose released router was stopped, and only then replaced by a current one."""
    with contextlib.ExitStack() as stack:
        fleet = used_fleet(stack.enter_context, RELEASED, smollm2, tmp_path_factory.mktemp("fleet"))
        wait_for(lambda: set(fleet.router.workers()) == set(ENGINES[1:]))
        fleet.layout = layout(fleet)
        fleet.before = settings(fleet.router)
        fleet.router.process.terminate()
        assert fleet.router.process.wait() == 0
        fleet.router = stack.enter_context(CURRENT.router("--config", fleet.file)).ready(2)
        caught_up(fleet.router, *fleet.sidecars[1:])
        wait_for(lambda: all(pin["actual"] == pin["replicas"] for pin in fleet.router.get("/pins")["pins"]))
        wait_for(lambda: all(worker["feed"] == "redis" for worker in fleet.router.workers().values()))
        fleet.after = settings(fleet.router)
        yield fleet


def test_revisions_history_drains_pins_and_feeds_outlive_the_upgrade(assert_kept, upgraded):
    outcomes = [entry["outcome"] for entry in upgraded.before["rollout"]["history"]]
    assert (outcomes, len(upgraded.before["pins"])) == (["complete", "complete", "rolled_back"], len(PINS))
    assert_kept(value_facts(upgraded.before), value_facts(upgraded.after))


def test_sessions_stay_on_their_workers(upgraded):
    assert set(upgraded.bindings.values()) == {"green-1", "green-2"}
    found = {session: turn(upgraded.router, session, f"{session} again") for session in SESSIONS}
    assert found == {session: (worker, "session") for session, worker in upgraded.bindings.items()}


def test_a_rollback_returns_to_the_revision_that_the_release_replaced(upgraded):
    """It changes the fleet, so it comes after the test of the sessions."""
    post(upgraded.router, "/rollout/rollback")  # the release's last act was a rollback, so this one repeats it
    assert (upgraded.router.get("/rollout")["revision"], upgraded.router.get("/rollout")["target"]) == (2, None)
    post(upgraded.router, "/rollout/rollback", {"to": 1})
    rollout_reaches(upgraded.router, revision=4, state="complete")
    assert upgraded.router.complete(prompt("new"), model="m").headers["x-warmroute-worker"] == "blue"


def test_current_programs_write_every_key_and_field_that_the_release_wrote(
    assert_kept, upgraded, start, smollm2, tmp_path
):
    assert_kept(upgraded.layout, layout(used_fleet(start, CURRENT, smollm2, tmp_path)))
