"""`/status`, its history, the page's delivery, and `warmroute status`."""

import asyncio
import base64
import hashlib
import json
import os
import pty
import re
import signal
import subprocess
import tomllib
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from router.admin.cache_estimate import CacheEstimate, estimate
from router.admin.history import KEPT_POINTS, SMOOTHED_STEPS, STEP_S, History
from router.admin.notices import rollout_notices
from router.admin.service import ServiceWatch
from router.cli.main import main
from router.replication.revisions import BY_OPERATOR, Entry
from router.scheduling.placer import Placer
from router.telemetry.miss_attribution import Prediction
from router.telemetry.request_log import Placement, Record, RequestLog
from tests.support.fed_stand_in import FedStandIn
from tests.support.processes import WARMROUTE
from tests.support.stand_in import live_router, open_stream, sse, until
from worker.protocol.stream_events import Usage

ROOT = Path(__file__).parents[3]
NAME = "[red]w\x1b[2J"


def log_request(log, *, cached_tokens=0, evicted_tokens=0, first_byte_s=0.1, now_s=0.0, **fields):
    placement = Placement("w", "cold", "cache_aware", True, 16, Prediction(100, 0, 0, evicted_tokens, 96), [], None)
    fields = {"streamed": True, "outcome": "served"} | fields
    record = Record("id", "/v1/completions", "m", now_s, placement=placement, first_byte_s=first_byte_s, **fields)
    log.close(record, Usage(prompt_tokens=100, cached_tokens=cached_tokens), now_s + first_byte_s + 1)


async def status(router, capsys, *flags):
    assert await asyncio.to_thread(main, ["status", "--admin-url", router.admin_url, *flags]) == 0
    return capsys.readouterr().out


def test_a_point_covers_the_recent_steps_and_a_pause_is_a_gap():
    log = RequestLog(Placer("cache_aware"))
    history = History(log, 0.0)
    for number in range(10):
        log_request(log, cached_tokens=80 if number % 2 else None, first_byte_s=float(number))
    log_request(log, cached_tokens=20, first_byte_s=99.0, streamed=False)
    for step in range(1, SMOOTHED_STEPS + 2):
        history.sample(step * STEP_S, 1000 + step)
    first, *_, last, idle = history.points
    assert (first.requests_per_s, first.hit_rate, first.ttft_p50_s, first.ttft_p90_s) == (5.5, 0.7, 5, 9)
    assert (last.requests_per_s, last.hit_rate, last.ttft_p90_s) == (0.55, 0.7, 9)
    assert (idle.requests_per_s, idle.hit_rate, idle.ttft_p50_s) == (0, None, None)
    for step in range(20, 20 + KEPT_POINTS):
        history.sample(step * STEP_S, 1000 + step)
    assert len(history.points) == KEPT_POINTS


def test_time_per_output_token_counts_only_whole_streams():
    log = RequestLog(Placer("cache_aware"))
    log_request(log, output_tokens=21)
    for fields in ({"streamed": False}, {"outcome": "cancelled"}, {"resumed": 1}, {"output_tokens": 1}):
        log_request(log, **{"output_tokens": 5} | fields)
    assert (sum(log.output_token.counts), log.output_token.total_s) == (1, pytest.approx(0.05))


async def test_a_stream_reaches_the_histograms_and_the_recent_requests(fleet):
    router, worker = await fleet()

    async def answer(request):
        response = await open_stream(request)
        await response.write(sse(*[{"choices": [{"text": "a"}]}] * 3, b"[DONE]"))
        return response

    worker.answer = answer
    reply = await router.post({"model": "m", "prompt": "one two", "stream": True})
    await until(lambda: router.app.log.outcomes)
    metrics = await router.admin("/metrics")
    for name in ("time_to_first_token", "time_per_output_token"):
        assert f'warmroute_{name}_seconds_bucket{{le="+Inf"}} 1.0' in metrics
    [request] = (await router.admin("/status"))["requests"]
    assert (request["id"], request["worker"]) == (reply.headers["x-request-id"], worker.id)
    assert (request["cached_tokens"], request["ttft_s"] > 0) == (None, True)


