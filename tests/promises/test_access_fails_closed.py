"""No empty variable, half-written file, removed key or `apply` opens a port or leaves a revoked key working."""

import os
import ssl
import subprocess
import sys

import httpx
import pytest

from tests.promises.calls import A, B, admin, key, restart, serving, status
from tests.support.mock_kubernetes import make_certificate
from tests.support.processes import Router, run_cli, wait_for
from tests.support.rollouts import model, pool, write_fleet
from tests.support.storing_engine import StoringEngine

MODELS = "models: [{name: m, pools: [{urls: ['http://127.0.0.1:1']}]}]\n"


def tenants(*names, **more):
    return {"tenants": [{"name": name, "api_keys": [f"key-of-{name}"]} for name in names]} | more


def statuses(router):
    return [status(router, each) for each in (A, B, None)]


@pytest.mark.parametrize(
    "left", [{"access": {"tenants": []}}, {}, {"access": {"tenant_header": "Authorization"}}], ids=str
)
def test_revoking_the_last_key_leaves_the_port_closed_until_it_is_opened(start, engine, file, left):
    served = model(pool("a", engine))
    router = start(Router("--config", write_fleet(file, served, access=tenants("a")))).ready()
    assert statuses(router) == [200, 401, 401]
    write_fleet(file, served, **left)
    wait_for(lambda: statuses(router) == [401] * 3)
    assert statuses(restart(router)) == [401] * 3 and "access.open" in router.log
    write_fleet(file, served, access={"open": True})
    wait_for(lambda: statuses(router) == [200] * 3)


def test_a_replaced_process_is_closed_too(start, engine, file):
    served = model(pool("a", engine))
    router = start(Router("--config", write_fleet(file, served, access=tenants("a")), "--processes", 2)).ready()
    write_fleet(file, served)
    wait_for(lambda: all(status(router, A) == 401 for _ in range(10)) and "every request is refused" in router.log)
    subprocess.run(["pkill", "-9", "-P", str(router.process.pid)], check=True)
    wait_for(lambda: router.log.count("starting another") == 2)
    assert {status(router) for _ in range(10)} == {401}


