"""The picker's port without an Envoy. tests/envoy has a real one."""

import json

import grpc
import pytest

from router.picker import messages
from tests.support.stand_in import StandIn, live_router, sse


@pytest.fixture
async def picker(enter, renderer):
    worker = await enter(StandIn())
    router = await enter(live_router([worker], renderer, picker_port=0, picker_plaintext=True))
    return router, worker, await enter(grpc.aio.insecure_channel(f"127.0.0.1:{router.app.picker_port}"))


def headers(**given):
    return {"headers": {"headers": [{"key": f":{name}", "raw_value": value.encode()} for name, value in given.items()]}}


async def test_health_follows_the_routers_readiness(picker):
    router, _, channel = picker
    coders = messages.HealthCheckRequest.SerializeToString, messages.HealthCheckResponse.FromString
    check = channel.unary_unary(f"/{messages.HEALTH}/Check", *coders)

    async def statuses():
        names = ("liveness", "readiness", messages.PROCESSOR)
        return [(await check(messages.HealthCheckRequest(service=name))).status for name in names]

    assert await statuses() == [1, 1, 1]
    router.app.readiness.stop()
    assert await statuses() == [1, 2, 2]


async def test_trailers_end_a_body_and_a_stream_that_is_cut_gets_an_error_event(picker):
    router, worker, channel = picker
    body = json.dumps({"prompt": "word " * 20_000, "stream": True}).encode()
    coders = messages.ProcessingRequest.SerializeToString, messages.ProcessingResponse.FromString
    call = channel.stream_stream(f"/{messages.PROCESSOR}/Process", *coders)()

    async def exchange(sent, answers):
        for part in sent:
            await call.write(messages.ProcessingRequest(**part))
        return [await call.read() for _ in range(answers)]

    start = {"request_headers": headers(method="POST", path="/v1/completions")}
    pick, *chunks, end = await exchange([start, {"request_body": {"body": body}}, {"request_trailers": {}}], 4)
    assert pick.dynamic_metadata["envoy.lb"]["x-gateway-destination-endpoint"] == worker.id
    assert b"".join(each.request_body.response.body_mutation.streamed_response.body for each in chunks) == body
    assert end.HasField("request_trailers")

    opening = headers(status="200")
    opening["headers"]["headers"].append({"key": "content-type", "raw_value": b"text/event-stream"})
    cut = {"body": sse({"choices": [{"text": "Half"}]}), "end_of_stream": True}
    _, last = await exchange([{"response_headers": opening}, {"response_body": cut}], 2)
    shown = last.response_body.response.body_mutation.streamed_response
    assert shown.end_of_stream and shown.body.startswith(cut["body"]) and b"worker_failed" in shown.body
    assert await call.code() == grpc.StatusCode.OK
    assert (await router.admin("/stats"))["requests"] == {"broken": 1}