async def test_the_page_is_one_document_whose_policy_admits_only_itself(fleet):
    router, _ = await fleet(admin_token="secret")
    refused = await router.session.get(router.admin_url)
    allowed = await router.session.get(router.admin_url, headers={"Authorization": "Bearer secret"})
    page = await allowed.text()
    assert (refused.status, allowed.status, await refused.text()) == (401, 200, page)
    assert (await router.session.get(f"{router.admin_url}/status")).status == 401
    for tag in ("style", "script"):
        [text] = re.findall(f"<{tag}[^>]*>(.+?)</{tag}>", page, re.S)
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        assert f"{tag}-src 'sha256-{digest}';" in allowed.headers["Content-Security-Policy"]
    assert set(re.findall(r"https?://[\w.]+", page)) == {"http://www.w3.org"}  # SVG's namespace


def test_the_wheel_takes_every_file_of_the_page():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    folder = ROOT / "router/admin/page"
    shipped = {path for pattern in [*patterns["router.admin.page"], "*.py"] for path in folder.glob(pattern)}
    assert shipped == set(folder.glob("*.*"))


async def test_thrash_comes_with_the_workers_estimate_weighted_by_their_traffic(enter, renderer):
    workers = [FedStandIn() for _ in range(3)]
    for worker, (hits, misses, larger) in zip(workers, [(100, 200, 0.5), (20, 80, 0.9), (0, 0, None)], strict=True):
        stats = {"hit_tokens": hits, "miss_tokens": misses}
        stats["estimated_hit_rate"] = dict.fromkeys(("1.5x", "2x", "4x"), larger)
        worker.app.router.add_get("/cache/stats", replying(stats))
    router = await enter(live_router([await enter(worker) for worker in workers], renderer))
    await until(lambda: all(member.announcement for member in router.app.fleet.members.values()))
    assert (await router.admin("/status"))["notices"] == []
    log_request(router.app.log, evicted_tokens=64, now_s=asyncio.get_running_loop().time())

    async def estimated():
        report = await router.admin("/status")
        return report if report["cache_estimate"] else None

    [notice] = (await until(estimated))["notices"]
    assert "from 30% to 60% at 1.5x" in notice["text"]


def test_the_estimate_is_of_recent_traffic_once_that_is_a_minute_long():
    busy = [(9000, 8000, 8000, 8000, 8000)] * 12 + [(9100, 8020, 8030, 8050, 8090)]
    idle = [(500, 0, 0, 0, 0)] * 2
    assert estimate([busy, idle]) == CacheEstimate(0.2, {"1.5x": 0.3, "2x": 0.5, "4x": 0.9}, 60)
    assert estimate([busy[-2:], idle]).period_s is None


def replying(document):
    async def handler(_):
        return web.json_response(document)

    return handler


@pytest.mark.parametrize(
    ("reason", "at", "count"), [("m: a gate failed", 9, 1), ("m: a gate failed", 9e3, 0), (BY_OPERATOR, 9, 0)]
)
def test_only_a_recent_rollback_that_nobody_asked_for_needs_attention(reason, at, count):
    history = [Entry(2, "apply", 0, "rolled_back", 1, reason)]
    report = {
        "history": history,
        "file_error": None,
        "restart_needed": [],
        "state_problem": None,
        "pools": [],
        "models": [],
    }
    assert len(list(rollout_notices(report, at))) == count


