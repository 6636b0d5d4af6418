"""The metrics, the alerts and the dashboard, against the real promtool and a real Prometheus."""

import contextlib
import json
import math
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.support.processes import Process, free_port, http, wait_for
from tests.support.watched_fleet import WatchedFleet
from tests.support.zmq_engine import Sidecar, ZmqEngine

pytestmark = pytest.mark.monitoring

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"
CASES = Path(__file__).with_name("alerts_test.yaml")
RULES = {rule["alert"]: rule for rule in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())


def promtool(*args, text=None):
    done = subprocess.run(["promtool", *map(str, args)], input=text, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus(Process):
    """Runs the shipped configuration, with this fleet's addresses and a quicker pace."""

    def __init__(self, folder, urls):
        config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [url.removeprefix("http://") for url in urls]}]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        flags = f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"
        super().__init__(["prometheus", *flags, f"--web.listen-address={address}"])

    def series(self, expression):
        """The labels of each result that is a number."""
        reply = http.get(f"{self.url}/api/v1/query", params={"query": expression})
        assert reply.status_code in (200, 503), reply.text
        results = reply.json()["data"]["result"] if reply.is_success else []
        return [result["metric"] for result in results if math.isfinite(float(result["value"][1]))]

    def alerts(self):
        return {labels["alertname"] for labels in self.series("ALERTS")}


@pytest.fixture(scope="module")
def live(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        fleet = WatchedFleet(start, folder, tiny_model)
        sidecar = start(Sidecar(start(ZmqEngine(model=tiny_model)), "--redis-url", fleet.redis.url)).ready()
        fleet.ready().chat(0)
        urls = {"router": fleet.router.admin_url, "worker": fleet.workers[0].url, "sidecar": sidecar.url}
        prometheus = start(Prometheus(folder, urls.values()))
        wait_for(lambda: len(prometheus.series("up == 1")) == len(urls), 60)
        yield SimpleNamespace(fleet=fleet, sidecar=sidecar, urls=urls, prometheus=prometheus)


def test_the_shipped_configuration_and_rules_are_valid():
    promtool("check", "config", MONITORING / "prometheus.yaml")


def test_each_alert_fires_when_it_should_and_only_then():
    promtool("test", "rules", CASES)
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {(check["alertname"], "exp_alerts" in check) for check in checks} == {
        (name, fires) for name in RULES for fires in (True, False)
    }


@pytest.mark.parametrize("server", ["router", "worker", "sidecar"])
def test_metrics_follow_prometheus_rules(live, server):
    text = http.get(f"{live.urls[server]}/metrics").text
    assert "warmroute_" in text
    promtool("check", "metrics", text=text)


def test_every_dashboard_query_returns_data(live):
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    waiting = {query.replace("$job", ".*").replace("$__rate_interval", "1m") for query in queries}
    waiting.add(DASHBOARD["templating"]["list"][1]["query"].removeprefix("label_values(").removesuffix(", job)"))
    assert len(waiting) > 30

    def all_answered():
        live.fleet.chat(len(waiting))
        live.fleet.workers[0].complete("Name three rivers.")
        waiting.difference_update([query for query in waiting if live.prometheus.series(query)])
        return not waiting

    with contextlib.suppress(AssertionError):
        wait_for(all_answered)
    assert waiting == set()


def test_real_faults_raise_their_alerts(live):
    """Pending counts, since most alerts wait for minutes. This ruins the fleet, so it comes last."""
    fleet, prometheus, engine = live.fleet, live.prometheus, live.sidecar.engine

    def raises(name):
        assert name in RULES
        wait_for(lambda: name in prometheus.alerts(), 90)

    assert prometheus.alerts() == set()
    fleet.thrash()
    raises("WarmrouteThrash")
    fleet.roll_out(engine, steps=[1, 100], step_s=600)
    wait_for(lambda: fleet.router.get("/rollout")["percent"] == 1 and fleet.router.workers()[engine.id]["feed"])
    live.sidecar.signal(signal.SIGKILL)
    raises("WarmrouteStaleFeed")
    engine.stop()
    raises("WarmrouteFailedRollout")
    fleet.workers[1].kill()
    raises("WarmrouteLostPin")
    fleet.redis.kill()
    raises("WarmrouteRedisDown")
    fleet.workers[0].kill()
    raises("WarmrouteNoWorker")
