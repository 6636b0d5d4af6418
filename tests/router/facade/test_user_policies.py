"""`warmroute.Policy`: a user's rule, by a flag, the fleet file, an entry point or an argument."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import warmroute

from tests.support.fed_stand_in import FedStandIn
from tests.support.processes import Router, http, run_cli, wait_for
from tests.support.rollouts import model, pool, write_fleet
from tests.support.storing_engine import StoringEngine
from tests.support.traffic import tokens, words

EXAMPLES = Path(__file__).parents[3] / "docs/examples"
SOURCE = """
import warmroute

class Last(warmroute.Policy):
    def choose(self, request, candidates):
        if request.max_tokens == 13:
            raise KeyError("unlucky")
        return "a stranger" if request.max_tokens == 14 else max(candidates, key=lambda each: each.id)

class Unfinished(warmroute.Policy):
    pass
"""


@pytest.fixture
def engines(start):
    return sorted((start(StoringEngine()) for _ in range(2)), key=lambda each: each.id)


def placed(router, seed=1, **fields):
    reply = router.post("/v1/completions", {"model": "m", "prompt": words(seed, 50)} | fields)
    assert reply.status_code == 200, reply.text
    return reply.headers["x-warmroute-worker"], reply.headers["x-warmroute-reason"]


def test_a_flag_names_one_and_its_faults_cost_no_request(start, engines, tmp_path, monkeypatch):
    (tmp_path / "router.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    router = start(Router("--worker-urls", *(each.url for each in engines), "--policy", "router:Last")).ready(2)
    assert {placed(router, seed) for seed in range(4)} == {(engines[1].id, "router:Last")}
    assert [placed(router, limit, max_tokens=limit)[1] for limit in (13, 14)] == ["cold", "cold"]
    assert "KeyError at " in router.log and "router.py:7" in router.log and "returned a str" in router.log
    assert 'warmroute_policy_faults_total{policy="router:Last"} 2.0' in http.get(f"{router.admin_url}/metrics").text
    assert "the policy router:Last chose it" in router.explain({"prompt": "x"})["explanation"][0]


def test_a_revision_can_name_a_policy_but_never_code(start, engines, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    (installed := tmp_path / "site/plugin-1.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[warmroute.policies]\nplugged = mine:Last\n")
    monkeypatch.setenv("PYTHONPATH", str(installed.parent), prepend=":")
    served = model(pool("p", *engines))
    file = write_fleet(tmp_path / "fleet.yaml", served | {"policy": "last"}, policies={"last": "mine:Last"})
    router = start(Router("--config", file)).ready(2)
    assert placed(router) == (engines[1].id, "last")

    def apply(policy, **more):
        return http.post(f"{router.admin_url}/rollout", json={"models": [served | {"policy": policy}], **more})

    refusals = [apply("trap:Any"), apply("trap"), apply("x", policies={"x": "trap:Any"})]
    assert [each.status_code for each in refusals] == [400] * 3
    assert apply("plugged").status_code == 200
    assert placed(router) == (engines[1].id, "plugged")
    write_fleet(file, served | {"policy": "added"}, policies={"added": "mine:Last"})
    wait_for(lambda: placed(router)[1] == "added")


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ("absent:Last", "No module named 'absent'"),
        ("mine:First", "has no attribute 'First'"),
        ("mine:Unfinished", "abstract"),
        ("mine.Last", "there is no policy 'mine.Last'"),
    ],
)
def test_one_that_cannot_be_loaded_stops_the_start(tmp_path, policy, said):
    (tmp_path / "mine.py").write_text(SOURCE)
    flags = "--worker-urls", "http://127.0.0.1:1", "--port", 0, "--admin-port", 0, "--policy", policy
    result = run_cli("router", *flags, cwd=tmp_path)
    assert (result.returncode, said in result.stderr, "Traceback" in result.stderr) == (2, True, False), result.stderr


async def test_it_gets_the_queue_priorities_and_sessions(enter, smollm2):
    class First(warmroute.Policy):
        def choose(self, request, candidates):
            seen.add((request.priority, request.prompt_tokens))
            return min(candidates, key=lambda each: each.id)

    async def pick(seed, **headers):
        async with router.pick({"prompt": tokens(seed, 1500)}, headers=headers) as chosen:
            order.append((seed, chosen.worker_id, chosen.reason))
            chosen.finish()

    seen, order = set(), []
    workers = [await enter(FedStandIn(capacity_tokens=2048)) for _ in range(2)]
    async with warmroute.Router([each.url for each in workers], model=smollm2, policy=First) as router:
        async with router.pick({"prompt": tokens(0, 1500)}) as running:
            classes = enumerate(("batch", "interactive"), 1)
            waiting = [asyncio.create_task(pick(seed, **{"x-warmroute-priority": name})) for seed, name in classes]
            await asyncio.sleep(0)
            assert seen == {("standard", 1500), ("batch", 1500), ("interactive", 1500)} and not order
        await asyncio.gather(*waiting)
        for seed in (3, 4):
            await pick(seed, **{"x-session-id": "s"})
    first = running.worker_id
    assert order == [(2, first, "First"), (1, first, "First"), (3, first, "First"), (4, first, "session")]


def test_the_example_runs_in_the_simulator_unchanged(tmp_path):
    shutil.copy(EXAMPLES / "fewest_missed.py", tmp_path)
    rows = [
        {"timestamp": 500 * number, "input_length": 2048, "output_length": 8, "hash_ids": [number % 5, 9, 8, number]}
        for number in range(60)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    names = "fewest_missed:FewestMissed", "round_robin"
    result = run_cli("simulate", "trace.jsonl", *(f"--policy={name}" for name in names), "--json", cwd=tmp_path)
    mine, baseline = (json.loads(result.stdout)["policies"][name]["hit_rate"] for name in names)
    assert mine > 0.6 > baseline
