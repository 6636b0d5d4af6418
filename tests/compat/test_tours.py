"""The same tour through both versions gives the same statuses, and no fewer headers, fields and metrics.

The last tests hold the tours to the release's docs, so that nothing which those name goes unvisited.
"""

import contextlib
import functools
import re
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compat import released_docs
from tests.compat.tours import commands, guarded_router, local_fleet, router, sidecar, worker
from tests.compat.versions import CURRENT, RELEASED, VERSIONS, in_parallel

pytestmark = pytest.mark.compat

ROUTE_TABLES = {
    "inference": "The inference port",
    "admin": "The admin port",
    "worker": "A worker",
    "sidecar": "A sidecar",
}
METRIC_TOURS = {"router": ["router", "guarded_router"], "worker": ["worker"], "sidecar": ["sidecar"]}
HTTP_TOURS = ["worker", "sidecar", "router", "guarded_router"]


@pytest.fixture(scope="module")
def transcript(tiny_model, tmp_path_factory):
    """Plays a tour through a version, once."""
    root = tmp_path_factory.mktemp("tours")

    @functools.cache
    def play(name, version):
        folder = Path(tempfile.mkdtemp(dir=root))
        with contextlib.ExitStack() as stack:
            start = stack.enter_context
            tours = {
                "worker": lambda: worker.tour(start, version, tiny_model),
                "sidecar": lambda: sidecar.tour(start, version, tiny_model),
                "router": lambda: router.tour(start, version, tiny_model, folder),
                "guarded_router": lambda: guarded_router.tour(start, version, tiny_model, folder),
                "local_fleet": lambda: local_fleet.tour(start, version, tiny_model),
                "offline_commands": lambda: commands.offline_tour(version, folder),
                "commands": lambda: commands.router_tour(start, version, version, tiny_model, folder),
                "released_commands": lambda: commands.router_tour(start, RELEASED, version, tiny_model, folder),
            }
            return tours[name]()

    return play


@pytest.mark.parametrize("name", [*HTTP_TOURS, "local_fleet", "offline_commands", "commands"])
def test_a_tour_finds_all_that_it_found_in_the_release(assert_kept, transcript, name):
    assert_kept(*in_parallel(lambda version: transcript(name, version).facts, VERSIONS))


def test_the_released_commands_drive_a_current_router(assert_kept, transcript):
    assert_kept(transcript("commands", RELEASED).facts, transcript("released_commands", CURRENT).facts)


@pytest.mark.parametrize("server", METRIC_TOURS)
def test_every_documented_metric_is_served_with_its_labels(assert_kept, transcript, server):
    served = set()
    for name in METRIC_TOURS[server]:
        for family in text_string_to_metric_families(transcript(name, CURRENT).metrics_text):
            for sample in family.samples:
                served.add(f"{sample.name.removesuffix('_count')} has the labels {sorted(sample.labels)}")
    documented = [f"{name} has the labels {sorted(labels)}" for name, labels in released_docs.metrics(server).items()]
    assert_kept(documented, served)


def test_the_tours_call_every_documented_route(transcript):
    documented = {
        (server, route)
        for server, heading in ROUTE_TABLES.items()
        for route in released_docs.first_column("routes.md", heading)
    }
    assert documented - {call for name in HTTP_TOURS for call in transcript(name, RELEASED).called} == set()


def test_the_tours_send_or_receive_every_documented_header(transcript):
    documented = set(re.findall(r"`(x-[a-z-]+|retry-after|trace(?:parent|state))`", released_docs.all_pages().lower()))
    documented.discard("x-anthropic-billing-header")  # a line in a system prompt, despite its name
    assert documented - {header for name in HTTP_TOURS for header in transcript(name, RELEASED).headers} == set()


def test_the_tours_run_every_command_that_ends_by_itself(transcript):
    released = set(RELEASED.script("describe_parser.py")) - {"", "pin", "up", "router", "worker", "sidecar"}
    tours = [transcript(name, RELEASED) for name in ("local_fleet", "offline_commands", "commands")]
    assert released - {command for each in tours for _, command in each.called} == set()


def test_the_workers_tour_sends_every_documented_request_field():
    sent = {name for fields in worker.REQUEST_FIELDS for name in fields}
    assert released_docs.first_column("worker.md", "Requests") - sent == set()
