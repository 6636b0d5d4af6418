"""Events recorded from a real vLLM 0.32, through a sidecar and a router, predict what that engine reported."""

import base64
import gzip
import json
from pathlib import Path

import pytest

from tests.support.processes import Router, http, wait_for
from tests.support.zmq_engine import Sidecar, ZmqEngine

FOLDER = Path(__file__).parents[1] / "fixtures/vllm-0.32"
# An idle engine announces a reset only with its next request, and the other brings a template of its own.
UNPREDICTABLE = ("turn1_after_reset", "tools_own_template")


class RecordedEngine(ZmqEngine):
    def __init__(self, recording, **options):
        self.recording = recording
        super().__init__(**options)

    def metrics_text(self):
        return self.recording["metrics"]

    def cards(self):
        return self.recording["models"]


@pytest.mark.parametrize(
    ("file", "block_size", "options"),
    [
        ("recording.json.gz", 32, {"missing": ["/tokenize"]}),
        ("recording-64.json.gz", 64, {"missing": ["/tokenize", "/metrics"], "replay": False}),
    ],
    ids=["blocks of 32", "blocks of 64, without metrics or replay"],
)
def test_predictions_equal_the_recorded_counts(start, redis, smollm2, file, block_size, options):
    recording = json.loads(gzip.decompress((FOLDER / file).read_bytes()))
    engine = start(RecordedEngine(recording, binds=False, **options))
    sidecar = start(Sidecar(engine, "--redis-url", redis.url, "--model", smollm2))
    router = start(Router("--redis-url", redis.url, "--model", smollm2))
    sidecar.ready()
    router.ready()

    def router_caught_up():
        feed = sidecar.get("/health")["feed"]
        return router.workers()[engine.id]["feed_position"] == [feed["epoch"], feed["seq"]]

    reported, looked_up, explained = {}, {}, {}
    for request in recording["requests"]:
        step, usage = request["step"], request.get("usage")
        if usage and step not in UNPREDICTABLE:
            reported[step] = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
            found = http.post(f"{sidecar.url}/cache/lookup", json=request["body"]).json()
            looked_up[step] = found["prompt_tokens"], found["cached_tokens"]
            found = router.explain(request["body"])
            explained[step] = found["prompt_tokens"], found["workers"][0]["cached_tokens"]
        for seq in request["seqs"]:
            engine.publishers[0].publish(base64.b64decode(recording["frames"][seq][-1]))
        sidecar.caught_up()
        wait_for(router_caught_up)

    assert len(reported) == 12 and sum(cached for _, cached in reported.values()) > 1000
    assert looked_up == reported
    assert explained == reported
    wait_for(lambda: router.workers()[engine.id]["index"] == "exact")
    assert sidecar.status()["worker"]["block_size"] == block_size
