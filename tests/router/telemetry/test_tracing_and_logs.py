"""Logs, and traces against a mock collector."""

import asyncio
import json
import logging
import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from router.cli.logs import start_logging
from tests.support.processes import Router, free_port
from tests.support.stand_in import StandIn, failing, until

TRACE = "0af7651916cd43dd8448eb211c80319c"
PARENT = "b7ad6b7169203331"
CONTEXT = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}
BODY = {"model": "m", "prompt": "a secret prompt"}


@pytest.fixture
async def collector(enter, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    collector = StandIn()
    collector.spans = {}

    async def take(request):
        data = await request.read()
        assert (request.path, b"secret" in data) == ("/v1/traces", False)
        for resource in ExportTraceServiceRequest.FromString(data).resource_spans:
            for span in resource.scope_spans[0].spans:
                collector.spans[attributes(span)["warmroute.request_id"]] = span
        return web.Response()

    collector.answer = take
    return await enter(collector)


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


async def test_trace_headers_reach_the_worker_with_tracing_off(fleet):
    router, worker = await fleet()
    await router.post(BODY, headers=CONTEXT)
    assert CONTEXT.items() <= dict(worker.received[-1][0].headers).items()
    assert router.app.log.watchers == [router.app.meter.note]


async def test_spans_follow_the_callers_sampling_and_mark_failures(collector, fleet):
    router, worker = await fleet(otlp_endpoint=f"{collector.url}/v1/traces")
    await router.post(BODY, headers={"x-request-id": "unsampled", "traceparent": f"00-{TRACE}-{PARENT}-00"})
    await router.post(BODY, headers={"x-request-id": "malformed", "traceparent": "00-nonsense"})
    worker.answer = failing(500)
    await router.post(BODY, headers={"x-request-id": "failed"})
    failed = await until(lambda: collector.spans.get("failed"))
    assert collector.spans.keys() == {"malformed", "failed"}
    assert (collector.spans["malformed"].parent_span_id, collector.spans["malformed"].status.code) == (b"", 0)
    assert (failed.status.code, attributes(failed)["http.response.status_code"]) == (
        failed.status.STATUS_CODE_ERROR,
        500,
    )


async def test_a_span_has_the_http_attributes_and_its_parents_tracestate(collector, fleet):
    router, worker = await fleet(otlp_endpoint=collector.url)
    states = [("tracestate", "ot=th:8"), ("tracestate", "vendor=1")]
    await router.post(BODY, headers=[("x-request-id", "served"), ("traceparent", CONTEXT["traceparent"]), *states])
    worker.answer = failing(500)
    await router.post(BODY, headers={"x-request-id": "failed"})
    failed = attributes(await until(lambda: collector.spans.get("failed")))
    served = collector.spans["served"]
    assert (served.trace_state, "error.type" in attributes(served)) == ("ot=th:8,vendor=1", False)
    assert {"http.request.method": "POST", "url.scheme": "http", "error.type": "500"}.items() <= failed.items()


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense", "tracestate": "vendor=1"}])
async def test_without_a_clients_context_the_worker_gets_the_routers_own(collector, fleet, headers):
    router, worker = await fleet(otlp_endpoint=collector.url)
    await router.post(BODY, headers=headers | {"x-request-id": "root"})
    span = await until(lambda: collector.spans.get("root"))
    sent = worker.received[-1][0].headers
    assert sent.getall("traceparent") == [f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"]
    assert (span.parent_span_id, "tracestate" in sent) == (b"", False)


async def test_the_worker_is_told_to_sample_the_traces_that_the_router_samples(collector, fleet, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    router, worker = await fleet(otlp_endpoint=collector.url)
    for number in range(40):
        await router.post(BODY, headers={"x-request-id": str(number)})
    await router.post(BODY, headers=CONTEXT | {"x-request-id": "last"})
    await until(lambda: collector.spans.get("last"))
    sent = [request.headers for request, _ in worker.received]
    sampled = {each["x-request-id"] for each in sent if each.get("traceparent", "").endswith("-01")}
    assert sampled == collector.spans.keys() and 1 < len(sampled) < 41


@pytest.mark.parametrize(("name", "path"), [("ENDPOINT", ""), ("TRACES_ENDPOINT", "/v1/traces")])
async def test_the_standard_variable_alone_turns_tracing_on(collector, fleet, monkeypatch, name, path):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", collector.url + path)
    router, _ = await fleet()
    await router.post(BODY, headers={"x-request-id": "r"})
    await until(lambda: collector.spans.get("r"))


@pytest.mark.parametrize(
    ("name", "value", "warns"),
    [
        ("OTEL_SDK_DISABLED", "true", False),
        ("OTEL_TRACES_EXPORTER", "none", False),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", True),
    ],
)
async def test_the_standard_variables_also_keep_it_off(collector, fleet, monkeypatch, caplog, name, value, warns):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv(name, value)
    router, worker = await fleet()
    await router.post(BODY)
    assert (router.app.log.watchers, "traceparent" in worker.received[-1][0].headers) == (
        [router.app.meter.note],
        False,
    )
    assert ("gets no spans" in caplog.text) == warns


async def test_a_collector_that_is_down_fails_no_request(fleet, monkeypatch):
    monkeypatch.setattr("router.telemetry.tracing.EXPORT_TIMEOUT_S", 0.1)
    router, _ = await fleet(otlp_endpoint=f"127.0.0.1:{free_port()}")
    assert (await router.post(BODY)).status == 200


async def test_several_processes_give_one_span_and_one_json_line_for_a_request(collector, enter, start):
    worker = await enter(StandIn())
    flags = "--processes", 2, "--otlp-endpoint", collector.url, "--log-format", "json", "--log-level", "debug"
    router = await asyncio.to_thread(start(Router("--worker-urls", worker.url, *flags)).ready)
    await asyncio.to_thread(router.post, "/v1/completions", BODY, headers=CONTEXT | {"x-request-id": "r1"})
    span = await until(lambda: collector.spans.get("r1"))
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.name) == (TRACE, PARENT, "route /v1/completions")
    assert span.start_time_unix_nano < span.events[0].time_unix_nano <= span.end_time_unix_nano
    expected = {"warmroute.worker": worker.id, "warmroute.reason": "cold", "gen_ai.usage.input_tokens": 100}
    assert expected.items() <= attributes(span).items() and attributes(span)["warmroute.cost_s"] > 0
    assert worker.received[-1][0].headers["traceparent"] == CONTEXT["traceparent"]

    worker.answer = failing(500)
    await asyncio.to_thread(router.post, "/v1/completions", BODY, headers={"x-request-id": "r2"})
    root = await until(lambda: collector.spans.get("r2"))
    assert worker.received[-1][0].headers["traceparent"] == f"00-{root.trace_id.hex()}-{root.span_id.hex()}-01"
    lines = [json.loads(line) for line in router.log.splitlines()]
    [served] = [line for line in lines if line.get("request_id") == "r1"]
    assert (served["worker"], served["status"], served["prompt_tokens"]) == (worker.id, 200, 100)
    assert [line["level"] for line in lines if line.get("request_id") == "r2"] == ["warning", "debug"]
    assert "secret" not in router.log


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_name_in_a_log_stays_text(form, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    start_logging("warning", form)
    try:
        raise ValueError("why")
    except ValueError:
        logging.getLogger("warmroute.fleet").exception("worker %s is down", "w\x1b[2J\n12:00:00 INFO forged")
    sys.stderr.flush()
    text = capsys.readouterr().err
    first, *rest = text.splitlines()
    assert "\x1b" not in text and "ValueError: why" in text
    assert all(line.startswith("    ") for line in rest)
    assert json.loads(first)["level"] == "error" if form == "json" else " ERROR worker w\\x1b[2J" in first
