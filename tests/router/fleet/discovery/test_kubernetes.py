import asyncio
import json
from types import SimpleNamespace

import pytest

from router.config.schema import KubernetesSource
from router.fleet.discovery import kubernetes, kubernetes_watch
from tests.support.mock_kubernetes import MockKubernetes, Reports, endpoint, make_certificate
from tests.support.processes import free_port

A, B, C = "192.0.2.1", "192.0.2.2", "192.0.2.3"


def urls(port=8000, **hosts):
    return {f"http://{host}:{port}": state for state, listed in hosts.items() for host in listed}


@pytest.fixture(autouse=True)
def account(tmp_path, monkeypatch):
    """An empty service-account folder and no cluster, wherever the tests run."""
    monkeypatch.setenv("WARMROUTE_SERVICE_ACCOUNT_DIR", str(tmp_path))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(kubernetes_watch, "MIN_BACKOFF_S", 0.01)
    monkeypatch.setattr(kubernetes_watch, "MAX_BACKOFF_S", 0.05)
    return tmp_path


@pytest.fixture
async def api():
    async with MockKubernetes() as server:
        server.put("one", [endpoint(A, "a"), endpoint(B, "b")])
        yield server


@pytest.fixture
async def watch(api):
    tasks = []

    def start(reports=None, **fields):
        reports = reports or Reports()
        spec = KubernetesSource(**{"service": "engines", "namespace": "llm", "api_url": api.url} | fields)
        tasks.append(asyncio.create_task(kubernetes.watch_kubernetes(spec, reports)))
        return reports

    yield start
    for task in tasks:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_it_follows_a_pod_through_its_life(api, watch):
    api.put("other", [endpoint("192.0.2.9")], service="database")
    reports = watch()
    await reports.show(urls(ready=[A, B]))
    for conditions, state in [
        ({"ready": False, "serving": False}, "unready"),
        ({"ready": True}, "ready"),
        ({"ready": True, "serving": False}, "unready"),  # publishNotReadyAddresses
        ({"ready": False, "serving": True, "terminating": True}, "terminating"),
        ({"ready": False, "serving": False, "terminating": True}, "stopping"),
    ]:
        api.put("two", [endpoint(C, "c", **conditions)])
        await reports.show(urls(ready=[A, B]) | urls(**{state: [C]}))
    api.delete("two")
    await reports.show(urls(ready=[A, B]))
    assert (api.lists, len(reports.calls), reports.problem) == (1, 7, None)


@pytest.mark.parametrize("fault", ["cut", "end", "freeze", b"not json\n", b'{"type": "ADDED", "object": 3}\n'])
async def test_a_pod_that_went_while_the_watch_was_broken_is_removed(api, watch, monkeypatch, fault):
    monkeypatch.setattr(kubernetes_watch, "WATCH_S", 1 if fault == "freeze" else 30)
    monkeypatch.setattr(kubernetes_watch, "WATCH_GRACE_S", 0.1)
    reports = watch()
    await reports.until(lambda: api.watching)
    api.send(fault)
    api.send("freeze")
    api.put("one", [endpoint(B, "b"), endpoint(None, "new", ready=False), {"addresses": None}])
    api.compact()
    await reports.until(lambda: (reports.workers, reports.problem) == (urls(ready=[B]), None))
    assert api.lists >= 2
    api.put("one", [endpoint(None, "new")], ports=())
    await reports.say("the service llm/engines has no endpoints")
    assert reports.workers == {}


@pytest.mark.parametrize("in_stream", [True, False])
async def test_it_lists_again_on_410(api, watch, monkeypatch, in_stream):
    monkeypatch.setattr(kubernetes_watch, "WATCH_S", 0.2)
    api.gone_in_stream = in_stream
    reports = watch()
    await reports.until(lambda: api.watching)
    api.put("other", [], service="database")  # the version moves on, unseen by this watch
    api.compact()
    await reports.until(lambda: api.lists == 2)
    api.delete("one")
    await reports.say("has no EndpointSlices")
    assert [problem for _, problem in reports.calls[:-1]] == [None]


async def test_a_watch_that_ran_its_time_resumes_from_the_bookmark_with_the_new_token(api, watch, account, monkeypatch):
    monkeypatch.setattr(kubernetes_watch, "WATCH_S", 0.4)
    api.token = "first"
    (account / "token").write_text("first\n")
    reports = watch()
    await reports.until(lambda: api.watching)
    version = api.bookmark()
    api.token = "second"
    (account / "token").write_text("second")
    await reports.until(lambda: api.requests[-1].get("resourceVersion") == version)
    api.put("one", [endpoint(A)])
    await reports.show(urls(ready=[A]))
    assert (api.lists, api.requests[-1]["allowWatchBookmarks"], len(reports.calls)) == (1, "true", 2)


