"""A rollout never goes forward blind."""

import itertools

from tests.promises.calls import BODY
from tests.support.processes import Router, wait_for
from tests.support.rollouts import model, pool, write_fleet
from tests.support.storing_engine import StoringEngine, events
from tests.support.traffic import words


def rolled_out(start, file, old, new):
    """The rollout's report each time, under streaming clients that ask for no usage and share a long prefix."""
    router = start(Router("--config", write_fleet(file, model(pool("blue", old))))).ready()
    write_fleet(file, model(pool("green", new)))
    numbers = itertools.count()

    def report():
        for _ in range(5):
            body = {"model": "m", "prompt": f"{words(next(numbers) % 2, 300)} {next(numbers)}", "stream": True}
            assert "usage" not in router.post("/v1/completions", body).text
        return router.get("/rollout")

    return report


def test_a_pool_that_does_not_hit_is_rolled_back_with_no_flag(start, engine, file):
    report = rolled_out(start, file, engine, start(StoringEngine(caches=False)))
    ended = wait_for(lambda: (last := report()["history"][-1])["revision"] == 2 and last["ended_at"] and last)
    assert ended["outcome"] == "rolled_back" and "hit_rate_drop" in ended["reason"]


def test_a_pool_that_hits_goes_forward(start, engine, other_engine, file):
    report = rolled_out(start, file, engine, other_engine)
    wait_for(lambda: report()["revision"] == 2)


def test_without_counts_the_step_waits_and_says_why(start, engine, file):
    report = rolled_out(start, file, engine, start(StoringEngine(counts=False)))
    wait_for(lambda: "the new pools report no cached tokens" in (report()["message"] or ""))
    assert (report()["revision"], report()["percent"]) == (1, 25)


def test_the_client_gets_the_stream_that_it_asked_for(start, engine):
    router = start(Router("--worker-urls", engine.url)).ready()
    body = BODY | {"stream": True}
    finish = {"choices": [{"text": "ok", "finish_reason": "stop"}], "system_fingerprint": "vllm-1"}
    assert router.post("/v1/completions", body).text == events(finish, "[DONE]").text
    assert engine.received[-1][2]["stream_options"] == {"include_usage": True}
    assert "prompt_tokens" in router.post("/v1/completions", body | {"stream_options": {"include_usage": True}}).text


def test_an_unknown_engine_gets_the_body_as_it_came(start):
    engine = start(StoringEngine(owner="other"))
    start(Router("--worker-urls", engine.url)).ready().post("/v1/completions", BODY | {"stream": True})
    assert engine.received[-1][2] == BODY | {"stream": True}
