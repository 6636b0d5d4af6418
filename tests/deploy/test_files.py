"""What can be said of deploy/ without Helm or a cluster. `make test-kubernetes` says the rest."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from router.cli.main import build_parser
from tests.support.stand_in import StandIn, live_router
from worker.net.http import MAX_BODY_BYTES

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def parse(*words):
    return build_parser().parse_args(words)


@pytest.mark.parametrize("name", ["router", "worker"])
def test_an_image_gets_every_file_of_the_distribution_and_runs_as_a_plain_user(name):
    text = (DEPLOY / f"docker/{name}.Dockerfile").read_text()
    copied = {source for line in re.findall(r"^COPY ([^-].*)", text, re.M) for source in line.split()[:-1]}
    packages = {package.partition(".")[0] for package in PROJECT["tool"]["setuptools"]["packages"]} - {"warmroute"}
    project = PROJECT["project"]
    assert copied == packages | {"pyproject.toml", "requirements.lock", project["readme"], *project["license-files"]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    user = read("chart/values.yaml")["podSecurityContext"]["runAsUser"]
    assert re.findall(r"^USER (\d+)", text, re.M) == [str(user)] != ["0"]
    state = re.search(r"XDG_STATE_HOME=(\S+)", text)[1]
    assert f"install -d -o {user} -g {user} -m 0700 {state}\n" in text
    assert f"state:{state}" in read("compose/compose.yaml")["services"]["router"]["volumes"]
    torch = re.findall(r"^TORCH := (.*)", (ROOT / "Makefile").read_text(), re.M)
    assert (re.findall(r"TORCH=(.*)", text), "[worker]" in text) == ((torch, True) if name == "worker" else ([], False))
    assert ("[tracing,picker]" in text) == (name == "router")


def test_the_chart_has_the_projects_version_and_a_schema_for_every_value():
    schema = json.loads((DEPLOY / "chart/values.schema.json").read_text())

    def compare(value, rule):
        rule = schema["definitions"][rule["$ref"].rpartition("/")[2]] if "$ref" in rule else rule
        if value and "properties" in rule:
            assert value.keys() == rule["properties"].keys() - {"global"}
            for key in value:
                compare(value[key], rule["properties"][key])

    compare(read("chart/values.yaml"), schema)
    assert read("chart/Chart.yaml")["appVersion"] == PROJECT["project"]["version"]


def test_compose_gives_real_flags_and_waits_for_each_drain():
    services = [each for each in read("compose/compose.yaml")["services"].values() if "build" in each]
    assert len(services) == 3
    for service in services:
        flags = parse(*service["command"])
        assert int(service["stop_grace_period"].removesuffix("s")) >= flags.drain_s + 10
        variables = [name for name in service["environment"] if name.startswith("WARMROUTE_")]
        assert {name.removeprefix("WARMROUTE_").lower() for name in variables} <= vars(flags).keys()


def test_compose_has_two_tokens_and_a_redis_with_a_password_and_a_disk():
    services = read("compose/compose.yaml")["services"]
    router, worker = services["router"]["environment"], services["worker-0"]["environment"]
    assert worker["WARMROUTE_ADMIN_TOKEN"] == router["WARMROUTE_WORKER_ADMIN_TOKEN"] != router["WARMROUTE_ADMIN_TOKEN"]
    assert not any(str(value).endswith(":-}") for name, value in (router | worker).items() if "WARMROUTE" in name)
    _, *words = services["redis"]["command"]
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert flags["--requirepass"].startswith("${REDIS_PASSWORD:?") and flags["--appendonly"] == "yes"
    assert services["redis"]["volumes"] == [f"redis:{flags['--dir']}"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_patch_gives_real_flags_and_a_grace_period_that_covers_engine_and_sidecar(engine):
    pod, steps = read("patch/sidecar.yaml")["spec"]["template"]["spec"], read(f"patch/{engine}.yaml")

    def added(path):
        return [step["value"] for step in steps if path in step["path"]]

    flags = parse(*pod["initContainers"][0]["args"], *added("/initContainers/0/args"))
    events = json.loads(added("/containers/0/args")[-1])
    assert (flags.engine, flags.events, flags.replay) == (engine, events["endpoint"], events["replay_endpoint"])
    delay_s = added("/lifecycle")[0]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] >= delay_s + parse("router").drain_s + flags.drain_s + 10


def test_the_edge_examples_neither_buffer_nor_cut_short_what_the_router_allows():
    annotations = read("examples/ingress.yaml")["metadata"]["annotations"]
    nginx = {name.rpartition("/proxy-")[2]: value for name, value in annotations.items()}
    assert (nginx["buffering"], nginx["request-buffering"]) == ("off", "off")
    assert nginx["body-size"] == f"{MAX_BODY_BYTES >> 20}m"
    assert int(nginx["read-timeout"]) > parse("router").queue_timeout_s
    (rule,) = read("examples/httproute.yaml")["spec"]["rules"]
    assert set(rule["timeouts"].values()) == {"0s"}
    assert rule["backendRefs"][0]["port"] == read("chart/values.yaml")["gateway"]["service"]["port"]


async def test_the_autoscaler_asks_for_gauges_that_the_router_has(renderer):
    wanted = set(re.findall(r"warmroute_\w+", (DEPLOY / "chart/templates/autoscaling.yaml").read_text()))
    rules = read("examples/prometheus-adapter.yaml")["rules"]["external"]
    offered = {rule["seriesQuery"].partition("{")[0] for rule in rules}
    assert wanted <= offered
    async with StandIn() as worker, live_router([worker], renderer) as router:
        assert offered <= set(re.findall(r"# TYPE (\w+) gauge", await router.admin("/metrics")))
