"""The router's predictions where a real engine hits less than it holds: hybrid models, and speculation."""

import pytest

from tests.live import hybrid_engines
from tests.live.engines import lasting_port
from tests.support.hybrid_traffic import cached_tokens, completion, hybrid_prompts
from tests.support.processes import WARMROUTE, Process, Router, http, wait_for

pytestmark = pytest.mark.timeout(1800)

REQUESTS = 200


@pytest.mark.parametrize(
    ("start_engine", "least_exact"),
    [
        pytest.param(hybrid_engines.vllm_windows, 0.99, marks=pytest.mark.vllm),
        pytest.param(hybrid_engines.vllm_states, 0.99, marks=pytest.mark.vllm),
        pytest.param(hybrid_engines.vllm_eagle, 0.98, marks=pytest.mark.vllm),  # two replies teach it the dropped block
        pytest.param(hybrid_engines.sglang_windows, 0.95, marks=pytest.mark.sglang),  # only a bound is known
    ],
)
def test_the_usable_hit_is_predicted_and_the_rest_is_no_drift(start, smollm2, tmp_path, start_engine, least_exact):
    engine = start(start_engine(smollm2, tmp_path / "model")).ready()
    port = lasting_port()
    flags = ["--engine", engine.name, "--engine-url", engine.url, "--port", port, "--state-dir", tmp_path]
    flags += ["--events", engine.events, "--events-bind", "--replay", engine.replay]
    start(Process([*WARMROUTE, "sidecar", *flags]))
    router = start(Router("--worker-urls", engine.url, "--feed-port", port, "--model", smollm2)).ready()

    def caught_up():
        feed, worker = http.get(f"http://127.0.0.1:{port}/health").json()["feed"], router.workers()[engine.id]
        return worker["index"] == "exact" and worker["feed_position"] == [feed["epoch"], feed["seq"]]

    errors = []
    for prompt in hybrid_prompts(REQUESTS):
        wait_for(caught_up)
        reply = router.post("/v1/completions", completion(prompt))
        errors.append(cached_tokens(reply) - int(reply.headers["x-warmroute-predicted-tokens"]))
    print(f"\n{start_engine.__name__}: {errors.count(0)} of {REQUESTS} predictions exact")
    assert errors.count(0) >= least_exact * REQUESTS, errors
    missed_tokens = router.get("/stats")["missed_tokens"]
    assert (router.workers()[engine.id]["drift"]["counts"], missed_tokens["stale"]) == ({}, 0)
