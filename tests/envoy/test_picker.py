"""A real Envoy, with the example's configuration, asks a real router which of two real workers gets each request."""

import json
import os
import signal
import subprocess
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
import yaml

from tests.support.manual import ROOT
from tests.support.mock_kubernetes import make_certificate
from tests.support.processes import Process, Router, Worker, free_port, http, wait_for
from tests.support.rollouts import write_fleet
from tests.support.traffic import words

pytestmark = pytest.mark.envoy

CHAT = "/v1/chat/completions"
KEY = {"Authorization": "Bearer key"}
# What a gateway does by itself: it offers a subset, and says where the request went.
GATEWAY = """
function envoy_on_request(handle)
  local metadata = handle:streamInfo():dynamicMetadata()
  local subset, served = handle:headers():get("subset"), handle:headers():get("served")
  if subset then metadata:set("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", {subset}) end
  if served then metadata:set("envoy.lb", "x-gateway-destination-endpoint-served", served) end
end
"""


class Envoy(Process):
    def __init__(self, folder, picker_port, plaintext=False, **modes):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        text = (ROOT / "deploy/examples/envoy.yaml").read_text()
        config = yaml.safe_load(
            text.replace("port_value: 10000", f"port_value: {port}").replace("9002}", f"{picker_port}}}")
        )
        resources = config["static_resources"]
        filters = resources["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
        processor = filters[0]["typed_config"]
        processor["processing_mode"] |= modes
        processor["metadata_options"] = {"forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]}}
        lua = {"@type": "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua"}
        filters.insert(0, {"name": "lua", "typed_config": lua | {"default_source_code": {"inline_string": GATEWAY}}})
        if plaintext:
            del resources["clusters"][1]["transport_socket"]
        (file := folder / f"envoy-{port}.json").write_text(json.dumps(config))
        super().__init__([os.environ["ENVOY"], "-c", file, "--concurrency", 1, "--disable-hot-restart", "-l", "warn"])
        wait_for(lambda: http.get(f"{self.url}/liveness"))

    def kill(self):
        """The wheel's command may start Envoy as a child."""
        subprocess.run(["pkill", "-KILL", "-P", str(self.process.pid)], check=False)
        super().kill()


@pytest.fixture(scope="module")
def workers(smollm2):
    with Worker(smollm2, "--api-key", "engines") as first, Worker(smollm2, "--api-key", "engines") as second:
        yield first.ready(), second.ready()


@pytest.fixture
def fleet(start, workers, smollm2, tmp_path):
    model = {"name": "m", "aliases": ["nickname"], "source": str(smollm2)}
    model["pools"] = [{"urls": [each.url for each in workers], "max_concurrent": 1}]
    access = {"tenants": [{"name": "a", "api_keys": ["key"], "tokens_per_minute": 1_000_000}]}
    file = write_fleet(tmp_path / "fleet.yaml", model, access=access, workers={"api_key": "engines"})
    port = free_port()
    router = start(Router("--config", file, "--picker-port", port, "--max-body-bytes", 1 << 20)).ready(2)
    router.caught_up(*workers)
    return SimpleNamespace(router=router, url=start(Envoy(tmp_path, port)).url, port=port)


def chat(seed, **fields):
    messages = [{"role": "system", "content": words(seed, 150)}, {"role": "user", "content": "Name a river."}]
    return {"model": "m", "messages": messages, "max_tokens": 4, "temperature": 0} | fields


def test_a_chat_streams_to_the_worker_that_holds_its_prefix(fleet, workers):
    client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="key", max_retries=0)
    aliases = {each["id"]: each["alias"] for each in fleet.router.workers().values()}
    for seed, holder in enumerate(workers):
        cold = http.post(fleet.url + CHAT, json=chat(seed), headers=KEY | {"subset": holder.id})
        assert cold.headers["x-warmroute-worker"] == aliases[holder.id], cold.text
        fleet.router.caught_up(*workers)
        before = holder.get("/cache/stats")["hit_tokens"]
        other = workers[1 - seed].id
        stream = client.chat.completions.create(
            **chat(seed, model="nickname"), stream=True, extra_headers={"x-gateway-destination-endpoint": other}
        )
        chunks = list(stream)
        headers = stream.response.headers
        assert (headers["x-warmroute-worker"], headers["x-warmroute-reason"]) == (aliases[holder.id], "cache_match")
        assert holder.get("/cache/stats")["hit_tokens"] - before == int(headers["x-warmroute-predicted-tokens"]) > 140
        assert (
            "".join(each.choices[0].delta.content or "" for each in chunks)
            == cold.json()["choices"][0]["message"]["content"]
        )
        assert not any(each.usage for each in chunks) and headers["x-ratelimit-limit-tokens"] == "1000000"
    [row] = wait_for(lambda: [each for each in fleet.router.get("/usage")["usage"] if each["requests"] == 4])
    assert (row["tenant"], row["output_tokens"], row["estimated"]) == ("a", 16, False)


def test_the_other_apis_stored_responses_and_large_bodies_pass(fleet):
    client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="key", max_retries=0)
    made = client.responses.create(model="m", input="Name a river.", max_output_tokens=2, user="x" * 500_000)
    assert [client.responses.retrieve(made.id).id for _ in range(3)] == [made.id] * 3
    assert [each.id for each in client.models.list()] == ["m", "nickname"]
    messages = anthropic.Anthropic(base_url=fleet.url, api_key="key", max_retries=0).messages
    with messages.stream(model="m", messages=[{"role": "user", "content": "Hello"}], max_tokens=3) as stream:
        assert stream.get_final_message().usage.output_tokens == 3


