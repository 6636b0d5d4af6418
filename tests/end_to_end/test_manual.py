"""Runs the manual's commands, and looks for what it promises of them."""

import contextlib
import json
import re

import pytest

from tests.support.manual import ROOT, Reader, blocks, lines
from tests.support.processes import http, wait_for
from tests.support.rollouts import model, pool, write_fleet
from tests.support.traffic import words
from tests.support.zmq_engine import ZmqEngine

pytestmark = pytest.mark.slow


def ready(reader, workers, admin_port=29000):
    def states():
        return [worker["state"] for worker in http.get(f"{reader.url(admin_port)}/workers").json()["workers"]]

    wait_for(lambda: states() == ["ready"] * workers, 120)


@pytest.fixture(scope="module")
def gateway(tiny_model, tmp_path_factory):
    """The fleet of the gateway's guide, which serves for other pages too."""
    with contextlib.ExitStack() as stack:
        reader = Reader(tmp_path_factory.mktemp("manual"), tiny_model, stack.enter_context)
        for line in lines(blocks("gateway.md", "sh")[0]):
            reader.serve(line)
        for admin_port in (29000, 29001):
            ready(reader, 2, admin_port)
            wait_for(lambda: http.get(f"{reader.url(admin_port)}/stats").json()["routers"] == 2)  # noqa: B023
        yield reader


@pytest.fixture
def reader(tmp_path, tiny_model, start):
    return Reader(tmp_path, tiny_model, start)


def test_a_session_keeps_its_worker_across_two_routers(gateway):
    output = gateway.run(blocks("gateway.md", "sh")[1])
    first, second = re.findall(r"worker: (\S+)", output)
    assert (first, re.findall(r"reason: (\S+)", output)[1]) == (second, "session")


def test_the_session_example(gateway):
    body = {"model": "chat", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    (gateway.folder / "turn.json").write_text(json.dumps(body))
    assert json.loads(gateway.run(blocks("sessions.md", "sh")[0]))["object"] == "chat.completion"


def test_the_pin_example(gateway):
    (gateway.folder / "support.txt").write_text(words("support", 60))
    assert re.search(r"support\b.*\b2\b.*\b2\b", gateway.run(blocks("pins.md", "sh")[0]))


def test_the_status_example(gateway):
    *text, document = gateway.run(blocks("monitoring.md", "sh")[0]).splitlines()
    assert "2 of 2 workers ready" in "".join(text)
    reference = next(line for line in (ROOT / "docs/routes.md").read_text().splitlines() if "`GET /status`" in line)
    assert [field for field in json.loads(document) if f"`{field}`" not in reference] == []


def test_the_check_example_prints_what_the_manual_shows(reader):
    (reader.folder / "fleet.yaml").write_text(blocks("fleet-file.md", "yaml")[0].replace("urls:", "url:"))
    command, shown = lines(blocks("fleet-file.md", "console")[0])
    assert shown in reader.run(command.removeprefix("$ ") + " 2>&1", status=1)


@pytest.mark.parametrize("example", [0, 1])
def test_the_router_examples(reader, example):
    reader.serve("redis-server --bind 127.0.0.1 --port 6379 --save ''")
    for port in (8001, 8002):
        reader.serve(f"warmroute worker --port {port} --threads 1 --redis-url redis://127.0.0.1:6379")
    reader.serve(lines(blocks("router.md", "sh")[0])[example])
    ready(reader, 2)
    assert "FAULT" not in reader.run("warmroute doctor")


@pytest.mark.parametrize(("example", "dialect"), [(0, "vllm"), (1, "sglang")])
def test_the_sidecar_guide(reader, start, tiny_model, example, dialect):
    """A stand-in takes the engine's place. `make test-vllm` has a real one."""
    engine, examples = start(ZmqEngine(dialect, model=tiny_model, binds=False)), blocks("sidecar.md", "sh")
    for port, address in ((8000, engine.url), (5557, engine.events), (5657, engine.replay)):
        reader.ports[port] = int(address.rpartition(":")[2])
    *_, router, doctor = lines(examples[0])
    reader.serve(f"{lines(examples[example])[1]} --state-dir .")
    wait_for(lambda: all(publisher.subscribed() for publisher in engine.publishers))
    reader.serve(router)
    ready(reader, 1)
    assert "its index is exact" in reader.run(doctor)


def test_the_rollout_guide(reader, start):
    for name, file in (("blue", "fleet.yaml"), ("green", "next.yaml")):
        rules = {"steps": [100], "step_s": 0.1, "gates": {"min_samples": 0}}
        write_fleet(reader.folder / file, model(pool(name, start(ZmqEngine())), rollout=rules))
    reader.serve(re.search(r"`(warmroute router .*?)`", (ROOT / "docs/rollouts.md").read_text())[1])
    ready(reader, 1)
    assert "Revision 2 is complete" in reader.run(blocks("rollouts.md", "sh")[0])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("example", [0, 1])
def test_the_simulator_examples(reader, start, example):
    reader.run("warmroute generate chat --requests 6 --load 20 --output - | gzip > mine.jsonl.gz")
    reader.serve(f"warmroute router --worker-urls {start(ZmqEngine()).url}")
    ready(reader, 1)
    output = reader.run(blocks("simulator.md", "sh")[example])
    assert "Simulated: " in output and "Measured: " in output and "failed:" not in output
