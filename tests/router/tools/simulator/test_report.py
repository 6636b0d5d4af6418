import re
from html.parser import HTMLParser

import pytest

from router.tools.simulator.report import render
from router.tools.simulator.results import Run, Served, Study
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.workloads import generate

MARKUP = '<script src="x">&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.attributes = set()
        self.texts = []
        self.feed(html)
        assert not re.search(r"\b(nan|inf|None)\b|url\(|@import", html)
        assert not {"script", "link", "img"} & set(self.tags)
        assert not {"src", "href"} & self.attributes

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize("requests", [1, 150])
def test_the_page_has_every_chart_and_the_figures(requests):
    trace = generate("documents", requests)
    scenario = Scenario(workers=2)
    runs = {policy: Simulation(trace, scenario, policy).run().result() for policy in ("cache_aware", "round_robin")}
    page = Page(render(Study(MARKUP, trace, "two workers", runs, 2 * scenario.cache_tokens)))
    assert page.tags.count("svg") == 3 + len(runs)
    assert {MARKUP, "simulated", "Miss attribution", "worker-0", "worker-1"} <= set(page.texts)
    for run in runs.values():
        assert {f"{run.document()['hit_rate']:.1%}", f"{run.document()['ttft_mean_s']:.3f} s"} <= set(page.texts)


def test_a_live_run_without_counts_claims_no_hit_rate():
    run = Run([Served(0, 0.1, 0.2, 100, None, MARKUP)], {"http_503": 2}, [MARKUP], None)
    page = Page(render(Study("t", generate("chat", 3), "", {MARKUP: run}, None)))
    assert {"measured", "unknown", "No reply gave a count of cached tokens.", MARKUP} <= set(page.texts)
    assert any("2 http_503" in text for text in page.texts)


def test_a_run_that_served_nothing_has_only_its_summary():
    page = Page(render(Study("t", generate("chat", 3), "", {"url": Run([], {"timeout": 3}, [], None)}, None)))
    assert ("table" in page.tags, "svg" in page.tags) == (True, False)