def test_the_picker_refuses_what_the_inference_port_would(fleet):
    def status(body=None, path=CHAT, **headers):
        return http.post(fleet.url + path, json=body or chat(0), headers=KEY | headers).status_code

    assert status(Authorization="Bearer wrong") == 401
    assert status(path="/reset_prefix_cache") == 404
    assert status(chat(0, model="other")) == 404
    assert status(chat(0, temperature=9)) == 400
    assert status(chat(0, user="x" * (2 << 20))) == 413
    assert status(subset="192.0.2.1:8000") == 503
    assert status(subset="127.0.0.1") == 200


def test_load_follows_the_endpoint_that_served_and_ends_when_a_client_leaves(fleet, workers):
    def in_flight():
        return [each["in_flight"] for each in fleet.router.workers().values()]

    endless = chat(5, stream=True, max_tokens=2000, ignore_eos=True)
    headers = KEY | {"subset": workers[0].id, "served": workers[1].id}
    with http.stream("POST", fleet.url + CHAT, json=endless, headers=headers) as reply:
        lines = reply.iter_lines()
        next(lines)
        assert (in_flight(), reply.headers["x-warmroute-reason"]) == ([0, 1], "gateway")
        with pytest.raises(httpx.ReadTimeout):
            http.post(fleet.url + CHAT, json=chat(6), headers=KEY | {"subset": workers[1].id}, timeout=1)
        wait_for(lambda: fleet.router.get("/stats")["requests"] == {"cancelled": 1})
        assert fleet.router.get("/stats")["queue_length"] == 0
    wait_for(lambda: in_flight() == [0, 0] and fleet.router.get("/stats")["requests"] == {"cancelled": 2})


def test_a_stream_outlasts_the_routers_signal_to_stop(fleet):
    body = chat(7, stream=True, max_tokens=20, ignore_eos=True)
    with http.stream("POST", fleet.url + CHAT, json=body, headers=KEY) as reply:
        fleet.router.signal(signal.SIGTERM)
        assert reply.read().endswith(b"data: [DONE]\n\n")
    assert fleet.router.process.wait(30) == 0


@pytest.mark.parametrize("tls", ["plaintext", "own certificate"])
def test_other_transports_work_and_a_mode_that_cannot_is_named(start, workers, tmp_path, tls):
    port, (certificate, key) = free_port(), make_certificate(tmp_path)
    flags = ["--picker-plaintext"] if tls == "plaintext" else ["--tls-cert", certificate, "--tls-key", key]
    start(Router("--worker-urls", workers[0].url.replace("127.0.0.1", "localhost"), "--picker-port", port, *flags))
    envoy = start(Envoy(tmp_path, port, tls == "plaintext"))
    headers = {"Authorization": "Bearer engines"}
    wait_for(lambda: http.post(envoy.url + CHAT, json=chat(0), headers=headers).status_code == 200)
    buffering = start(Envoy(tmp_path, port, tls == "plaintext", request_body_mode="BUFFERED"))
    assert "FULL_DUPLEX_STREAMED" in http.post(buffering.url + CHAT, json=chat(0)).text
