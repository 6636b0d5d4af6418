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


def one_request(ttft_s, latency_s=5.0, failed=0):
    return Run([Served(0.0, ttft_s, latency_s, 10, 0, "w")], {"timeout": failed} if failed else {}, ["w"], None)


@pytest.mark.parametrize(
    ("other", "order", "verdict"),
    [
        (one_request(0.5), "ba", "b is best: its mean time to first token is 0.500 s, 50% below the 1.000 s of a."),
        (one_request(0.5, latency_s=10.0), "ba", "But a has a mean latency 50% lower."),
        (one_request(0.99), "ba", "No clear winner"),
        (one_request(0.1, failed=1), "ab", "a is best: 0 requests failed, against 1 with b."),
    ],
)
def test_the_best_run_comes_first_and_the_verdict_says_by_how_much(other, order, verdict):
    study = Study("t", generate("chat", 3), "", {"a": one_request(1.0), "b": other}, None)
    assert "".join(row[0] for row in study.table()[1:]) == order
    assert verdict in study.verdict()
    assert verdict in "".join(Page(render(study)).texts)
