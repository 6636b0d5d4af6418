"""A rollout goes forward only on what its new pool's replies say."""

import itertools

import pytest

from tests.support.rollouts import QUICK, model, models, pool
from tests.support.speaking import ERRORS, PATHS, SCRIPTS, SOUND, body_for, saying
from tests.support.stand_in import StandIn, failing, live_router, sse, until
from tests.support.traffic import words

BROKEN = {
    "error events": ERRORS,
    "empty streams": saying(),
    "an end marker alone": saying(sse(b"[DONE]")),
    401: failing(401),
    429: failing(429),
}


@pytest.fixture
def roll_out(enter, renderer):
    async def run(answer):
        """Returns how the rollout ended. Every client must get the sound reply meanwhile."""
        blue, green = await enter(StandIn()), await enter(StandIn())
        blue.answer, green.answer = SOUND, answer
        for worker in (blue, green):
            worker.answer = unimplemented_embeddings(worker.answer)
        router = await enter(live_router([], renderer, models=models(pool("blue", blue))))
        rules = QUICK | {"gates": QUICK["gates"] | {"max_hit_rate_drop": 1}}
        await router.admin("/rollout", {"models": [model(pool("green", green), rollout=rules)]})
        numbers = itertools.count()

        async def ended():
            number = next(numbers)
            path = PATHS[number % 4]
            reply = await router.post(body_for(path, words(number, 30), stream=True), path)
            assert reply.data == b"".join(SCRIPTS[path][:3])
            assert (await router.post({"model": "m", "input": "x"}, "/v1/embeddings")).status == 501
            report = await router.admin("/rollout")
            return report["target"] is None and report["state"]

        return await until(ended, 30)

    return run


def unimplemented_embeddings(answer):
    return lambda request: (failing(501) if request.path == "/v1/embeddings" else answer)(request)


@pytest.mark.parametrize("fault", BROKEN)
async def test_a_pool_that_serves_nothing_is_rolled_back_while_the_old_one_serves(roll_out, fault):
    assert await roll_out(BROKEN[fault]) == "rolled_back"


async def test_requests_that_no_engine_implements_hold_up_no_sound_pool(roll_out):
    assert await roll_out(SOUND) == "complete"
