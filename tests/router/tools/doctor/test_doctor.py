"""`warmroute doctor` on real routers and sidecars, in front of stand-in engines and our own worker."""

import asyncio
import contextlib
import json
import shutil

import pytest
from aiohttp import web

from router.cli.main import main
from tests.support.processes import Router, Worker, free_port, wait_for
from tests.support.rollouts import model, pool, write_fleet
from tests.support.stand_in import StandIn, live_router
from tests.support.zmq_engine import Sidecar, ZmqEngine


class FaultyEngine(ZmqEngine):
    fault = None

    def tokenize(self, body):
        tokens = super().tokenize(body)
        if self.fault == "tokenizer":
            return [token + 1 for token in tokens]
        return [1, *tokens] if self.fault == "template" and "messages" in body else tokens

    def prefill(self, *args):
        cached_tokens = super().prefill(*args)
        return {"no cache": 0, "no counts": None, "larger blocks": cached_tokens // 2}.get(self.fault, cached_tokens)

    def publish(self, events, rank=0):
        if self.fault != "no events":
            super().publish(events, rank)

    def _generate(self, request, body):
        if self.fault == "key" and request.headers.get("Authorization") != "Bearer key":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return super()._generate(request, body | {"stream_options": None} if self.fault == "no usage" else body)


@pytest.fixture
def doctor(capsys):
    """The exit status, and the checks by worker and name."""

    def run(router, *flags):
        status = main(["doctor", "--admin-url", router.admin_url, "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        assert all(check["remedy"] for check in report["checks"] if check["status"] in ("fault", "warning"))
        return status, {(check["worker"], check["check"]): check for check in report["checks"]}

    return run


def having(status, checks):
    return {key for key, check in checks.items() if check["status"] == status}


@pytest.fixture(scope="module")
def stock(smollm2):
    """A vLLM with two ranks, and an SGLang with one-token pages."""
    with contextlib.ExitStack() as stack:
        engines = [FaultyEngine("vllm", ranks=2, model=smollm2), FaultyEngine("sglang", block_size=1, model=smollm2)]
        sidecars = [stack.enter_context(Sidecar(stack.enter_context(engine))) for engine in engines]
        urls = [sidecar.url for sidecar in sidecars]
        router = stack.enter_context(
            Router("--model", smollm2, "--tokenizer", "local", "--stream-usage", "--worker-urls", *urls)
        )
        for sidecar in sidecars:
            sidecar.ready()
        yield router.ready(workers=3), *engines


@pytest.fixture
def fleet(stock):
    yield stock
    for engine in stock[1:]:
        engine.fault = None
        engine.missing = set()
        engine.reset()  # or blocks whose events were lost could leave a later test's index partial


def test_a_sound_fleet_passes_and_each_rank_is_probed(fleet, doctor):
    router, vllm, sglang = fleet
    vllm.received.clear()
    status, checks = doctor(router)
    assert (status, having("ok", checks)) == (0, set(checks))
    assert {worker for worker, name in checks if name == "probe"} == {f"{vllm.id}/0", f"{vllm.id}/1", sglang.id}
    probes = [(body["prompt"], rank) for _, body, rank in vllm.received if body["prompt"] != "Hello"]
    assert (len(probes), sorted(rank for _, rank in set(probes))) == (4, [0, 1])


@pytest.mark.parametrize(
    ("fault", "check", "on_vllm", "on_sglang"),
    [
        ("tokenizer", "tokenizer", "--revision", "--revision"),
        ("template", "template", "--chat-template", "--chat-template"),
        ("no cache", "probe", "--enable-prefix-caching", "--disable-radix-cache"),
        ("no counts", "counts", "--enable-prompt-tokens-details", "--enable-cache-report"),
        ("no events", "probe", '{"enable_kv_cache_events":true', '{"publisher":"zmq"'),
        ("larger blocks", "probe", "--block-size", "--page-size"),
        ("no usage", "streams", "include_usage", "include_usage"),
    ],
)
def test_a_fault_is_named_with_that_engines_remedy(fleet, doctor, fault, check, on_vllm, on_sglang):
    router, vllm, sglang = fleet
    vllm.fault = sglang.fault = fault
    status, checks = doctor(router, "--timeout-s", "2")
    assert (status, having("fault", checks)) == (1, {(worker, check) for worker in router.workers()})
    assert on_vllm in checks[f"{vllm.id}/1", check]["remedy"]
    assert on_sglang in checks[sglang.id, check]["remedy"]


def test_an_engine_without_tokenize_is_still_probed(fleet, doctor):
    router, _, sglang = fleet
    sglang.missing = {"/tokenize"}
    status, checks = doctor(router)
    assert (status, having("warning", checks)) == (0, {(sglang.id, "tokenizer")})
    assert checks[sglang.id, "probe"]["status"] == "ok"


def test_the_workers_key_is_asked_for_and_used(fleet, doctor):
    router, vllm, sglang = fleet
    vllm.fault = sglang.fault = "key"
    status, checks = doctor(router)
    assert (status, "--api-key" in checks[sglang.id, "probe"]["remedy"]) == (1, True)
    assert doctor(router, "--api-key", "key")[0] == 0


def test_the_text_has_a_line_for_each_check(fleet, capsys):
    router = fleet[0]
    assert main(["doctor", "--admin-url", router.admin_url, "--url", f"127.0.0.1:{free_port()}"]) == 1
    *lines, route, summary = capsys.readouterr().out.splitlines()
    assert all(line.startswith("ok ") for line in lines)
    assert route.startswith("FAULT   route")
    assert route.endswith("Remedy: give the doctor the router's inference port as --url")
    assert summary == f"Checks: {len(lines) + 1}. Faults: 1. Warnings: 0."


def test_a_wrong_flag_is_one_line_and_status_2(fleet, capsys):
    router = fleet[0]
    for flags, complaint in [
        (["--admin-url", f"127.0.0.1:{free_port()}"], "cannot reach a router"),
        (["--admin-url", router.url], "not a router's admin port"),
        (["--admin-url", router.admin_url, "--model", "other"], "set --model to one of m"),
    ]:
        assert main(["doctor", *flags]) == 2
        assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("keys", [["a:key"], ["a:key", "b:other"]])
def test_a_fleet_with_tenants_passes(doctor, start, smollm2, keys):
    sidecar = start(Sidecar(start(ZmqEngine(model=smollm2)))).ready()
    router = start(Router("--worker-urls", sidecar.url, "--model", smollm2, "--api-keys", *keys)).ready()
    status, checks = doctor(router, "--tenant-key", "key")
    assert (status, having("fault", checks)) == (0, set())
    assert len([key for key in having("ok", checks) if key[1] == "probe"]) == 1


def test_a_wrong_name_in_the_fleet_file_and_a_refused_edit_are_named(doctor, start, tmp_path):
    engine = start(ZmqEngine())
    write_fleet(file := tmp_path / "fleet.yaml", model(pool("blue", engine), name="chat"))
    router = start(Router("--config", file))
    wait_for(lambda: router.workers()[engine.id]["state"] == "ready")
    _, checks = doctor(router)
    assert having("fault", checks) == {(engine.id, "health")}
    assert "--served-model-name chat" in checks[engine.id, "health"]["remedy"]
    write_fleet(file, model(pool("blue", engine), name="${UNSET_IN_TESTS}"))
    wait_for(lambda: router.get("/rollout")["file_error"])
    assert "UNSET_IN_TESTS is not set" in doctor(router)[1][None, "file"]["detail"]


def test_streams_without_usage_are_a_fault_once_they_have_cost_counts(fleet, doctor, start, smollm2):
    sglang = fleet[2]
    feed_url = fleet[0].workers()[sglang.id]["feed_url"]
    router = start(Router("--model", smollm2, "--worker-urls", feed_url, "--no-stream-usage")).ready()
    status, checks = doctor(router)
    assert (status, having("warning", checks)) == (0, {(sglang.id, "streams")})
    router.record(router.complete("Some words", stream=True))
    status, checks = doctor(router)
    assert (status, having("fault", checks)) == (1, {(sglang.id, "streams")})
    assert "--stream-usage" in checks[sglang.id, "streams"]["remedy"]


def test_our_own_workers_pass_and_one_with_another_template_is_asked_and_redis_is_checked(
    tiny_model, tmp_path, start, redis, doctor
):
    other_model = shutil.copytree(tiny_model, tmp_path / "other")
    (other_model / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    sound, other = (start(Worker(model, "--redis-url", redis.url)) for model in (tiny_model, other_model))
    router = start(Router("--model", tiny_model, "--redis-url", redis.url))
    for worker in (sound, other):
        worker.ready()
    router.ready(workers=2).caught_up(sound, other)
    status, checks = doctor(router)
    assert (status, having("warning", checks), checks[other.id, "probe"]["status"]) == (
        0,
        {(other.id, "template")},
        "ok",
    )
    assert "--chat-template" in checks[other.id, "template"]["remedy"]
    assert {checks[other.id, "tokenizer"]["status"], checks[sound.id, "probe"]["status"]} == {"ok"}
    redis.kill()
    other.kill()
    wait_for(lambda: router.get("/health")["redis"] == "down" and router.workers()[other.id]["state"] == "down")
    wait_for(lambda: router.workers()[sound.id]["feed"] == "http")
    assert having("fault", doctor(router)[1]) == {(None, "redis"), (other.id, "health")}


async def test_a_plain_server_is_told_how_to_get_a_feed_and_the_admin_token_is_used(renderer, doctor):
    async with StandIn() as plain, live_router([plain], renderer, admin_token="secret") as router:
        await router.post({"prompt": "Waits until the worker is ready"})
        status, checks = await asyncio.to_thread(doctor, router, "--admin-token", "secret")
    remedy = checks[plain.id, "feed"]["remedy"]
    assert (status, checks[plain.id, "feed"]["status"]) == (0, "warning")
    assert all(words in remedy for words in ("vLLM with --kv-events-config", "SGLang with", "warmroute sidecar"))


async def test_llama_cpp_gets_warnings_and_no_fault(renderer, doctor):
    """Its /tokenize reads `content`, and has no tokens for a `prompt`."""

    async def tokenize(_):
        return web.json_response({"tokens": []})

    server = StandIn(owner="llamacpp")
    server.app.add_routes([web.post("/tokenize", tokenize)])
    async with server, live_router([server], renderer) as router:
        status, checks = await asyncio.to_thread(doctor, router)
    assert (status, having("fault", checks)) == (0, set())
    assert {(server.id, "feed"), (server.id, "tokenizer")} <= having("warning", checks)


async def test_a_router_without_workers_is_a_fault(renderer, redis, doctor):
    async with live_router([], renderer, redis_url=redis.url) as router:
        status, checks = await asyncio.to_thread(doctor, router)
    assert (status, having("fault", checks)) == (1, {(None, "workers")})
