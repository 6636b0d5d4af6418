"""Real engines' replies, whole and broken, as the router judges them and as the makers' SDKs read them."""

import asyncio

import pytest

from tests.live.engines import MODEL_NAME, Vllm
from tests.live.fleet import TOOLS_TEMPLATE
from tests.support.processes import wait_for
from tests.support.sdk_clients import SDK_ERRORS, said
from tests.support.speaking import CHAT, PATHS, RESPONSES, body_for
from tests.support.traffic import words

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def router(fleet, model):
    with fleet.router("--model", model, "--chat-template", TOOLS_TEMPLATE) as router:
        yield router


def body(path, text, output_tokens=4, **fields):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    return body_for(path, text, model=MODEL_NAME, **{limit: output_tokens}, **fields)


async def test_every_sound_reply_is_served_at_the_first_try(router):
    for path in PATHS:
        for stream in (False, True):
            for output_tokens in (1, 16):
                await said(router.url, path, body(path, words(output_tokens, 20), output_tokens, stream=stream))
    await said(router.url, CHAT, body(CHAT, "Two.", stream=True, n=2))
    wait_for(lambda: router.get("/stats")["requests"] == {"served": 17})
    assert "failed on" not in router.log


async def test_a_prompt_that_is_too_long_raises_and_blames_no_engine(router):
    for path in PATHS:
        for stream in (False, True):
            with pytest.raises(SDK_ERRORS):
                await said(router.url, path, body(path, words(1, 5000), stream=stream))
    assert {worker["breaker"] for worker in router.workers().values()} == {"closed"}


async def test_a_paused_engine_gets_no_requests(fleet, router):
    engine = fleet.engines[0]
    if not isinstance(engine, Vllm):
        pytest.skip("SGLang has no route that shows a pause")
    assert engine.post("/pause?mode=keep").is_success
    try:
        wait_for(lambda: router.workers()[engine.id]["state"] != "ready")
        calls = [said(router.url, CHAT, body(CHAT, words(seed, 20))) for seed in range(8)]
        assert len(await asyncio.wait_for(asyncio.gather(*calls), 120)) == 8
    finally:
        engine.post("/resume")
    wait_for(lambda: router.workers()[engine.id]["state"] == "ready")
