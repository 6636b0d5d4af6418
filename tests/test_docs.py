"""The manual says what the product does."""

import argparse
import contextlib
import doctest
import re
import shlex
from collections import Counter
from types import SimpleNamespace

import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from router.cli.main import COMMANDS, build_parser, main
from router.config.reference import reference_page
from router.proxy.own_routes import MODELS, PROBES
from router.proxy.routes import FORWARDED
from tests.support.manual import PAGES, ROOT, blocks, lines
from tests.support.processes import http
from tests.support.stand_in import StandIn, live_router
from tests.support.zmq_engine import Sidecar, ZmqEngine
from worker.library import Engine
from worker.net.secret_files import Secret
from worker.server.metrics import EngineMetrics
from worker.server.peer_copies import PeerCopies
from worker.server.pin_file import read_pin_file


def test_the_cache_walkthrough_runs():
    result = doctest.testfile(str(ROOT / "docs/cache.md"), module_relative=False)
    assert (result.failed, result.attempted > 15) == (0, True)


def test_the_example_pins_are_long_enough_to_pin(renderer):
    pins = read_pin_file(ROOT / "config/pins.yaml")
    assert [renderer.render(pin.prefix_body())[0].token_count >= 16 for pin in pins] == [True, True]


def flags(parser):
    parser.load_flags()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif action.help != argparse.SUPPRESS:
            yield from (name for name in action.option_strings if name.startswith("--"))


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == reference_page(), "run: make reference"


def test_the_reference_has_every_flag_and_no_other():
    pages = ("api.md", "configuration.md", "simulator.md", "batch.md")
    reference = "".join((ROOT / "docs" / page).read_text() for page in pages)
    reference += section("migrating.md", "The flags of `compare`")
    assert set(re.findall(r"--[a-z][a-z0-9-]+", reference)) == set(flags(build_parser()))


def anchors(file):
    headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in headings]


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_no_page_has_a_heading_twice():
    """A link could reach only the first."""
    headings = [(page.name, name) for page in PAGES if page.parent.name == "docs" for name in anchors(page)]
    assert [heading for heading, count in Counter(headings).items() if count > 1] == []


def filled(command):
    """As a shell would pass it, with some value for each variable."""
    return re.sub(r"\$\(.*\)|\$[A-Z_]+", "value", command)


def test_every_command_in_the_manual_is_one_that_parses():
    scripts = [block for page in PAGES for block in blocks(page, "(?:sh|console)")]
    found = [re.search(r"(?:^|^\$ |-- )warmroute (.*)", line) for script in scripts for line in lines(script)]
    commands = [shlex.split(re.split(r" [|>&]", filled(each[1]))[0], comments=True) for each in found if each]
    assert len(commands) > 25
    for words in commands:
        build_parser().parse_args(words)


def test_every_fleet_file_in_the_manual_is_valid(tmp_path, monkeypatch):
    examples = [block for page in PAGES for block in blocks(page, "yaml") if block.startswith("version:")]
    assert len(examples) >= 2
    for example in examples:
        for name in re.findall(r"\$\{(\w+)\}", example):
            monkeypatch.setenv(name, "redis://127.0.0.1" if "REDIS" in name else name)
        for name in re.findall(r"\$\{file:(.*?)\}", example):
            (tmp_path / name).write_text(f"key-in-{name}")
        (file := tmp_path / "fleet.yaml").write_text(example)
        assert main(["check", str(file)]) == 0


def test_the_reference_has_every_command():
    reference = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "simulator.md"))
    assert [name for name in COMMANDS if not re.search(rf"`(warmroute )?{name}\b", reference)] == []