def test_a_key_ends_even_if_the_file_has_errors(start, engine, file):
    served = model(pool("a", engine))
    router = start(Router("--config", write_fleet(file, served, access=tenants("a", "b")))).ready()
    whole = file.read_text()
    for cut in (0, 14, len(whole) // 3):
        errors = router.log.count("the running configuration stays")
        file.write_text(whole[:cut])
        wait_for(lambda: router.log.count("the running configuration stays") > errors)  # noqa: B023
        assert statuses(router) == [200, 200, 401]
    write_fleet(file, served | {"polcy": "x"}, access=tenants("b"))
    wait_for(lambda: statuses(router) == [401, 200, 401])
    write_fleet(file, served, access={"tenants": [{"name": "b", "api_keys": []}]})
    wait_for(lambda: statuses(router) == [401] * 3)


def test_keys_and_tokens_follow_a_mounted_secret(start, file, tmp_path):
    def mount(version, **values):
        """As a kubelet does it: a new folder, and one link swapped."""
        (tmp_path / version).mkdir()
        for name, value in values.items():
            (tmp_path / version / name).write_text(value)
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").replace(tmp_path / "data")

    def admin_statuses():
        return [admin(router, "/stats", method="GET", headers=each).status_code for each in (key("t1"), key("t2"), {})]

    engine = start(StoringEngine(api_key="inner-1"))
    mount("1", client="key-of-a", token="t1", inner="inner-1")
    sections = {
        "access": {"tenants": [{"name": "a", "api_keys": ["${file:data/client}"]}]},
        "listen": {"admin_token": "${file:data/token}"},
        "workers": {"api_key": "${file:data/inner}"},
    }
    router = serving(start(Router("--config", write_fleet(file, model(pool("a", engine)), **sections))))
    assert (statuses(router), admin_statuses()) == ([200, 401, 401], [200, 401, 401])
    engine.api_key = "inner-2"
    mount("2", client="key-of-b", token="t2", inner="inner-2")
    wait_for(lambda: (statuses(router), admin_statuses()) == ([401, 200, 401], [401, 200, 401]))
    mount("3", client="", inner="inner-2")
    wait_for(lambda: (statuses(router), admin_statuses()) == ([401] * 3, [401] * 3))
    mount("4", client="key-of-a", token="t1", inner="inner-2")
    wait_for(lambda: (statuses(router), admin_statuses()) == ([200, 401, 401], [200, 401, 401]))


def test_apply_refuses_a_file_that_it_cannot_carry(start, engine, other_engine, file, tmp_path):
    served, limits = model(pool("a", engine)), {"queue_size": 9}
    router = start(Router("--config", write_fleet(file, served, access=tenants("a", "b"), limits=limits))).ready()
    grown, copy = model(pool("a", engine, other_engine)), tmp_path / "next.yaml"
    for command, sections, named in [
        ("plan", {"access": tenants("b")}, "access"),
        ("apply", {"access": tenants("b")}, "access"),
        ("apply", {"limits": {"queue_size": 1}}, "access, limits.queue_size"),
    ]:
        result = router.cli(command, write_fleet(copy, grown, **sections))
        assert (result.returncode, f"also changes {named}," in result.stderr) == (1, True)
    assert admin(router, "/rollout", {"models": [grown], "access": tenants("b")}).status_code == 400
    assert router.get("/rollout")["revision"] == 1
    result = router.cli("apply", write_fleet(copy, grown))
    assert (result.returncode, "keys stay as they are" in result.stdout) == (0, True)
    assert router.cli("apply", write_fleet(file, grown, access=tenants("b"), limits=limits)).returncode == 0
    assert statuses(router) == [401, 200, 401]


@pytest.mark.parametrize(
    ("variables", "flags", "said"),
    [
        ({"WARMROUTE_API_KEYS": ""}, [], "WARMROUTE_API_KEYS is set but empty"),
        ({"WARMROUTE_API_KEYS": " ,\n"}, [], "WARMROUTE_API_KEYS is set but empty"),
        ({"WARMROUTE_TENANT_HEADER": ""}, [], "WARMROUTE_TENANT_HEADER is set but empty"),
        ({"WARMROUTE_ADMIN_TOKEN": ""}, [], "WARMROUTE_ADMIN_TOKEN is set but empty"),
        ({"WARMROUTE_TLS_CERT": ""}, [], "WARMROUTE_TLS_CERT is set but empty"),
        ({}, ["--tenant-header", ""], "--tenant-header is empty"),
        ({}, ["--admin-token", "$(TOKEN)"], "was not filled in"),
        ({}, ["--api-keys", "a:$KEY"], "was not filled in"),
    ],
)
def test_an_empty_or_unfilled_flag_stops_the_start(variables, flags, said):
    result = run_cli("router", "--worker-urls", "http://127.0.0.1:1", "--port", 0, *flags, env=os.environ | variables)
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("section", "said"),
    [
        (
            "access: {tenant_header: t, tenants: [{name: g, gateway: true, api_keys: ['${NO_KEY:-}']}]}",
            "keys are empty",
        ),
        ("access: {tenant_header: t, tenants: [{name: a, api_keys: '${NO_KEY:-}'}]}", "keys are empty"),
        ("access: {tenants: [{name: a, api_keys: [$SEARCH_KEY]}]}", "was not filled in"),
        ("access: {tenant_header: '${NO_NAME:-}'}", "tenant_header: is empty"),
        ("access:\n  tenants:", "tenants: is empty"),
        ("access:", "access: is empty"),
        ("listen: {admin_token: '${NO_TOKEN:-}'}", "admin_token: is empty"),
        ("listen: {admin_token: $TOKEN}", "was not filled in"),
    ],
)
def test_an_empty_or_unfilled_key_in_the_file_stops_the_start(file, section, said):
    file.write_text(f"version: 1\n{MODELS}{section}\n")
    result = run_cli("router", "--config", file, "--port", 0, "--admin-port", 0)
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


def test_a_renewed_certificate_is_served(start, engine, tmp_path):
    cert, private_key = make_certificate(tmp_path)
    router = start(Router("--worker-urls", engine.url, "--tls-cert", cert, "--tls-key", private_key))

    def trusted():
        url = router.url.replace("http:", "https:")
        return httpx.get(f"{url}/liveness", verify=ssl.create_default_context(cafile=cert), trust_env=False).is_success

    wait_for(trusted)
    make_certificate(tmp_path)
    wait_for(trusted)


@pytest.mark.slow  # it needs the right to make a network namespace
def test_beyond_loopback_the_admin_token_travels_under_tls(tmp_path):
    cert, private_key = make_certificate(tmp_path)
    script = f"""
from tests.support.processes import *
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
with Router("--worker-urls", "http://127.0.0.1:1", "--host", "0.0.0.0", "--admin-token", "t",
            "--tls-cert", {str(cert)!r}, "--tls-key", {str(private_key)!r}) as router:
    wait_for(lambda: "admin at https://" in router.log)
    print(router.cli("status", "--admin-token", "t").returncode)
    router.admin_url = router.admin_url.replace("http:", "https:")
    print(router.cli("status", "--admin-token", "t", "--admin-ca", {str(cert)!r}, "--json").stdout[:1])
"""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stdout.split()[:2] == ["2", "{"], result.stderr  # the router's log follows
