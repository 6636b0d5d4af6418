"""The doctor's findings on real engines."""

import pytest

from tests.live.fleet import TOOLS_TEMPLATE, doctor

pytestmark = pytest.mark.timeout(1800)


def test_it_passes_a_sound_fleet(fleet, model):
    with fleet.router("--model", model, "--chat-template", TOOLS_TEMPLATE) as router:
        assert doctor(router) == (0, [])


@pytest.mark.parametrize("mistake", ["template", "tokenizer"])
def test_it_names_a_mistake_that_the_router_may_not_mend(fleet, mistakes, mistake):
    with fleet.router("--tokenizer", "local", *mistakes[mistake]) as router:
        status, findings = doctor(router)
    faults = {(finding["check"], finding["worker"]) for finding in findings if finding["status"] == "fault"}
    assert (status, faults) == (1, {(mistake, engine.id) for engine in fleet.engines})
