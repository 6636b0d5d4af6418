"""Routers that take their tokens from a real engine's `/tokenize`."""

import pytest

from tests.live import checks
from tests.live.traffic import Client
from tests.support.processes import wait_for

pytestmark = pytest.mark.timeout(1800)


REQUESTS = 200


@pytest.mark.parametrize("mistake", ["template", "tokenizer"])
def test_a_router_recovers_from_a_mistake_by_itself(fleet, mistakes, mistake):
    client = Client(seed=mistake)
    with fleet.router(*mistakes[mistake]) as router:
        wait_for(lambda: client.send(router, 1) and checks.tokenizers(router) == {"engine"})
        assert all(worker["problems"] for worker in router.workers().values())
        outcomes = client.send(router, REQUESTS)
        checks.assert_exact(f"with a wrong {mistake}", fleet, router, outcomes)
        checks.assert_same_prompt_lengths(router, outcomes)
        assert not any(worker["drift"]["cause"] for worker in router.workers().values())


def test_a_router_needs_no_model(fleet):
    with fleet.router("--tokenizer", "engine") as router:
        assert checks.tokenizers(router) == {"engine"}
        outcomes = Client(seed=5).send(router, REQUESTS)
        checks.assert_exact("with --tokenizer engine", fleet, router, outcomes)
        checks.assert_same_prompt_lengths(router, outcomes)
        checks.assert_no_drift(router, outcomes)