async def test_pages_are_reported_together_and_an_event_may_come_in_pieces(api, watch):
    api.page_size = 1
    api.put("two", [endpoint(B, "b")])
    api.put("three", [endpoint(C, "c")])
    reports = watch()
    await reports.until(lambda: api.watching)
    assert (reports.workers, len(reports.calls)) == (urls(ready=[A, B, C]), 1)
    for byte in json.dumps({"type": "DELETED", "object": {"metadata": {"name": "one"}}}).encode() + b"\n":
        api.send(bytes([byte]))
    await reports.show(urls(ready=[B, C]))


async def test_each_pod_and_each_address_counts_once(api, watch):
    api.put("0-six", [endpoint("2001:db8::1", "a"), endpoint("2001:DB8:0::7", "only-six")], address_type="IPv6")
    api.put("named", [endpoint("worker.localhost")], address_type="FQDN")
    api.put("moving", [endpoint(B, "b", terminating=True), endpoint(A, "had-this-address", terminating=True)])
    await watch().show(urls(ready=[A, "[2001:db8::7]", "worker.localhost"], terminating=[B]))


async def test_ports_go_by_name_or_number_and_are_never_guessed(api, watch):
    api.put("one", [endpoint(A)], ports=[("metrics", 9090), ("http", 8000)])
    api.put("two", [endpoint(B)], ports=[("metrics", 9090), ("http", 8100)])
    await watch(port="http").show(urls(ready=[A]) | urls(8100, ready=[B]))
    await watch(port=443, scheme="https").show({f"https://{A}": "ready", f"https://{B}": "ready"})
    await watch().say("set `kubernetes.port`; its TCP ports: metrics (9090), http")
    await watch(port="grpc").say("no port is named grpc")


async def test_refusals_are_named_and_keep_the_workers(api, watch, account):
    (account / "token").write_text("s3cret")
    api.verbs = {"list"}
    reports = watch()
    await reports.until(lambda: api.lists > 3)
    assert "verbs list and watch on endpointslices" in reports.problem
    assert len(reports.calls) == 2  # each new list does not clear the problem
    api.token = "another"
    api.verbs = {"list", "watch"}
    await reports.say(f"refused the token in {account / 'token'} (401)")
    (account / "token").write_text("s3cret\nand more")
    await reports.say("must hold a token and nothing else")
    assert (reports.workers, "s3cret" in str(reports.calls)) == (urls(ready=[A, B]), False)
    (account / "token").write_text("another")
    await reports.until(lambda: reports.problem is None)


async def test_in_a_pod_everything_has_a_default_and_no_proxy_is_used(watch, account, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("no_proxy", "")
    reports = watch(api_url=None, namespace=None)
    await reports.say("not in a Kubernetes cluster")
    async with MockKubernetes("prod", make_certificate(account)) as api:
        api.token = "pod"
        api.put("one", [endpoint(A)])
        (account / "ca.crt").rename(account / "later")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        await reports.say("automountServiceAccountToken")
        (account / "token").write_text("pod")
        await reports.say("set `kubernetes.namespace`")
        (account / "namespace").write_text("prod")
        await reports.say("check `ca_file`")
        (account / "later").rename(account / "ca.crt")
        await reports.until(lambda: (reports.workers, reports.problem) == (urls(ready=[A]), None))
    await reports.say("cannot connect to the Kubernetes API at 127.0.0.1")
    assert reports.workers == urls(ready=[A])


async def test_a_server_that_accepts_and_never_answers_times_out(watch, monkeypatch):
    monkeypatch.setattr(kubernetes_watch, "LIST_TIMEOUT_S", 0.1)
    held = []
    async with await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1", 0) as server:
        reports = watch(api_url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await reports.until(lambda: len(held) > 1)
        assert reports.calls == [(None, "the Kubernetes API did not answer in time")]
        for writer in held:
            writer.close()


async def test_an_endless_event_is_cut_off(api, watch, monkeypatch):
    monkeypatch.setattr(kubernetes_watch, "MAX_MESSAGE_BYTES", 1 << 20)
    reports = watch()
    await reports.until(lambda: api.watching)
    api.send(b" " * (2 << 20))
    await reports.until(lambda: any("over 1 MiB" in (problem or "") for _, problem in reports.calls))


async def test_a_report_that_raises_does_not_end_the_watch(api, watch):
    class FailsOnce(Reports):
        def __call__(self, workers, problem):
            self.calls.append(None)
            assert len(self.calls) > 1
            super().__call__(workers, problem)

    await watch(FailsOnce()).show(urls(ready=[A, B]))


@pytest.mark.parametrize(("header", "wait_s"), [("8", 8), ("soon", 0), ("-1", 0), ("99999", 300), (None, 5)])
async def test_it_waits_as_long_as_a_busy_api_server_asks(api, watch, monkeypatch, header, wait_s):
    waits = []

    async def sleep(seconds):
        waits.append(int(seconds))

    monkeypatch.setattr(kubernetes_watch, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    api.retry_after = header
    reports = watch()
    await reports.until(lambda: api.watching)
    if header is None:
        api.send({"type": "ERROR", "object": {"metadata": {}, "code": 429, "details": {"retryAfterSeconds": 5}}})
    await reports.until(lambda: waits)
    assert waits == [wait_s]
