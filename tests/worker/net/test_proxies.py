import pytest

from worker.net.proxies import proxy_for

PROXY = "http://proxy.example:3128"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("http_proxy", PROXY)
    monkeypatch.setenv(
        "no_proxy", "fd00::/8, 192.0.2.0/24,.svc.example,*.pods.example,admin.example:29000,[2001:db8::1]:80"
    )


@pytest.mark.parametrize(
    "host",
    [
        *("127.0.0.1:29000", "127.8.0.1", "localhost:1", "[::1]:29000", "0.0.0.0:29000"),
        *("[fd00::7]:8000", "192.0.2.9", "a.svc.example", "svc.example", "b.pods.example", "admin.example:29000"),
        "[2001:db8::1]",
    ],
)
def test_this_machine_and_the_exceptions_are_reached_directly(host):
    assert proxy_for(f"http://{host}/status") is None


@pytest.mark.parametrize("host", ["198.51.100.1", "[2001:db8::2]", "notsvc.example", "admin.example:1"])
def test_any_other_host_is_reached_through_the_proxy(host):
    assert proxy_for(f"http://{host}/status") == PROXY
