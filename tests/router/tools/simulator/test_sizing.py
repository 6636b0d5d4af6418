import pytest
from aiohttp import web

from router.tools.simulator import calibration
from router.tools.simulator.calibration import Probe, calibrate, fit
from router.tools.simulator.engine import Timing
from router.tools.simulator.replay import Endpoint
from router.tools.simulator.sizing import search
from tests.support.stand_in import StandIn, open_stream, sse
from worker.protocol.errors import SetupError


@pytest.mark.parametrize("fewest", [1, 2, 7, 16, 17, 100, 101])
def test_the_search_finds_the_fewest_in_few_runs(fewest):
    sizing = search(lambda workers: {"failed": 0, "ttft_p90_s": fewest / workers}, 1.0, 100)
    assert sizing.workers == (fewest if fewest <= 100 else None)
    assert len(sizing.tried) < 18 and max(sizing.tried) <= 100


def test_a_dip_below_the_answer_is_found():
    met = (11, 13, 16)
    assert search(lambda workers: {"failed": 0, "ttft_p90_s": workers not in met}, 0.5, 16).workers == 11


def test_a_fleet_that_drops_requests_is_not_enough():
    assert search(lambda workers: {"failed": workers < 5, "ttft_p90_s": 0.1}, 1.0, 8).workers == 5


def test_the_fit_recovers_an_engines_timings_whatever_its_overhead():
    real = Timing(step_s=0.02, token_s=1e-4, pair_s=9e-9, context_s=5e-8)
    lengths = 16, 128, 256, 512, 1024, 2048
    found = fit([Probe(n, 0.3 + real.prefill_s(0, n), real.step_s + real.decode_s(1, n)) for n in lengths])
    timing = Timing().at_rates(found.prefill_tokens_per_s, found.decode_tokens_per_s)
    timing = timing.reshaped(found.attention_cost, found.context_cost, 1)
    for term in ("step_s", "token_s", "pair_s", "context_s"):
        assert getattr(timing, term) == pytest.approx(getattr(real, term), rel=0.01)


def test_times_that_do_not_grow_are_refused():
    with pytest.raises(SetupError, match="idle"):
        fit([Probe(16, 0.2, 0.01), Probe(128, 0.1, 0.01)])


@pytest.mark.parametrize(("status", "lengths"), [(400, [16, 128, 256, 512]), (500, None)])
async def test_probes_are_new_prompts_and_stop_at_the_engines_context(enter, monkeypatch, status, lengths):
    prompts = []

    async def answer(request):
        prompts.append((await request.json())["prompt"].split())
        if len(prompts[-1]) > 1000:
            return web.Response(status=status)
        response = await open_stream(request)
        await response.write(sse({"choices": [{"text": "a"}], "usage": {"completion_tokens": 17}}, b"[DONE]"))
        return response

    server = await enter(StandIn())
    server.answer = answer
    monkeypatch.setattr(calibration, "fit", lambda probes: [each.prompt_tokens for each in probes])
    if lengths:
        assert await calibrate(Endpoint(server.url), 100_000) == lengths
    else:
        with pytest.raises(SetupError, match="1024 tokens failed as http_500"):
            await calibrate(Endpoint(server.url), 100_000)
    assert len({tuple(words[:8]) for words in prompts}) == len(prompts)
