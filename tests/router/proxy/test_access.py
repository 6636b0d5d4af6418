"""Keys, tenants, isolation, TLS and the admin port's guards."""

import asyncio
import json
import ssl

import aiohttp
import pytest
from aiohttp import web

from router.config.access import Access, TenantSpec
from router.scheduling.queue import QueueLimits
from tests.support.fed_stand_in import FedStandIn, hold_streams
from tests.support.mock_kubernetes import make_certificate
from tests.support.processes import Router, http, run_cli, wait_for
from tests.support.stand_in import StandIn, live_router, until
from tests.support.traffic import tokens, words
from worker.net.tls import server_context

BODY = {"model": "m", "prompt": words(1, 100)}
TENANTS = (
    TenantSpec("x", api_keys=("key-of-x",), pinning_keys=("pin-of-x",)),
    TenantSpec("y", api_keys=("key-of-y",)),
)


def key(text):
    return {"Authorization": f"Bearer {text}"}


X, Y = key("key-of-x"), key("key-of-y")


def last_body(*workers):
    """Of a tenant, and not of the router's check of the salt."""
    [body] = [body for worker in workers for _, body in worker.received if b'"tenant:' in body]
    for worker in workers:
        worker.received.clear()
    return json.loads(body)


async def test_only_a_valid_key_gets_in_and_the_worker_gets_its_own(fleet):
    router, worker = await fleet(access=Access(TENANTS), worker_api_key="inner")
    for headers in ({}, key("key-of-"), key("inner"), {"Authorization": "key-of-x"}, key("ké")):
        assert (await router.post(BODY, headers=headers)).status == 401
    assert [(await router.session.get(router.url + path)).status for path in ("/v1/models", "/health")] == [401, 200]
    for headers in (X, {"x-api-key": "key-of-y"}):
        assert (await router.post(BODY, headers=headers)).status == 200
    seen = [
        (request.headers.getall("Authorization"), request.headers.get("x-api-key")) for request, _ in worker.received
    ]
    assert len(seen) >= 2 and all(each == (["Bearer inner"], None) for each in seen)


async def test_a_tenant_cannot_hit_anothers_prefix_even_with_its_salt(fleet):
    router, *workers = await fleet(2, access=Access(TENANTS))

    async def send(body, headers):
        reply = await router.post(body, headers=headers)
        return int(reply.headers["x-warmroute-predicted-tokens"]) > 0, last_body(*workers)["cache_salt"]

    assert [await send(BODY, X) for _ in range(2)] == [(False, "tenant:x:"), (True, "tenant:x:")]
    hit, salt = await send(BODY | {"cache_salt": "tenant:x:"}, Y)
    assert (hit, salt.startswith("tenant:y:")) == (False, True)
    assert await send(BODY, Y) == (False, "tenant:y:")
    twice = b'{"prompt": "a", "cache_salt": "tenant:x:", "cache_s\\u0061lt": ""}'
    assert (await router.post(twice, headers=Y)).status == 400


@pytest.mark.parametrize("path", ["/v1/completions/", "/v1/embeddings"])
@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded"])
async def test_no_route_or_label_gets_round_the_salt_or_the_right_to_pin(fleet, path, kind):
    router, worker = await fleet(access=Access(TENANTS))
    await router.post(BODY | {"cache_salt": "tenant:x:"}, path, headers=Y | {"Content-Type": kind})
    assert last_body(worker)["cache_salt"].startswith("tenant:y:")
    assert (await router.post(BODY | {"pin_prefix": 16}, path, headers=Y | {"Content-Type": kind})).status == 403
    for label in ("multipart/form-data", 'multipart/form-data; boundary="{"'):
        assert (await router.post(BODY, path, headers=Y | {"Content-Type": label})).status == 400


async def test_sessions_and_stored_responses_belong_to_their_tenant(fleet):
    router, worker = await fleet(access=Access(TENANTS))
    replies = [await router.post(BODY, headers=headers | {"x-session-id": "s"}) for headers in (X, Y, X)]
    assert [reply.headers["x-warmroute-reason"] for reply in replies] == ["cold", "cold", "session"]

    async def respond(_):
        return web.json_response({"id": "resp_1", "usage": {"input_tokens": 1}})

    worker.answer = respond
    await router.post({"input": "a"}, "/v1/responses", headers=X)
    for headers, status in ((X, 200), (Y, 404)):
        body = {"input": "b", "previous_response_id": "resp_1"}
        assert (await router.post(body, "/v1/responses", headers=headers)).status == status
        assert (await router.session.get(f"{router.url}/v1/responses/resp_1", headers=headers)).status == status


async def test_pinning_is_a_right_of_a_key(fleet):
    router, _ = await fleet(access=Access(TENANTS))
    pinning = BODY | {"pin_prefix": True}
    assert [(await router.post(pinning, headers=each)).status for each in (X, key("pin-of-x"))] == [403, 200]


