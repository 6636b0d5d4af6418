"""The status page in headless Chromium, against live fleets."""

import contextlib
import json
import os
import re
import shlex
import subprocess

import pytest

from tests.support.processes import Router, free_port, http, wait_for
from tests.support.quick_engine import QuickEngines
from tests.support.traffic import words
from tests.support.watched_fleet import WatchedFleet
from tests.support.zmq_engine import ZmqEngine
from worker.net.http import allow_many_sockets

pytestmark = pytest.mark.browser

MARKUP = "<b>bold</b><img/src=x>"


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        folder = tmp_path_factory.mktemp("page")
        yield WatchedFleet(stack.enter_context, folder, tiny_model, ("first", MARKUP), f"pin{MARKUP}").ready()


def sees(page, selector, text):
    found = page.locator(selector).filter(has_text=text).first
    found.wait_for()
    return found.inner_text()


def tab_to(page, selector):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.locator(f"{selector}:focus").count():
            return
    pytest.fail(f"the keyboard never reaches {selector}")


def test_a_busy_fleet_shows_its_true_figures_and_keeps_them_live(fleet, visit):
    page = visit(fleet.router)
    sees(page, "#health", re.compile("^(Ready|Serving)$"))
    sees(page, "#pins", "2 of 2 workers")
    idle = r"ready\s+m\s+blue\s+0\s+\d+%\s+1K tokens\s+exact"
    wait_for(lambda: re.search(idle, sees(page, "#workers tr", "first")))
    sees(page, "#rollout", "Revision 1")
    last = [fleet.chat(number % 3) for number in range(9)][-1]
    stats = fleet.router.get("/stats")
    assert "cache match" in sees(page, "#requests tbody tr:first-child", re.compile(f"{last['id']}served"))
    sees(page, ".figure", f"Hit rate since start{int(100 * stats['hit_rate'] + 0.5)}%")
    assert sees(page, ".cause", "partial block").split()[-1] == str(stats["missed_tokens"]["partial_block"])
    for chart, curves in (("#hit-chart", 1), ("#ttft-chart", 2)):
        wait_for(lambda: page.locator(f"{chart} .curve").count() >= curves)  # noqa: B023


def test_the_keyboard_opens_a_request_and_keeps_its_place(fleet, visit):
    record = [fleet.chat("keyboard") for _ in range(2)][-1]
    page = visit(fleet.router)
    sees(page, "#requests", record["id"])
    tab_to(page, "#requests button")
    fleet.chat("later")
    sees(page, "#held", "Held")
    page.keyboard.press("Enter")
    text = sees(page, "dialog", f"Request {record['id']}")
    assert f"{record['cached_tokens']} tokens were served from the cache" in text
    assert record["chosen"] in sees(page, "dialog tr.chosen", "chosen")
    assert page.locator("dialog tbody tr").count() == 2
    page.keyboard.press("Escape")
    later = fleet.chat("after the dialog")
    sees(page, "#requests tbody tr:first-child", later["id"])
    assert page.locator(":focus").inner_text() == record["id"]


def test_a_pasted_request_is_explained_and_not_sent(fleet, visit):
    home, page = fleet.chat("paste")["chosen"], visit(fleet.router)
    before = fleet.router.get("/stats")["requests"]
    body = json.dumps({"messages": [{"role": "user", "content": words("paste", 80)}], "user": "it's"})
    curl = f'curl {fleet.router.url}/v1/chat/completions -H "Authorization: Bearer ${{KEY}}" \\\n  -d'
    pasted = [
        words("paste", 80),
        body,
        shlex.quote(body),
        f"$ {curl} {shlex.quote(body)}",
        f"{curl} {json.dumps(body)}",
    ]
    for text in (*pasted, json.dumps(json.loads(body)["messages"])):
        page.get_by_label("Where would it go?").fill(text)
        page.keyboard.press("Control+Enter")
        sees(page, "dialog", f"would go to {home}: it holds the longest cached prefix")
        page.get_by_role("button", name="Close").click()
    for text, selector, shown in [
        ("[urgent] help", "dialog", "as a user's message"),
        (words("long", 1500), "dialog", "No worker can hold it"),
        ('{"messages": ', "#try-error", "not valid JSON"),
        ('{"message": []}', "#try-error", "did you mean `messages`"),
        (body[1:], "#try-error", "not valid JSON"),
        (f"{curl} @body.json", "#try-error", "has no body"),
    ]:
        page.get_by_label("Where would it go?").fill(text)
        page.get_by_role("button", name="Explain").click()
        sees(page, selector, shown)
        page.keyboard.press("Escape")
    assert fleet.router.get("/stats")["requests"] == before


