import os
import shutil

import pytest

from tests.support.processes import http, wait_for

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=QUIET) as browser:
        yield browser


@pytest.fixture
def visit(browser, start):
    """Opens a router's page. The test fails on a script error, a breach of the policy, or a request to elsewhere."""
    faults = []

    def open_page(router, **options):
        page = start(browser.new_context(**{"viewport": {"width": 1360, "height": 900}} | options)).new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(router.admin_url + "/") or faults.append(sent.url))
        wait_for(lambda: http.get(f"{router.admin_url}/liveness"))
        page.goto(router.admin_url)
        page.faults = faults
        return page

    yield open_page
    assert faults == []
