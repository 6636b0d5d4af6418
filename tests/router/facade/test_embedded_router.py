"""`warmroute.Router`: the router's decision inside a program."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import warmroute
from openai.types import CompletionUsage

from tests.support.fed_stand_in import FedStandIn
from tests.support.rollouts import model, pool, write_fleet
from tests.support.stand_in import StandIn
from tests.support.traffic import tokens, words
from tests.support.zmq_engine import ZmqEngine

EXAMPLES = Path(__file__).parents[3] / "docs/examples"
BODY = {"model": "m", "prompt": words(1, 200)}


async def served(router, body=BODY, **options):
    async with router.pick(body, **options) as pick:
        pick.finish(usage=CompletionUsage(prompt_tokens=200, completion_tokens=1, total_tokens=201))
    return pick


def listening_ports():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


async def test_it_picks_the_worker_that_has_the_prefix_and_opens_no_port(enter, smollm2):
    workers = [await enter(StandIn()) for _ in range(3)]
    ports = listening_ports()
    async with warmroute.Router(worker_urls=[each.url for each in workers], model=smollm2) as router:
        first, again = await served(router), await served(router, json.dumps(BODY).encode())
        chat = await served(router, {"messages": [{"role": "user", "content": "Hi"}]})
        embedding = await served(router, {"input": "x"}, path="/v1/embeddings")
        assert listening_ports() == ports
    assert (first.reason, first.predicted_tokens, first.body) == ("cold", 0, BODY)
    assert (again.worker_id, again.reason, again.predicted_tokens > 150) == (first.worker_id, "approximate_match", True)
    assert (again.url, again.body) == (f"http://{first.worker_id}/v1/completions", json.dumps(BODY).encode())
    assert (chat.url.endswith("/v1/chat/completions"), embedding.reason) == (True, "least_load")
    assert not any(each.received for each in workers)
    with pytest.raises(RuntimeError, match="inside its `async with`"):
        await served(router)


async def test_a_pick_waits_for_room_and_leaving_one_frees_it(enter, smollm2):
    worker = await enter(FedStandIn(capacity_tokens=2048))
    async with warmroute.Router([worker.url], model=smollm2, queue_size=1) as router:
        async with router.pick({"prompt": tokens(1, 1500)}):
            waiting = asyncio.create_task(served(router, {"prompt": tokens(2, 1500)}))
            await asyncio.sleep(0)
            with pytest.raises(warmroute.RequestError) as refusal:
                await served(router, {"prompt": tokens(3, 1500)})
            assert (refusal.value.code, waiting.done()) == ("queue_full", False)
        assert (await waiting).reason == "cold"


async def test_failures_eject_a_worker_and_cancellations_do_not(enter):
    workers = [await enter(StandIn()) for _ in range(2)]
    session = {"headers": {"x-session-id": "s"}}
    async with warmroute.Router([each.url for each in workers]) as router:
        home = (await served(router, **session)).worker_id
        for ending in ({}, {}, {}, {"status": 400}, {"error": OSError("reset")}, {"status": 500}, {"error": "cut"}):
            async with router.pick(BODY, **session) as pick:
                assert pick.worker_id == home
                if ending:
                    pick.finish(**ending)
        assert (await served(router, **session)).worker_id != home


async def test_a_fleet_file_gives_aliases_tenants_and_the_workers_key(enter, tmp_path):
    workers = [await enter(StandIn()) for _ in range(2)]
    sections = {"access": {"tenants": [{"name": "a", "api_keys": ["k"]}]}, "workers": {"api_key": "inner"}}
    file = write_fleet(tmp_path / "fleet.yaml", model(pool("p", *workers), aliases=["old"]), **sections)
    keyed = {"headers": {"Authorization": "Bearer k"}}
    async with warmroute.Router.from_file(file) as router:
        pick = await served(router, BODY | {"model": "old", "stream": True}, **keyed)
        assert pick.body == BODY | {"cache_salt": "tenant:a:", "stream": True}
        assert pick.headers["Authorization"] == "Bearer inner"
        async with router.pick({"input": "a"}, **keyed) as made:
            made.finish(stored_id="resp_1")
        later = await served(router, {"input": "b", "previous_response_id": "resp_1"}, **keyed)
        assert (later.worker_id, later.reason) == (made.worker_id, "session")
        for body, options, status in ((BODY, {}, 401), (BODY | {"model": "x"}, keyed, 404), (b"{", keyed, 400)):
            with pytest.raises(warmroute.RequestError) as refusal:
                await served(router, body, **options)
            assert refusal.value.status == status


async def test_mistakes_in_its_settings_are_named(tmp_path):
    for make, said in [
        (warmroute.Router, "worker_urls"),
        (lambda: warmroute.Router(["ftp://x"]), "not a server's URL"),
        (lambda: warmroute.Router(["http://127.0.0.1:1"], policy="least_lod"), "did you mean 'least_load'"),
        (lambda: warmroute.Router(["http://127.0.0.1:1"], policy=object()), "needs a plain method choose"),
        (lambda: warmroute.Router.from_file(tmp_path / "none.yaml"), "cannot read"),
    ]:
        with pytest.raises(warmroute.SetupError, match=said):
            async with make():
                pass


@pytest.fixture
def project(tmp_path):
    """A user's folder, with modules that have the names of this distribution's packages."""
    for name in ("router", "worker"):
        (tmp_path / f"{name}.py").write_text("MINE = True\n")
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_the_example_runs_beside_a_users_own_router_and_worker(start, project, smollm2):
    engines = [start(ZmqEngine(model=smollm2)) for _ in range(2)]
    program = "import worker, runpy; runpy.run_module('sample_groups', run_name='__main__'); import router; router.MINE"
    command = [sys.executable, "-c", program, smollm2, *(each.url for each in engines)]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    picks = [line.split() for line in result.stdout.splitlines()]
    assert len(picks) == 12 and len({(number, worker) for _, number, worker, _, _ in picks}) == 3
    assert sum(int(predicted) > 100 for *_, predicted in picks) == 9


@pytest.mark.slow
def test_an_editor_knows_the_types_there(project):
    shutil.copytree(Path(warmroute.__file__).parent, project / "site/warmroute")
    (project / "wrong.py").write_text(
        "import warmroute\n\nasync def f(r: warmroute.Router) -> None:\n"
        "    async with r.pick({}) as p:\n        p.urll\n"
    )
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=silent",
        "sample_groups.py",
        "fewest_missed.py",
    ]
    variables = {"MYPYPATH": str(project / "site")}
    result = subprocess.run([*command, "wrong.py"], cwd=project, env=variables, capture_output=True, text=True)
    [error] = [line for line in result.stdout.splitlines() if ": error:" in line]
    assert error.startswith('wrong.py:5: error: "Pick[dict[str, Any]]" has no attribute "urll"')
