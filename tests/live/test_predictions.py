"""The router's predictions against the counts of real vLLM engines. `make test-vllm` runs these."""

import json
import shutil
from pathlib import Path

import pytest

from tests.live.conversations import CHAT, MESSAGES, RESPONSES, Traffic
from tests.live.fleet import doctor, running_fleet
from tests.support.processes import Router, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

TOOLS_TEMPLATE = Path(__file__).parents[1] / "fixtures/templates/tools.jinja"
REQUESTS = 200


def assert_exact(label, outcomes):
    wrong = [(n, outcome) for n, outcome in enumerate(outcomes) if outcome.predicted_tokens != outcome.cached_tokens]
    hits = sum(outcome.cached_tokens > 0 for outcome in outcomes)
    print(f"\n{label}: {len(outcomes) - len(wrong)} of {len(outcomes)} predictions exact; {hits} requests hit")
    assert len(wrong) <= len(outcomes) / 100, wrong
    assert hits >= len(outcomes) / 3
    assert len({outcome.worker for outcome in outcomes}) == 2


def send_with_evictions(fleet, traffic, requests):
    before = fleet.missed_tokens()
    outcomes = fleet.send(traffic, requests)
    assert (fleet.missed_tokens() - before)["evicted"] > 0
    return outcomes


class TestTheModelsOwnTemplate:
    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(model, tmp_path_factory):
        with running_fleet(model, 32, None, tmp_path_factory.mktemp("state")) as fleet:
            yield fleet

    @pytest.fixture(scope="class")
    @staticmethod
    def traffic():
        """Conversations go on across the restarts, so that they ask for what was cached before."""
        return Traffic([CHAT], agent=False, open_conversations=14)

    def test_predictions_are_exact(self, fleet, traffic):
        assert_exact("chat", send_with_evictions(fleet, traffic, REQUESTS))

    def test_they_are_again_after_an_engine_restart(self, fleet, traffic):
        fleet.send(traffic, 10)
        engine = fleet.engines[0]
        engine.kill()
        wait_for(lambda: fleet.router.workers()[engine.id]["state"] == "down")
        engine.start()
        fleet.ready()
        assert_exact("after an engine restart", send_with_evictions(fleet, traffic, REQUESTS))

    def test_they_are_again_after_a_sidecar_restart(self, fleet, traffic):
        """The engine's replay buffer is too short to rebuild the map, and its cache changes during the outage."""
        fleet.send(traffic, 10)
        engine, sidecar = fleet.engines[1], fleet.sidecars[1]
        epoch = fleet.epoch(engine)
        sidecar.kill()
        fleet.send(traffic, 10)
        sidecar.start()
        wait_for(
            lambda: fleet.epoch(engine) not in (epoch, None) and fleet.router.workers()[engine.id]["index"] == "exact"
        )
        assert_exact("after a sidecar restart", send_with_evictions(fleet, traffic, REQUESTS))

    def test_the_doctor_passes(self, fleet):
        assert doctor(fleet.router) == (0, [])

    def test_the_doctor_names_a_wrong_tokenizer(self, fleet, smollm2, tmp_path):
        definition = json.loads((smollm2 / "tokenizer.json").read_bytes())
        del definition["model"]["merges"][1000:]
        (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
        shutil.copy(smollm2 / "tokenizer_config.json", tmp_path)
        assert faults_with(fleet, "--model", tmp_path) == {("tokenizer", engine.id) for engine in fleet.engines}


class TestATemplateWithToolsAndReasoning:
    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(model, tmp_path_factory):
        with running_fleet(model, 64, TOOLS_TEMPLATE, tmp_path_factory.mktemp("state")) as fleet:
            yield fleet

    def test_predictions_are_exact_on_every_route(self, fleet):
        paths = [CHAT, MESSAGES, RESPONSES]
        outcomes = send_with_evictions(fleet, Traffic(paths, agent=True, open_conversations=9), 3 * REQUESTS // 2)
        for path in paths:
            assert_exact(f"tools on {path}", [outcome for outcome in outcomes if outcome.path == path])
        assert not fleet.router.get("/stats")["unrendered_requests"]
        assert not any(worker["drift"]["counts"].get("tokens") for worker in fleet.router.workers().values())

    def test_the_doctor_passes(self, fleet):
        assert doctor(fleet.router) == (0, [])

    def test_the_doctor_names_a_wrong_template(self, fleet, smollm2):
        assert faults_with(fleet, "--model", smollm2) == {("template", engine.id) for engine in fleet.engines}


def faults_with(fleet, *flags):
    """What the doctor finds wrong with a second router, which has these flags."""
    with Router("--redis-url", fleet.redis.url, "--stream-usage", *flags) as router:
        status, checks = doctor(router.ready(workers=2))
    assert status == 1
    return {(check["check"], check["worker"]) for check in checks if check["status"] == "fault"}