async def test_status_in_a_pipe_is_plain_text_with_the_down_worker_first(enter, renderer, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    well = await enter(FedStandIn(name=NAME))
    ill = await enter(FedStandIn(name="zed"))
    router = await enter(live_router([well, ill], renderer))
    await ill.stop()
    await until(lambda: any(member.state == "down" for member in router.app.fleet.members.values()))
    reply = await router.post({"model": "m", "prompt": "one two"})
    text = await status(router, capsys)
    assert text.isascii() and "\x1b" not in text
    assert text.startswith("Serving. ") and "\nFAULT: 1 of 2 workers is down. zed failed" in text
    assert re.search(r"^WORKER .*\nzed +down .*\n(  .*\n)+\[red\]w\\x1b\[2J +ready", text, re.M)
    assert re.search(f"^{reply.headers['x-request-id']} +served .* 100 +0$", text, re.M)
    [shown] = [each for each in json.loads(await status(router, capsys, "--json"))["workers"] if each["id"] == NAME]
    assert shown in (await router.admin("/workers"))["workers"]


async def test_a_watch_redraws_a_terminal_outlasts_the_router_and_restores_the_screen(enter, renderer):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    seen = bytearray()

    def shows(text):
        try:
            seen.extend(os.read(ours, 1 << 16))
        except BlockingIOError:
            return text in seen
        return text in seen

    async with live_router([await enter(FedStandIn())], renderer) as router:
        command = [*WARMROUTE, "status", "--watch", "--interval-s", "0.05", "--admin-url", router.admin_url]
        options = {"stdin": subprocess.DEVNULL, "stdout": theirs, "env": os.environ | {"TERM": "xterm"}}
        with_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
        watch = await asyncio.create_subprocess_exec(*command, preexec_fn=with_sigint, **options)
        try:
            await until(lambda: shows(b"1 of 1 workers ready"))
            await router.post({"model": "m", "prompt": "one two"})
            await until(lambda: shows(b"1 served"))
        except AssertionError:
            watch.kill()
            raise
    try:
        await until(lambda: shows(b"cannot reach a router"))
    finally:
        watch.send_signal(signal.SIGINT)
    await until(lambda: shows(b"\x1b[?1049l"))
    assert await watch.wait() == 130
    os.close(ours)
    os.close(theirs)


async def test_requests_that_fail_behind_a_passing_health_check_come_first_with_their_cause(fleet, capsys):
    router, worker = await fleet()
    assert (await router.admin("/status"))["service"]["state"] == "idle"
    refused = await router.post({"model": "other", "prompt": "one"})
    assert "is not served here" in (await router.admin("/status"))["service"]["text"]
    [line] = (await router.admin(f"/requests/{refused.headers['x-request-id']}"))["explanation"]
    assert re.match(r"The request for other was refused with HTTP 404 after .* s: .*not served here", line)

    async def fail(_):
        return web.json_response({"error": {"message": "a secret prompt"}}, status=500)

    worker.answer = fail
    await router.post({"model": "m", "prompt": "one"})
    report = await router.admin("/status")
    assert [report["service"][each] for each in ("state", "served", "failed", "refused")] == ["failing", 0, 1, 1]
    assert (report["notices"][0]["kind"], report["notices"][0]["level"]) == ("requests", "fault")
    text = await status(router, capsys)
    assert re.match(f"Requests are failing.* The latest: {worker.id}: HTTP 500", text) and "secret" not in text


def test_the_service_is_judged_by_the_last_minute_and_a_failure_outlasts_the_traffic():
    log, ready = RequestLog(Placer("cache_aware")), [{"id": "w", "state": "ready", "in_flight": 0}]
    watch, seen = ServiceWatch(log, dict, 0), []
    for period, outcomes in enumerate([["served"] * 30 + ["failed"], ["served", "broken"], [], ["served"], []]):
        for number, outcome in enumerate(outcomes):
            log_request(log, outcome=outcome, now_s=120 * period + number)
        watch.sample(120 * period + 40)
        seen.append(watch.service(ready, [], 0).title)
    assert seen == ["Serving", "Some requests are failing", "The last request failed", "Serving", "Ready"]


async def test_a_hit_rate_is_of_the_tokens_that_were_counted(fleet, capsys):
    router, _ = await fleet()
    for cached_tokens in [None] * 9 + [80]:
        log_request(router.app.log, cached_tokens=cached_tokens)
    assert "80% of 100 counted prompt tokens since this router started" in await status(router, capsys)
