"""Runs the manual's commands, and looks for what it promises of them."""

import contextlib
import json
import re

import pytest

from tests.support.manual import ROOT, Reader, blocks, lines
from tests.support.processes import http, wait_for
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
    assert json.loads(gateway.run(blocks("gateway.md", "sh", "Sessions")[0]))["object"] == "chat.completion"


def test_the_pin_example(gateway):
    (gateway.folder / "support.txt").write_text(words("support", 60))
    assert re.search(r"support\b.*\b2\b.*\b2\b", gateway.run(blocks("cache.md", "sh")[0]))


def test_the_explain_example(gateway):
    assert "would go to" in gateway.run(blocks("troubleshooting.md", "sh")[0])


def test_the_drain_example(gateway):
    drain, undrain = lines(blocks("rollouts.md", "sh", "Drain a worker")[0])
    gateway.run(drain)
    assert "draining" in gateway.run("warmroute status")
    gateway.run(undrain)
    ready(gateway, 2)


def test_the_status_example(gateway):
    *text, document = gateway.run(blocks("monitoring.md", "sh")[0]).splitlines()
    assert "2 of 2 workers ready" in "".join(text)
    reference = next(line for line in (ROOT / "docs/api.md").read_text().splitlines() if "`GET /status`" in line)
    assert [field for field in json.loads(document) if f"`{field}`" not in reference] == []


def test_the_check_example_prints_what_the_manual_shows(reader):
    (reader.folder / "fleet.yaml").write_text(blocks("rollouts.md", "yaml")[0].replace("urls:", "url:"))
    command, shown = lines(blocks("rollouts.md", "console")[0])
    assert shown in reader.run(command.removeprefix("$ ") + " 2>&1", status=1)


def test_the_quickstart(reader):
    reader.serve(lines(blocks("quickstart.md", "sh", "Start a fleet")[0])[0])
    ready(reader, 2)
    output = reader.run(blocks("quickstart.md", "sh", "See a cache hit")[0])
    assert re.findall(r"x-warmroute-reason: (\S+)", output)[0] == "cold"
    assert re.findall(r"x-warmroute-predicted-tokens: (\S+)", output) == ["0", "32"]


@pytest.mark.parametrize(("heading", "dialect"), [("vLLM", "vllm"), ("SGLang", "sglang")])
def test_the_engines_guide(reader, start, tiny_model, heading, dialect):
    """Stand-ins take the engines' places. `make test-vllm` has real ones."""
    _, _, *sidecars, router, doctor = lines(blocks("engines.md", "sh")[0])
    assert lines(blocks("engines.md", "sh", heading)[0]).count(sidecars[0].replace("vllm", dialect)) == 1
    for sidecar in sidecars:
        engine = start(ZmqEngine(dialect, model=tiny_model, name=str(tiny_model), binds=False))
        for flag, address in (("engine-url", engine.url), ("events", engine.events), ("replay", engine.replay)):
            reader.ports[int(re.search(rf"--{flag} \S+:(\d+)", sidecar)[1])] = int(address.rpartition(":")[2])
        reader.serve(f"{sidecar.replace('vllm', dialect)} --state-dir .")
        wait_for(lambda: all(publisher.subscribed() for publisher in engine.publishers))  # noqa: B023
    reader.serve(router)
    ready(reader, 2)
    assert reader.run(doctor).count("its index is exact") == 2
    first, second = re.findall(r'"cached_tokens": ?(\d+)', reader.run(blocks("engines.md", "sh")[1]))
    assert int(first) == 0 < int(second)


def serve_stand_ins(reader, start, ports):
    for port in ports:
        reader.ports[port] = int(start(ZmqEngine(name="chat")).url.rpartition(":")[2])


def test_the_rollout_guide(reader, start):
    serve_stand_ins(reader, start, (8001, 8002, 8003, 8004))
    reader.save("fleet.yaml", blocks("rollouts.md", "yaml")[0])
    following = blocks("rollouts.md", "yaml", "Roll out a pool")[0]
    reader.save(
        "next.yaml", following.replace("step_s: 60", "step_s: 0.1").replace("min_samples: 20", "min_samples: 0")
    )
    reader.serve(re.search(r": `(warmroute router .*?)`", (ROOT / "docs/rollouts.md").read_text())[1])
    ready(reader, 2)
    assert "Revision 2 is complete" in reader.run(blocks("rollouts.md", "sh", "Roll out a pool")[0])
    reader.run(blocks("rollouts.md", "sh", "Go back")[0])
    assert reader.run("warmroute history").count("move the traffic in steps") == 1
    [pool] = http.get(f"{reader.url(29000)}/fleet").json()["models"][0]["pools"]
    assert pool["urls"] == [reader.url(8001), reader.url(8002)]


def test_the_tenants_guide(reader, start):
    serve_stand_ins(reader, start, (8001, 8002))
    make_keys, use_one = blocks("tenants.md", "sh")
    reader.run(make_keys)
    reader.save("fleet.yaml", blocks("tenants.md", "yaml")[0])
    reader.serve("warmroute router --config fleet.yaml")
    wait_for(lambda: http.get(f"{reader.url(29000)}/readiness").is_success)
    assert '"id":"chat"' in reader.run(use_one).replace(" ", "")
    assert http.get(f"{reader.url(30000)}/v1/models").status_code == 401


@pytest.mark.timeout(600)
@pytest.mark.parametrize("example", [0, 1])
def test_the_simulator_examples(reader, start, example):
    reader.run("warmroute generate chat --requests 6 --load 20 --output - | gzip > mine.jsonl.gz")
    reader.serve(f"warmroute router --worker-urls {start(ZmqEngine()).url}")
    ready(reader, 1)
    output = reader.run(blocks("simulator.md", "sh")[example])
    assert "Simulated: " in output and "Measured: " in output and "failed:" not in output
