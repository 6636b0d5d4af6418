"""A real sidecar and router in front of recordings of hybrid models and of speculation on real engines."""

import base64
import gzip
import json
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.processes import http
from tests.support.zmq_engine import ZmqEngine

FOLDER = Path(__file__).parents[2] / "fixtures/hybrid"


class RecordedEngine(ZmqEngine):
    """Answers the recorded prompts, in their order, with the recorded events and counts."""

    def __init__(self, recording, dialect, **options):
        self._recording = recording
        self._requests = iter(recording["requests"])
        super().__init__(dialect, **options)

    def prefill(self, tokens, *_):
        request = next(self._requests)
        assert tokens == request["prompt"]
        for batch in request["batches"]:
            self.publishers[0].publish(base64.b64decode(batch))
        return request["cached_tokens"]

    def metrics_text(self):
        return self._recording["metrics"]

    async def _handle(self, request):
        if request.path == "/server_info":
            return web.json_response(self._recording["server_info"])
        return await super()._handle(request)


@pytest.mark.parametrize(
    ("case", "overestimated"),
    [
        ("vllm_windows", []),
        ("vllm_states", []),
        ("vllm_eagle", [1, 2]),  # the two replies that show the dropped block
        ("sglang_windows", [1, 30]),  # the second chat under each system prompt
    ],
)
def test_the_usable_hit_is_predicted_and_the_rest_is_no_drift(fleet, case, overestimated):
    recording = json.loads(gzip.decompress((FOLDER / f"{case}.json.gz").read_bytes()))
    engine = fleet.add(recording["engine"], kind=partial(RecordedEngine, recording))
    fleet.ready()
    stale_before = fleet.router.get("/stats")["missed_tokens"]["stale"]
    errors = {}
    for number, request in enumerate(recording["requests"]):
        *_, predicted_tokens, cached_tokens = fleet.send(request["prompt"])
        if predicted_tokens != cached_tokens:
            errors[number] = predicted_tokens - cached_tokens
        fleet.caught_up()
    assert list(errors) == overestimated and all(error > 0 for error in errors.values())
    [worker] = fleet.seen(engine)
    assert (worker["index"], worker["drift"]["counts"], worker["problems"]) == ("exact", {}, [])
    assert fleet.router.get("/stats")["missed_tokens"]["stale"] == stale_before


def test_the_sidecars_lookup_ends_at_a_checkpoint_and_none_is_counted_as_a_block(fleet, smollm2):
    recording = json.loads(gzip.decompress((FOLDER / "vllm_windows.json.gz").read_bytes()))
    engine = fleet.add(kind=partial(RecordedEngine, recording), flags=["--model", smollm2])
    sidecar = fleet.sidecars[engine].ready()
    first, second = (request["prompt"] for request in recording["requests"][:2])
    engine.complete(first, model=fleet.model)
    fleet.ready()
    lookups = [http.post(f"{sidecar.url}/cache/lookup", json={"prompt": each}).json() for each in (first, second)]
    assert [lookup["cached_tokens"] for lookup in lookups] == [480, 0]
    assert fleet.seen(engine)[0]["cached_blocks"] == sidecar.get("/cache/stats")["cached_blocks"] == 15
