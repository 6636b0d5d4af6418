"""A real worker's key and admin token: under TLS, behind a router, and in files that change."""

import os
import ssl
from itertools import islice

import httpx
import openai
import pytest

from tests.support.mock_kubernetes import make_certificate
from tests.support.processes import Router, Worker, http, run_cli, wait_for
from tests.support.traffic import cached, tokens
from worker.protocol.redis_layout import FleetKeys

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
    # The router salts each tenant's prompts, so the direct request above has cached nothing for this one.
    assert cached(router.post("/v1/completions", body, headers={"x-api-key": "client"})) == 0
    assert cached(router.post("/v1/completions", body, headers={"x-api-key": "client"})) == 32
    assert f"at {url}" in worker.log and KEY not in worker.log + https.get("/metrics").text


def test_secrets_in_files_are_rotated_and_revoked_and_the_feed_goes_to_its_fleet(start, tiny_model, tmp_path, redis):
    mounted = tmp_path / "..data"

    def mount(version, **files):
        """As a kubelet does: it fills a new folder, and swaps one link."""
        (tmp_path / version).mkdir()
        for name, text in files.items():
            (tmp_path / version / name).write_text(text)
        (tmp_path / "draft").symlink_to(version)
        (tmp_path / "draft").replace(mounted)

    def admits(key, token):
        """Whether each opens its routes."""
        models = http.get(f"{worker.url}/v1/models", headers={"x-api-key": key})
        stats = http.get(f"{worker.url}/cache/stats", headers={"Authorization": f"Bearer {token}"} if token else {})
        return [{200: True, 401: False}[reply.status_code] for reply in (models, stats)]

    mount("first", key="k1\n", token="\ufefft1\r\n")
    flags = ["--api-key-file", mounted / "key", "--admin-token-file", mounted / "token"]
    worker = start(Worker(tiny_model, *flags, "--redis-url", redis.url, "--fleet", "blue")).ready()
    wait_for(lambda: redis.client.scard(FleetKeys("blue").feeds))
    assert all(key.startswith(b"warmroute:v1:fleet:blue:") for key in redis.client.scan_iter())
    assert (admits("k1", "t1"), admits("t1", "k1")) == ([True, True], [False, False])

    with http.stream("GET", f"{worker.url}/cache/events", headers={"Authorization": "Bearer t1"}) as feed:
        mount("second", key="k2", token="t2")
        assert len(list(islice(feed.iter_lines(), 30))) < 30
    wait_for(lambda: admits("k2", "t2") == [True, True])
    assert admits("k1", "t1") == [False, False]

    mount("third", key="")
    wait_for(lambda: admits("k2", "t2") == [False, False])
    assert admits("", "") == admits("None", "None") == [False, False]
    mount("fourth", key="k4", token="t4")
    wait_for(lambda: admits("k4", "t4") == [True, True])


@pytest.mark.parametrize(
    ("words", "variables", "named"),
    [
        (["worker", "--api-key", ""], {}, "--api-key"),
        (["worker", "--api-key", "$KEY"], {}, "not filled in"),
        (["worker"], {"WARMROUTE_API_KEY": ""}, "WARMROUTE_API_KEY is set but empty"),
        (["worker"], {"WARMROUTE_API_KEY_FILE": ""}, "WARMROUTE_API_KEY_FILE is set but empty"),
        (["worker", "--api-key-file", "empty"], {}, "--api-key-file: empty is empty"),
        (["worker", "--admin-token-file", "absent"], {}, "--admin-token-file: absent is not a file"),
        (["worker", "--api-key-file", "empty"], {"WARMROUTE_API_KEY": "k"}, "keep one"),
        (["worker", "--tls-key", "key"], {}, "--tls-cert"),
        (["sidecar"], {"WARMROUTE_ADMIN_TOKEN": ""}, "WARMROUTE_ADMIN_TOKEN is set but empty"),
        (["sidecar", "--admin-token", "$(TOKEN)"], {}, "not filled in"),
        (["sidecar", "--admin-token-file", "empty"], {}, "--admin-token-file: empty is empty"),
    ],
)
def test_bad_access_flags_are_named(tmp_path, words, variables, named):
    (tmp_path / "empty").write_text("\n")
    result = run_cli(*words, env=os.environ | variables, cwd=tmp_path)
    assert result.returncode == 2 and named in result.stderr
