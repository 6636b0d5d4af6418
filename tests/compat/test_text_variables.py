"""Variables that take any text, and that no tour sets, still have their effect."""

import json

import pytest

from tests.compat.engines import WatchedEngine
from tests.compat.versions import CURRENT
from tests.support.processes import wait_for

pytestmark = pytest.mark.compat


def test_a_sidecar_presents_the_engines_key(start):
    engine = start(WatchedEngine())
    start(CURRENT.sidecar(engine, variables={"WARMROUTE_ENGINE_API_KEY": "key"})).ready()
    assert engine.authorizations["/v1/models"] == "Bearer key"


def test_a_router_takes_its_namespace_and_token_from_the_service_account_folder(start, tmp_path):
    api = start(WatchedEngine())  # it has no such route, and only notes the call
    (tmp_path / "namespace").write_text("models")
    (tmp_path / "token").write_text("secret")
    pool = {"kubernetes": {"service": "engines", "api_url": api.url}}
    (tmp_path / "fleet.json").write_text(json.dumps({"version": 1, "models": [{"name": "m", "pools": [pool]}]}))
    start(CURRENT.router("--config", tmp_path / "fleet.json", variables={"WARMROUTE_SERVICE_ACCOUNT_DIR": tmp_path}))
    calls = wait_for(lambda: api.authorizations)
    assert calls == {"/apis/discovery.k8s.io/v1/namespaces/models/endpointslices": "Bearer secret"}


def test_a_router_sends_spans_to_the_collector(start):
    engine, collector = start(WatchedEngine()), start(WatchedEngine())
    variables = {"WARMROUTE_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": 10}
    start(CURRENT.router("--worker-urls", engine.url, variables=variables)).ready().complete("rivers")
    assert list(wait_for(lambda: collector.authorizations)) == ["/v1/traces"]


@pytest.mark.parametrize("flag", ["tls-cert", "tls-key", "worker-ca", "revision", "chat-template"])
def test_a_router_refuses_a_variable_that_it_cannot_use_as_it_does_the_flag(start, tmp_path, flag):
    router = "router", "--worker-urls", start(WatchedEngine()).url, "--port", 0, "--admin-port", 0
    absent = tmp_path / "absent"
    by_flag = CURRENT.run(*router, f"--{flag}", absent)
    by_variable = CURRENT.run(*router, variables={f"WARMROUTE_{flag.upper().replace('-', '_')}": absent})
    assert (by_flag.returncode, by_variable.returncode, by_variable.stderr) == (2, 2, by_flag.stderr)
