"""A real worker with a key, under TLS, behind a router."""

import ssl

import httpx
import openai
import pytest

from tests.support.mock_kubernetes import make_certificate
from tests.support.processes import Router, Worker, run_cli, wait_for
from tests.support.traffic import cached, tokens

KEY = "sk-worker-key"


def test_only_the_key_opens_the_inference_routes(start, tiny_model, tmp_path):
    certificate, private_key = make_certificate(tmp_path)
    worker = start(Worker(tiny_model, "--api-key", KEY, "--tls-cert", certificate, "--tls-key", private_key))
    url, trust = f"https://{worker.id}", ssl.create_default_context(cafile=certificate)
    https = start(httpx.Client(base_url=url, verify=trust, trust_env=False))
    wait_for(lambda: https.get("/health").status_code == 200, 120)
    with pytest.raises(httpx.TransportError):
        worker.get("/health")

    for headers in ({}, {"Authorization": f"Bearer {KEY[:-1]}"}, {"Authorization": KEY}, {"x-api-key": b"\xff"}):
        replies = [
            https.post(path, headers=headers) for path in ("/v1/completions", "/v1/chat/completions", "/tokenize")
        ]
        assert [reply.status_code for reply in (*replies, https.get("/v1/models", headers=headers))] == [401] * 4
    assert https.get("/v1/models", headers={"x-api-key": KEY}).status_code == 200
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=openai.DefaultHttpxClient(verify=trust))
    assert client.completions.create(model="m", prompt=tokens(1, 40), max_tokens=2).usage.completion_tokens == 2

    flags = ["--worker-urls", url, "--worker-ca", certificate, "--worker-api-key", KEY, "--api-keys", "client"]
    router = start(Router(*flags, "--model", tiny_model)).ready()
    body = {"model": "m", "prompt": tokens(1, 40), "max_tokens": 1}
    assert cached(router.post("/v1/completions", body, headers={"x-api-key": "client"})) == 32
    assert f"at {url}" in worker.log and KEY not in worker.log + https.get("/metrics").text


@pytest.mark.parametrize(("flags", "named"), [(["--api-key", ""], "--api-key"), (["--tls-key", "key"], "--tls-cert")])
def test_bad_access_flags_are_named(flags, named):
    result = run_cli("worker", *flags)
    assert result.returncode == 2 and named in result.stderr
