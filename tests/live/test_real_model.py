"""One short pass with SmolLM2's real weights and its own template, which leaves tools out.

The model does not reason, so its clients send no reasoning, which the router cannot render for SGLang with this
template.
"""

import contextlib

import pytest

from tests.live import checks
from tests.live.fleet import Fleet, doctor
from tests.live.traffic import Client

pytestmark = pytest.mark.timeout(1800)


def test_predictions_are_exact_and_the_doctor_passes(engine_class, smollm2, tmp_path):
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack, [stack.enter_context(engine_class(smollm2, 64))], tmp_path)
        router = stack.enter_context(fleet.router("--model", smollm2))
        outcomes = Client(seed=6, open_conversations=4, thinks=False).send(router, 32)
        checks.assert_exact("SmolLM2", fleet, router, outcomes)
        checks.assert_same_prompt_lengths(router, outcomes)
        # On this route SGLang leaves out a count of zero, which proves nothing until it has given any count.
        is_unknown = engine_class.name == "sglang" and outcomes[0].path == "/v1/messages"
        checks.assert_no_drift(router, outcomes[1:] if is_unknown else outcomes)
        assert doctor(router) == (0, [])
        checks.assert_rendered_locally(router)