def test_names_stay_text(fleet, visit):
    name = f"{MARKUP}?#%2F"
    reply = fleet.router.post("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, headers={"x-request-id": name})
    assert reply.status_code == 200
    page = visit(fleet.router)
    for part in ("#workers", "#pins"):
        sees(page, part, MARKUP)
    page.get_by_role("button", name=name).click()
    assert "went to" in sees(page, "dialog", f"Request {name}")
    assert page.locator("img, b:text-is('bold')").count() == 0


def test_the_policy_admits_no_other_script(fleet, visit):
    page = visit(fleet.router)
    sees(page, "#health", re.compile("^(Ready|Serving)$"))
    with pytest.raises(Exception, match="Trusted"):
        page.evaluate("document.body.innerHTML = '<i></i>'")
    policy = http.get(fleet.router.admin_url).headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    page.faults.clear()


@pytest.mark.parametrize(("scheme", "other"), [("light", "Dark"), ("dark", "Light")])
def test_the_theme_follows_the_system_until_one_is_chosen(fleet, visit, scheme, other):
    def is_dark():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    page = visit(fleet.router, color_scheme=scheme)
    assert is_dark() == (scheme == "dark")
    page.get_by_role("button", name=other).click()
    page.reload()
    assert is_dark() == (other == "Dark")


CUT_OFF = "[...document.querySelectorAll('html, .scroll')].filter((box) => box.scrollWidth > box.clientWidth).length"


@pytest.mark.parametrize("width", [340, 390, 800, 1200, 1280])
def test_every_column_and_the_address_show_at_any_width(fleet, visit, width):
    record = fleet.chat("narrow")
    refused = fleet.router.post("/v1/completions", {"model": "a-model-that-nobody-serves/" * 3, "prompt": "Hi"})
    page = visit(fleet.router, viewport={"width": width, "height": 700})
    sees(page, "#requests", "is not served here")
    sees(page, "#usage", "m")
    assert (page.evaluate(CUT_OFF), page.locator("td:not(:visible), #address:not(:visible)").count()) == (0, 0)
    page.get_by_role("button", name=refused.headers["x-request-id"]).click()
    sees(page, "dialog", re.compile("for a-model-that-nobody.* refused with HTTP 404.* is not served here"))
    page.keyboard.press("Escape")
    page.get_by_role("button", name=record["id"]).click()
    assert "its first token took" in sees(page, "dialog", "a weighted cost, and not a time")
    assert page.evaluate(CUT_OFF) == 0 and not re.search(r"\d m?s\b", page.inner_text("dialog table"))


def test_an_idle_fleet_offers_a_request_that_works_and_a_failing_one_says_so(start, visit, tiny_model):
    engine = start(ZmqEngine(model=tiny_model))
    page = visit(start(Router("--worker-urls", engine.url, "--api-keys", "team:key")).ready(1))
    command = sees(page, "#example", "curl")
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("getSelection().toString()") == command
    subprocess.run(command, shell=True, env={"KEY": "wrong", "PATH": os.defpath}, check=True)
    sees(page, "#service", "Requests are being refused")
    subprocess.run(command, shell=True, env={"KEY": "key", "PATH": os.defpath}, check=True)
    sees(page, "#service", "served 1 request;")
    sees(page, "#usage", "team")
    assert page.locator("#first").is_hidden()


def test_a_token_that_is_given_while_the_router_is_away_is_tried_again(start, visit):
    router = start(Router("--worker-urls", start(ZmqEngine()).url, "--admin-token", "sesame"))
    page = visit(router)
    page.locator("#token:focus").wait_for()
    router.kill()
    page.keyboard.type("sesame\n")
    sees(page, "#trouble", "Trying again")
    router.start()
    sees(page, "#service", "Ready")


def test_a_fleet_that_loads_its_model_is_starting(start, visit, tiny_model):
    page = visit(start(Router("--model", tiny_model, command=["up"])))
    sees(page, "#health", "Starting")
    assert page.locator(".bad:visible").count() == 0
    page.set_default_timeout(120_000)
    sees(page, "#health", "Ready")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_colour_of_a_pill_has_enough_contrast(fleet, visit, scheme):
    page = visit(fleet.router, color_scheme=scheme)

    def colour(name):
        digits = page.evaluate(f"getComputedStyle(document.documentElement).getPropertyValue('--{name}')")
        return [value / 255 for value in bytes.fromhex(digits[1:])]

    def luminance(parts):
        linear = [part / 12.92 if part < 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    for ink in map(colour, ("good", "warn", "bad", "busy", "quiet")):
        ground = [0.11 * own + 0.89 * behind for own, behind in zip(ink, colour("page"), strict=True)]
        darker, lighter = sorted(map(luminance, (ink, ground)))
        assert lighter / darker >= 4.5


def test_a_paused_page_stands_still(fleet, visit):
    page = visit(fleet.router)
    page.clock.install()
    page.reload()
    sees(page, "#health", re.compile("^(Ready|Serving)$"))
    page.get_by_role("button", name="Pause").click()
    record, asked = fleet.chat("paused"), []
    page.on("request", asked.append)
    page.clock.run_for(10_000)
    assert (asked, record["id"] in sees(page, "#requests", "")) == ([], False)
    page.get_by_role("button", name="Resume").click()
    sees(page, "#requests", record["id"])


def test_an_empty_router_asks_for_its_token_and_says_what_is_missing(start, redis, visit):
    router = start(Router("--redis-url", redis.url, "--admin-token", "sesame"))
    page = visit(router)
    for token, selector, text in (("sésame", "#login-error", "refused"), ("sesame", "#service", "No worker has been")):
        page.locator("#token:focus").wait_for()
        assert page.locator("#fleet").is_hidden()
        page.keyboard.type(token + "\n")
        sees(page, selector, text)
    page.reload()
    sees(page, "#requests", "No request has come yet")
    assert not re.search(r"NaN|undefined|null", page.inner_text("body"))


def test_a_degraded_fleet_says_what_is_wrong(start, tiny_model, tmp_path, visit):
    fleet = WatchedFleet(start, tmp_path, tiny_model).ready()
    page = visit(fleet.router)
    fleet.thrash()
    rates = re.findall(r"(\d+)%", sees(page, ".notice", "more cache would take the hit rate from"))
    assert int(rates[-1]) > int(rates[0])
    http.post(f"{fleet.router.admin_url}/weights/hold", json={}).raise_for_status()
    sees(page, "#service", "Requests are held for new weights")
    http.post(f"{fleet.router.admin_url}/weights/release", json={"version": "step-9"}).raise_for_status()
    sees(page, "#weights", "step-9")
    fleet.roll_out(green := start(ZmqEngine()), steps=[10, 100], step_s=600)
    sees(page, "#rollout", "10% moved, step 1 of 2")
    green.stop()
    sees(page, ".notice", "Revision 2 was rolled back")
    fleet.workers[1].kill()
    fleet.redis.kill()
    for text in ("1 of 2 workers is down", "Redis is down", "support is on 1 of 2 workers"):
        sees(page, ".notice", text)
    sees(page, "#health", "with faults")
    assert "second" in sees(page, "#workers tbody tr:first-child", "down")
    fleet.router.kill()
    sees(page, "#trouble", "The router does not answer")
    fleet.router.start()
    page.locator("#trouble").wait_for(state="hidden", timeout=60_000)


def test_a_thousand_workers_cost_one_page_of_rows(start, visit):
    allow_many_sockets()
    urls = start(QuickEngines(999)).ready().urls
    absent = f"127.0.0.1:{free_port()}"  # only now, or an engine could get that port
    router = start(Router("--worker-urls", *urls, absent))
    page = visit(router)
    page.set_default_timeout(120_000)
    sees(page, "#figures", "999 of 1,000")
    assert absent in sees(page, "#workers tbody tr:first-child", "down")
    assert page.locator("*").count() < 1500
    page.get_by_role("button", name="Next").click()
    sees(page, "#range", re.compile(r"21.40 of 1,000"))
    page.get_by_label("Filter the workers").fill(absent)
    assert page.locator("#workers tbody tr:not(.problem)").count() == 1
