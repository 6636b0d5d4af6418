"""A router's predictions against the counts of two real engines, through evictions, concurrency and restarts."""

import pytest

from tests.live import checks
from tests.live.fleet import TOOLS_TEMPLATE
from tests.live.traffic import Client, send_concurrently
from tests.support.processes import wait_for

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def router(fleet, model):
    with fleet.router("--model", model, "--chat-template", TOOLS_TEMPLATE) as router:
        yield router


def send_exactly_predicted(phase, fleet, router, client, requests):
    evicted_tokens = router.get("/stats")["missed_tokens"]["evicted"]
    outcomes = client.send(router, requests)
    checks.assert_exact(phase, fleet, router, outcomes)
    assert router.get("/stats")["missed_tokens"]["evicted"] > evicted_tokens
    return outcomes


def assert_in_agreement(router, outcomes):
    checks.assert_same_prompt_lengths(router, outcomes)
    checks.assert_no_drift(router, outcomes)
    checks.assert_rendered_locally(router)


def test_predictions_are_exact_on_every_route(fleet, router):
    assert_in_agreement(router, send_exactly_predicted("one at a time", fleet, router, Client(seed=1), 600))


def test_concurrent_requests_cause_no_drift(fleet, router):
    """Another request may evict a block between prediction and prefill, so exactness returns only afterwards."""
    clients = [Client(seed, open_conversations=4) for seed in range(10, 18)]
    outcomes = send_concurrently(clients, router, requests_each=25)
    checks.report("eight at a time", fleet, router, outcomes)
    checks.assert_no_drift(router, outcomes)
    outcomes += send_exactly_predicted("after concurrent requests", fleet, router, Client(seed=2), 200)
    assert_in_agreement(router, outcomes)


def test_predictions_are_exact_after_an_engine_is_killed_and_restarted(fleet, router):
    """Conversations go on across the restart, so they ask for what was cached before it."""
    client, engine = Client(seed=3), fleet.engines[1]
    outcomes = client.send(router, 30)
    engine.kill()
    wait_for(lambda: router.workers()[engine.id]["state"] == "down")
    engine.start()
    fleet.wait_until_followed(router)
    outcomes += send_exactly_predicted("after an engine's restart", fleet, router, client, 200)
    assert_in_agreement(router, outcomes)


def test_predictions_are_exact_after_the_sidecars_are_killed_and_restarted(fleet, router):
    """The engines' replay buffers are too short to rebuild the maps, and their caches change during the outage."""
    client = Client(seed=4)
    client.send(router, 30)
    old_epochs = {worker["feed_position"][0] for worker in router.workers().values()}
    for sidecar in fleet.sidecars:
        sidecar.kill()
    client.send(router, 6)
    for sidecar in fleet.sidecars:
        sidecar.start()

    def is_followed_anew(worker):
        return worker["index"] == "exact" and worker["feed_position"][0] not in old_epochs

    wait_for(lambda: all(map(is_followed_anew, router.workers().values())))
    outcomes = send_exactly_predicted("after the sidecars' restart", fleet, router, client, 200)
    assert_in_agreement(router, outcomes)
