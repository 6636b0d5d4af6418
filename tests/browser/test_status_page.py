"""The status page in headless Chromium, against live fleets."""

import contextlib
import re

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
    sees(page, "#health", "Healthy")
    assert re.search(r"ready\s+m\s+blue\s+0\s+\d+%\s+1K tokens\s+exact", sees(page, "#workers tr", "first"))
    sees(page, "#pins", "2 of 2 workers")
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
    assert page.locator(":focus").inner_text() == record["id"]


def test_a_pasted_request_is_explained_and_not_sent(fleet, visit):
    home, page = fleet.chat("paste")["chosen"], visit(fleet.router)
    before = fleet.router.get("/stats")["requests"]
    for text in (words("paste", 80), f'{{"messages": [{{"role": "user", "content": "{words("paste", 80)}"}}]}}'):
        page.get_by_label("Where would it go?").fill(text)
        page.keyboard.press("Control+Enter")
        sees(page, "dialog", f"would go to {home}: it holds the longest cached prefix")
        page.get_by_role("button", name="Close").click()
    page.get_by_label("Where would it go?").fill('{"messages": ')
    page.get_by_role("button", name="Explain").click()
    sees(page, "#try-error", "not valid JSON")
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
    sees(page, "#health", "Healthy")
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


@pytest.mark.parametrize("width", [340, 800])
def test_a_narrow_window_does_not_scroll_sideways(fleet, visit, width):
    record = fleet.chat("narrow")
    page = visit(fleet.router, viewport={"width": width, "height": 700})
    sees(page, "#requests", record["id"])
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_paused_page_stands_still(fleet, visit):
    page = visit(fleet.router)
    page.clock.install()
    page.reload()
    sees(page, "#health", "Healthy")
    page.get_by_role("button", name="Pause").click()
    record, asked = fleet.chat("paused"), []
    page.on("request", asked.append)
    page.clock.run_for(10_000)
    assert (asked, record["id"] in sees(page, "#requests", "")) == ([], False)
    page.get_by_role("button", name="Resume").click()
    sees(page, "#requests", record["id"])


def test_an_empty_router_asks_for_its_token_and_says_what_is_missing(start, redis, visit):
    router = start(Router("--redis-url", redis.url, "--admin-token", "sésame"))
    page = visit(router)
    for token, selector, text in (("wrong", "#login-error", "refused"), ("sésame", "#notices", "No worker has been")):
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
    fleet.roll_out(green := start(ZmqEngine()), steps=[10, 100], step_s=600)
    sees(page, "#rollout", "10% moved, step 1 of 2")
    green.stop()
    sees(page, ".notice", "Revision 2 was rolled back")
    fleet.workers[1].kill()
    fleet.redis.kill()
    for text in ("1 of 2 workers is down", "Redis is down", "support is on 1 of 2 workers"):
        sees(page, ".notice", text)
    sees(page, "#health", "Degraded")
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