def section(page, heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", (ROOT / "docs" / page).read_text(), re.M | re.S)[1]


def first_cells(page, heading):
    """The code in the first two columns of a table, by row."""
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|", section(page, heading), re.M)
    return [[re.findall(r"`(.*?)`", cell) for cell in row] for row in rows]


def routes_in(package):
    source = "".join(path.read_text() for path in (ROOT / package).glob("*.py"))
    for method, path in re.findall(r'web\.(get|post|put|patch|delete)\(\s*"(.*?)"', source):
        names = re.fullmatch(r"/\{\w+:([\w|]+)\}", path)
        paths = [f"/{name}" for name in names[1].split("|")] if names else [re.sub(r":.*?\}", "}", path)]
        yield from (f"{method.upper()} {each}" for each in paths)


PROBE_ROUTES = [f"GET {path}" for path in PROBES]
FORWARDED_ROUTES = [f"{method} {path}" for method, paths in FORWARDED.items() for path in paths]


@pytest.mark.parametrize(
    ("heading", "routes"),
    [
        ("The inference port", [*PROBE_ROUTES, f"GET {MODELS}", *FORWARDED_ROUTES]),
        ("The admin port", [*PROBE_ROUTES, *routes_in("router/admin")]),
        ("A worker", [*routes_in("worker/server")]),
        ("A sidecar", [*routes_in("worker/sidecar")]),
    ],
)
def test_the_reference_has_every_route_and_no_other(heading, routes):
    assert {route for names, _ in first_cells("api.md", heading) for route in names} == set(routes)


def documented_metrics(heading):
    prefix = re.search(r"The prefix is `(\w+)`", section("monitoring.md", heading))[1]
    return {prefix + name: set(labels) for names, labels in first_cells("monitoring.md", heading) for name in names}


def compare_metrics(heading, text):
    documented = documented_metrics(heading)
    served = set(re.findall(r"^# TYPE (?!warmroute_process_)(\w+)", text, re.M))
    assert served == documented.keys()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            assert sample.labels.keys() == documented.get(sample.name, sample.labels.keys()), sample.name


async def test_the_reference_has_every_metric_of_a_router(renderer, redis, tmp_path):
    settings = {"redis_url": redis.url, "observe": True, "policy": "least_load", "record_trace": tmp_path / "t.jsonl"}
    settings["access_log"] = str(tmp_path / "access.jsonl")
    async with StandIn() as worker, live_router([worker], renderer, **settings) as router:
        compare_metrics("Of a router", await router.admin("/metrics"))


def test_the_reference_has_every_metric_of_a_sidecar(start, redis):
    sidecar = start(Sidecar(start(ZmqEngine()), "--redis-url", redis.url)).ready()
    compare_metrics("Of a sidecar", http.get(f"{sidecar.url}/metrics").text)


def test_the_reference_has_every_metric_of_a_worker(tiny_model):
    with contextlib.closing(Engine.load(tiny_model, cache_tokens=256, device="cpu")) as engine:
        metrics = EngineMetrics(engine, SimpleNamespace(problem=None), PeerCopies(engine, "127.0.0.1", Secret()))
        compare_metrics("Of a worker", generate_latest(metrics).decode())


def test_the_alerts_and_the_dashboard_use_only_metrics_of_the_reference():
    known = {name for server in ("router", "worker", "sidecar") for name in documented_metrics(f"Of a {server}")}
    for file in ("alerts.yaml", "dashboard.json"):
        used = re.findall(
            r"(warmroute_\w+?)(?:_bucket|_sum|_count)?\b", (ROOT / "deploy/monitoring" / file).read_text()
        )
        assert set(used) - known == set() != set(used)


def test_each_alert_links_to_a_remedy_of_its_own():
    [group] = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["groups"]
    remedies = (ROOT / "docs/monitoring.md").read_text().partition("## Alerts\n")[2].partition("\n## ")[0]
    names = [heading.lower().replace(" ", "-") for heading in re.findall(r"^### (.*)", remedies, re.M)]
    assert [rule["annotations"]["runbook"] for rule in group["rules"]] == [f"docs/monitoring.md#{a}" for a in names]
