"""Compose reads the files, and their services then run in sandboxes."""

import json
import shutil
import subprocess

import pytest

from tests.kubernetes.calls import Gateway
from tests.kubernetes.sandbox import ROOT, TOOLS, Container, Sandbox, entry_point

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(600)]


def read(*files, **variables):
    flags = [f"--file={ROOT}/deploy/compose/{name}" for name in ("compose.yaml", *files)]
    command = [TOOLS / "docker-compose", *flags, "config", "--format=json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


def test_a_token_is_required_and_the_options_apply():
    assert "ADMIN_TOKEN" in read().stderr
    services = json.loads(read("gpus.yaml", ADMIN_TOKEN="t", REDIS_URL="redis://theirs").stdout)["services"]
    assert services["router"]["environment"]["WARMROUTE_REDIS_URL"] == "redis://theirs"
    devices = [services[name]["deploy"]["resources"]["reservations"]["devices"] for name in ("worker-0", "worker-1")]
    assert [each[0]["device_ids"] for each in devices] == [["0"], ["1"]]


def test_the_services_serve_from_cache(network, start, tmp_path, tiny_model):
    shutil.copytree(tiny_model, tmp_path / "cache/model")
    services = json.loads(read(ADMIN_TOKEN="t", MODEL="/cache/model").stdout)["services"]
    sandboxes = {name: start(Sandbox(tmp_path / "hosts")) for name in services}
    (tmp_path / "hosts").write_text("".join(f"{each.address} {name}\n" for name, each in sandboxes.items()))

    def command(name, words):
        service = services[name]
        (tmp_path / name).mkdir(exist_ok=True)
        mounts = [(tmp_path / each["source"], each["target"], False) for each in service.get("volumes", ())]
        mounts += [(tmp_path / name, path, False) for path in service.get("tmpfs", ())]
        variables = service.get("environment", {}) | {"WARMROUTE_SERVED_MODEL_NAME": "chat"}
        return sandboxes[name].command(words, variables, mounts)

    for name, service in services.items():
        program = entry_point(ROOT / service["build"]["dockerfile"]) if "build" in service else []
        start(Container(command(name, program + service["command"])))
    gateway = Gateway(sandboxes["router"].address, "t")
    gateway.follows(["worker-0:8000", "worker-1:8000"])
    gateway.check_hits(gateway)
    for name, service in services.items():
        subprocess.run(command(name, service["healthcheck"]["test"][1:]), check=True, timeout=60)
