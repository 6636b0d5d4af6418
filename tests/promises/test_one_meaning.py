"""A request means one thing. The worker's own tests cover the fields that it must obey or refuse, and its pins."""

import openai
import pytest

from tests.promises.calls import BODY, admin, restart
from tests.support.processes import Router, http, wait_for
from tests.support.rollouts import model, pool, write_fleet
from tests.support.storing_engine import StoringEngine
from tests.support.traffic import words


def test_a_job_starts_at_most_once(start, engine, other_engine):
    router = start(Router("--worker-urls", engine.url, other_engine.url)).ready(2)
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none")
    for breaks_jobs, status in ((True, 200), (False, 500)):
        for each in (engine, other_engine):
            each.breaks_jobs, each.status = False, 200
        for _ in range(4):  # so that there are connections to reuse, and no breaker is about to open
            assert router.post("/v1/embeddings", {"input": "x"}).is_success
        for each in (engine, other_engine):
            each.breaks_jobs, each.status = breaks_jobs, status
            each.received.clear()
        with pytest.raises(openai.InternalServerError):
            client.responses.create(model="m", input="x", background=True)
        assert router.post("/v1/videos", {"prompt": "x"}).is_server_error
        assert sorted(path for path, _, _ in engine.received + other_engine.received) == ["/v1/responses", "/v1/videos"]


@pytest.mark.parametrize("from_file", [False, True])
def test_a_missing_model_is_not_answered_by_whichever_is_free(start, engine, file, from_file):
    other = start(StoringEngine("n"))
    write_fleet(file, model(pool("a", engine)), model(pool("a", other), name="n", aliases=["alias"]))
    router = start(Router(*(["--config", file] if from_file else ["--worker-urls", engine.url, other.url]))).ready(2)
    url, sound = f"{router.url}/v1/audio/transcriptions", {"file": b"\r\n--\r\n"}
    refusals = [router.post(path, {"input": "x"}) for path in ("/v1/embeddings", "/v1/responses", "/v1/rerank")]
    refusals += [router.post("/v1/completions", BODY | {"model": each}) for each in (None, "")]
    refusals += [http.post(url, files=sound), admin(router, "/explain", {"prompt": "x"})]
    assert {(reply.status_code, "serves several: m, n" in reply.text) for reply in refusals} == {(400, True)}
    for _ in range(3):
        form = http.post(url, files=sound, data={"model": "alias" if from_file else "n"})
        unlabelled = http.post(f"{router.url}/v1/embeddings", content='{"model": "n"}')
        assert [form.json(), unlabelled.json()] == [{"model": "n", "asked": "n"}] * 2
    admin(router, "/drain", {"worker": other.id})
    assert router.post("/v1/embeddings", {"input": "x"}).status_code == 400


def test_a_pin_in_the_fleet_file_lapses_and_nothing_starts_its_time_again(start, engine, file):
    pins = [{"name": name, "prompt": words(name, 100), "ttl_s": ttl_s} for name, ttl_s in (("brief", 1), ("long", 600))]
    router = start(Router("--config", write_fleet(file, model(pool("a", engine), pins=pins)))).ready()

    def left_s():
        return {pin["name"]: pin["expires_in_s"] for pin in router.get("/pins")["pins"]}

    wait_for(lambda: list(left_s()) == ["long"])
    write_fleet(file, model(pool("a", engine), pins=pins, aliases=["other"]))
    wait_for(lambda: router.get("/rollout")["revision"] == 2)
    assert list(left_s()) == ["long"]
    restart(router)
    assert list(left_s()) == ["long"] and left_s()["long"] < 599
