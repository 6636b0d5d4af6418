"""`--cors-origins`."""

import pytest
from aiohttp import web

from router.config.access import Access, TenantSpec
from router.config.reader import FleetFileError
from router.config.web_addresses import origin
from router.settings import settings_without_flags
from tests.support.stand_in import USAGE
from worker.protocol.errors import SetupError

APP, OTHER = "https://app.example.test", "https://other.example.test"
ACCESS = Access(tenants=(TenantSpec(name="a", api_keys=("key-a",)),))
ALLOWED = "Access-Control-Allow-Origin"


async def preflight(router, page, path="/v1/chat/completions"):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    return await router.session.options(router.url + path, headers={"Origin": page} | asked)


async def open_to_all(_):
    """As vLLM and SGLang are by default."""
    return web.json_response({"choices": [], "usage": USAGE}, headers={ALLOWED: "*"})


async def test_a_listed_origins_preflight_needs_no_key_and_reaches_no_worker(fleet):
    router, worker = await fleet(access=ACCESS, cors_origins=(APP,))
    for path in ("/v1/chat/completions", "/v1/models"):
        reply = await preflight(router, APP, path)
        allowed = [reply.headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Methods", "Headers")]
        assert (reply.status, allowed) == (204, [APP, "POST", "authorization,x-stainless-os"])
    refused = await preflight(router, OTHER)
    assert (refused.status, ALLOWED in refused.headers, worker.received) == (403, False, [])
    assert (await router.session.options(f"{router.url}/v1/completions", headers={"Origin": APP})).status == 401


async def test_only_a_listed_origin_can_read_replies_and_refusals(fleet):
    router, worker = await fleet(access=ACCESS, cors_origins=(APP,))
    worker.answer = open_to_all
    for page, allowed in ((APP, [APP]), (OTHER, [])):
        served = await router.post({"prompt": "a"}, headers={"Origin": page, "x-api-key": "key-a"})
        refused = await router.post({"prompt": "a"}, headers={"Origin": page})
        seen = [(each.status, each.headers.getall(ALLOWED, []), each.headers["Vary"]) for each in (served, refused)]
        assert seen == [(200, allowed, "Origin"), (401, allowed, "Origin")]
        assert ("x-request-id" in served.headers.get("Access-Control-Expose-Headers", "")) == bool(allowed)


async def test_a_star_lets_every_origin_call_but_without_cookies(fleet):
    router, _ = await fleet(cors_origins=(APP, "*"))
    replies = [(await preflight(router, page)).headers for page in (APP, OTHER)]
    seen = [(each[ALLOWED], each.get("Access-Control-Allow-Credentials")) for each in replies]
    assert seen == [(APP, "true"), ("*", None)]


async def test_without_origins_a_router_with_keys_names_the_flag_and_an_open_one_asks_the_engine(fleet):
    router, _ = await fleet(access=ACCESS)
    reply = await preflight(router, APP)
    assert (reply.status, "--cors-origins" in await reply.text(), ALLOWED in reply.headers) == (401, True, False)
    router, worker = await fleet()
    worker.answer = open_to_all
    assert (await preflight(router, APP)).headers[ALLOWED] == "*"


def test_an_origin_is_spelled_as_browsers_do_in_a_flag_and_in_the_file(tmp_path):
    path = tmp_path / "fleet.yaml"
    text = "version: 1\nmodels: [{name: m, pools: [{urls: ['http://127.0.0.1:1']}]}]\nlisten: {cors_origins: [%s]}"
    path.write_text(text % "'HTTPS://App.example.test:443/', 'http://[::1]:3000'")
    assert settings_without_flags({}, path)[0].cors_origins == (APP, "http://[::1]:3000")
    assert settings_without_flags({"cors_origins": [f"{APP}/"]}, path)[0].cors_origins == (APP,)
    path.write_text(text % "app.example.test")
    with pytest.raises(FleetFileError, match="must be an origin"):
        settings_without_flags({}, path)
    for wrong in (f"{APP}/chat", "https://*.example.test", "null", ""):
        with pytest.raises(SetupError, match="must be an origin"):
            origin(wrong)