async def test_only_a_gateway_may_name_the_tenant(fleet):
    gateway = TenantSpec("front", api_keys=("key-of-front",), gateway=True)
    router, worker = await fleet(access=Access((*TENANTS, gateway), "X-Tenant"))
    salts = []
    for headers in (
        key("key-of-front") | {"x-tenant": "x"},
        Y | {"x-tenant": "x"},
        key("key-of-front") | {"x-tenant": "x:"},
    ):
        await router.post(BODY, headers=headers)
        salts.append(last_body(worker)["cache_salt"])
    assert salts[:2] == ["tenant:x:", "tenant:y:"] and salts[2].startswith("tenant:~")
    for headers in (key("key-of-front"), {"x-tenant": "x"}):
        assert (await router.post(BODY, headers=headers)).status == 401


async def test_each_tenant_has_its_own_rate_and_concurrency(fleet):
    tenants = (TenantSpec("*", requests_per_s=0.01, burst=2), TenantSpec("solo", max_concurrent=1))
    router, worker = await fleet(access=Access(tenants, "t", isolate=False))
    replies = [await router.post(BODY, headers={"t": name}) for name in "aaab"]
    assert ([reply.status for reply in replies], replies[2].headers["Retry-After"]) == ([200, 200, 429, 200], "100")
    gate = hold_streams(worker)
    running = asyncio.create_task(router.post(BODY, headers={"t": "solo"}))
    await until(lambda: worker.open_requests)
    assert (await router.post(BODY, headers={"t": "solo"})).status == 429
    gate.set()
    assert [(await running).status, (await router.post(BODY, headers={"t": "solo"})).status] == [200, 200]


async def test_a_flooding_tenant_neither_fills_the_queue_nor_keeps_its_front(enter, renderer):
    worker = await enter(FedStandIn(capacity_tokens=2048))
    gate = hold_streams(worker)
    router = await enter(
        live_router([worker], renderer, access=Access(header="t", isolate=False), queue=QueueLimits(size=6))
    )
    calls = []
    for number, tenant in enumerate("aaaaaaaab"):
        body = {"prompt": tokens(number, 800), "stream": True}
        calls.append(asyncio.create_task(router.post(body, headers={"t": tenant})))
        await until(lambda: len(router.app.log.recent) == len(calls))
    await until(calls[7].done)
    gate.set()
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200] * 7 + [429, 200]
    assert "b" in [request.headers["t"] for request, _ in worker.received][2:4]


async def test_tls_on_both_sides(enter, renderer, tmp_path):
    cert, private_key = map(str, make_certificate(tmp_path))
    worker = await enter(StandIn(tls=server_context(cert, private_key)))
    router = await enter(live_router([worker], renderer, tls_cert=cert, tls_key=private_key, worker_ca=cert))
    assert (await router.post(BODY, ssl=ssl.create_default_context(cafile=cert))).status == 200
    with pytest.raises(aiohttp.ClientSSLError):
        await router.post(BODY)
    wary = await enter(live_router([worker], renderer))
    assert (await wary.post(BODY)).status == 503
    assert "certificate" in (await wary.admin("/workers"))["workers"][0]["problems"][0]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "rebound.example:1"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "http://page.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
async def test_a_web_page_cannot_drive_a_loopback_admin_port(fleet, headers, status):
    router, _ = await fleet()
    for path in ("/workers", "/metrics"):
        assert (await router.session.get(router.admin_url + path, headers=headers)).status == status


def test_no_secret_is_shown_anywhere(start, tmp_path):
    flags = "--api-keys", "a:SECRET1", "--admin-token", "SECRET2", "--worker-api-key", "SECRET3", "--log-level", "debug"
    flags += "--redis-url", f"unix://user:SECRET4@{tmp_path}/none.sock?password=SECRET5"
    router = start(Router(*flags))
    wait_for(lambda: http.get(f"{router.url}/liveness"))
    shown = [router.post("/v1/completions", BODY, headers=key(each)).text for each in ("SECRET1", "SECRET6")]
    for path in ("/metrics", "/workers", "/stats", "/rollout", "/pins", "/health"):
        shown.append(http.get(router.admin_url + path, headers=key("SECRET2")).text)
    assert "no_worker" in shown[0] and "Redis" in router.log and "SECRET" not in "".join([*shown, router.log])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--isolate-tenants"], "--api-keys or --tenant-header"),
        (["--api-keys", "a:SECRET", "b:SECRET"], "also another tenant's"),
        (["--tls-cert", "missing.pem"], "cannot read --tls-cert"),
        (["--worker-ca", __file__], "no PEM certificate"),
    ],
)
def test_a_wrong_access_setting_is_named(flags, words):
    result = run_cli("router", "--worker-urls", "http://127.0.0.1:1", "--port", 0, "--admin-port", 0, *flags)
    assert (result.returncode, words in result.stderr, "SECRET" in result.stderr) == (2, True, False)
