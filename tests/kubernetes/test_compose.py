"""Compose reads the files, and their services then run in sandboxes."""

import json
import re
import shutil
import subprocess

import pytest
import redis

from tests.kubernetes.calls import Gateway
from tests.kubernetes.sandbox import ROOT, TOOLS, Container, Sandbox, entry_point
from tests.support.processes import http, wait_for

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(600)]

SECRETS = {"ADMIN_TOKEN": "t", "WORKER_ADMIN_TOKEN": "w", "REDIS_PASSWORD": "p"}


def read(*files, **variables):
    flags = [f"--file={ROOT}/deploy/compose/{name}" for name in ("compose.yaml", *files)]
    command = [TOOLS / "docker-compose", *flags, "config", "--format=json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("name", SECRETS)
def test_each_secret_is_required(name):
    refusal = read(**SECRETS | {name: ""})
    assert refusal.returncode and f"variable {name} " in refusal.stderr


def test_only_the_inference_port_leaves_loopback_and_the_options_apply():
    options = {"REDIS_URL": "redis://theirs", "BIND": "192.0.2.9", "WARMROUTE_API_KEYS": "k"}
    services = json.loads(read("gpus.yaml", **SECRETS, **options).stdout)["services"]
    published = {port["target"]: port["host_ip"] for each in services.values() for port in each.get("ports", ())}
    assert published == {30000: "192.0.2.9", 29000: "127.0.0.1"}
    assert services["router"]["environment"]["WARMROUTE_API_KEYS"] == "k"
    assert services["router"]["environment"]["WARMROUTE_REDIS_URL"] == "redis://theirs"
    devices = [services[name]["deploy"]["resources"]["reservations"]["devices"] for name in ("worker-0", "worker-1")]
    assert [each[0]["device_ids"] for each in devices] == [["0"], ["1"]]


def test_the_services_serve_from_cache_keep_strangers_out_and_keep_their_pins(network, start, tmp_path, tiny_model):
    shutil.copytree(tiny_model, tmp_path / "cache/model")
    services = json.loads(read(**SECRETS, MODEL="/cache/model").stdout)["services"]
    sandboxes = {name: start(Sandbox(tmp_path / "hosts")) for name in services}
    (tmp_path / "hosts").write_text("".join(f"{each.address} {name}\n" for name, each in sandboxes.items()))

    def command(name, words):
        service = services[name]
        (tmp_path / name).mkdir(exist_ok=True)
        mounts = [(tmp_path / each["source"], each["target"], False) for each in service.get("volumes", ())]
        mounts += [(tmp_path / name, path, False) for path in service.get("tmpfs", ())]
        for folder, _, _ in mounts:
            folder.mkdir(exist_ok=True)
        variables = {key: value for key, value in service["environment"].items() if value is not None}
        variables["WARMROUTE_SERVED_MODEL_NAME"] = "chat"
        if "build" in service:
            dockerfile = (ROOT / service["build"]["dockerfile"]).read_text()
            variables["XDG_STATE_HOME"] = re.search(r"XDG_STATE_HOME=(\S+)", dockerfile)[1]
        return sandboxes[name].command(words, variables, mounts)

    def run(name):
        service = services[name]
        program = entry_point(ROOT / service["build"]["dockerfile"]) if "build" in service else []
        return start(Container(command(name, program + service["command"])))

    containers = {name: run(name) for name in services}
    gateway = Gateway(sandboxes["router"].address, "t")
    gateway.follows(["worker-0:8000", "worker-1:8000"])
    gateway.check_hits(gateway)
    for name, service in services.items():
        subprocess.run(command(name, service["healthcheck"]["test"][1:]), check=True, timeout=60)

    with redis.Redis(sandboxes["redis"].address) as stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()
    for url, token in (
        (f"{gateway.admin_url}/workers", "w"),
        (f"http://{sandboxes['worker-0'].address}:8000/cache/stats", "t"),
    ):
        assert http.get(url, headers={"Authorization": f"Bearer {token}"}).status_code == 401

    gateway.add_pin("tides")
    for name in ("router", "redis"):
        containers[name].terminate()
        containers[name].process.wait(60)
    shutil.rmtree(tmp_path / "state")  # so that only Redis's volume has the pin
    for name in ("redis", "router"):
        run(name)
    wait_for(lambda: gateway.pin_names() == ["tides"], 60)
