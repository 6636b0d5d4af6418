"""Installs the chart, and runs the pods that the real controllers make of it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.kubernetes.calls import Gateway, chat
from tests.kubernetes.cluster import released_chart
from tests.kubernetes.kubelet import ROUTER_IMAGE, WORKER_IMAGE
from tests.kubernetes.sandbox import ROOT
from tests.support.processes import http, wait_for

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(600)]

MODELS = {"persistentVolumeClaim": {"claimName": "models"}}
CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def values(kind, replicas=2, routers=1, **more):
    engine = {"kind": kind, "image": WORKER_IMAGE if kind == "worker" else kind, "replicas": replicas, "warmSeconds": 3}
    return {
        "image": ROUTER_IMAGE,
        "model": {"source": "/models", "volume": MODELS},
        "shutdownDelaySeconds": 2,
        "gateway": {"replicas": routers},
        "engine": engine,
    } | more


def gateways(kubelet, count=1):
    token = kubelet.secret("warmroute", "admin-token")
    return [Gateway(pod.address, token) for pod in kubelet.running("gateway", count)]


def names(pods):
    return [pod.name for pod in pods]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "worker"])
def test_the_gateway_and_its_engines_serve_from_cache_and_stop_cleanly(cluster, namespace, kubelet, kind):
    cluster.install(namespace, values(kind, routers=2))
    engines, (one, two) = kubelet.running("engine", 2), gateways(kubelet, 2)
    for gateway in (one, two):
        gateway.follows(names(engines))
    one.check_hits(two)

    home = one.post(chat("bees"), **{"x-session-id": "s"}).headers["x-warmroute-worker"]
    wait_for(lambda: two.get("/stats")["sessions"] == 1)
    reply = two.post(chat("moss"), **{"x-session-id": "s"})
    assert (reply.headers["x-warmroute-worker"], reply.headers["x-warmroute-reason"]) == (home, "session")

    pods = list(kubelet.pods.values())
    assert all(pod.probe(name, "livenessProbe") for pod in pods for name in pod.containers)
    assert http.get(f"{one.admin_url}/workers").status_code == 401
    assert http.get(f"http://{engines[0].address}:{8000 if kind == 'worker' else 8001}/cache/stats").status_code == 401
    doctor = kubelet.running("gateway", 2)[0].execute("router", "warmroute", "doctor")
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr

    cluster.run("kubectl", "scale", "--namespace", namespace, "deployments", "--all", "--replicas=0")
    wait_for(lambda: not kubelet.call("GET", "pods")["items"], 120)
    assert [pod.exit_codes for pod in pods] == [dict.fromkeys(pod.containers, 0) for pod in pods]


def test_the_router_follows_endpoints_and_a_restart_of_the_api_server(cluster, namespace, kubelet):
    def scale(replicas):
        deployment = "deployment/warmroute-engine-main"
        cluster.run("kubectl", "scale", "--namespace", namespace, deployment, f"--replicas={replicas}")

    cluster.install(namespace, values("vllm", replicas=1))
    (first,), (gateway,) = kubelet.running("engine", 1), gateways(kubelet)
    gateway.follows([first.name])
    scale(2)
    (second,) = set(kubelet.running("engine", 2)) - {first}
    gateway.follows([first.name, second.name])

    first.may_stop.clear()
    kubelet.call("DELETE", f"pods/{first.name}")
    wait_for(lambda: gateway.states()[first.name] == "draining")
    assert {gateway.post(chat(number)).headers["x-warmroute-worker"] for number in range(8)} == {second.name}
    first.may_stop.set()
    wait_for(lambda: first.exit_codes)
    (third,) = set(kubelet.running("engine", 2)) - {second}
    gateway.follows([second.name, third.name])

    cluster.server.kill()
    try:
        served = {gateway.post(chat(f"outage {number}")).headers["x-warmroute-worker"] for number in range(20)}
        assert served == {second.name, third.name}
    finally:
        cluster.server.start()
        cluster.ready()
    scale(1)
    gateway.follows(names(kubelet.running("engine", 1)))


def test_an_update_with_no_spare_gpu_fails_no_request_and_keeps_the_prefix_cached(cluster, namespace, kubelet):
    settings = values("vllm")
    cluster.install(namespace, settings)
    old, (gateway,) = kubelet.running("engine", 2), gateways(kubelet)
    gateway.follows(names(old))
    secret, done, first_replies = cluster.get(namespace, "secret/warmroute")["data"], threading.Event(), {}

    def converse():
        for number in range(100_000):
            body = chat("tides")
            body["messages"][1]["content"] = f"{number} " * 80
            reply = gateway.post(body)
            first_replies.setdefault(reply.headers["x-warmroute-worker"], reply.json()["usage"])
            if done.wait(0.05):
                return

    with ThreadPoolExecutor(1) as threads:
        traffic = threads.submit(converse)
        try:
            wait_for(lambda: gateway.get("/stats")["requests"].get("served", 0) > 20)
            settings["engine"]["podAnnotations"] = {"revision": "2"}
            cluster.install(namespace, settings)
            wait_for(lambda: all(pod.exit_codes for pod in old), 180)
            new = kubelet.running("engine", 2)
            gateway.follows(names(new))
        finally:
            done.set()
        traffic.result()
    served_by_new = [first_replies[name] for name in names(new) if name in first_replies]
    assert served_by_new and all(usage["prompt_tokens_details"]["cached_tokens"] > 256 for usage in served_by_new)
    assert cluster.get(namespace, "secret/warmroute")["data"] == secret


def test_new_weights_start_a_gated_rollout_and_restart_no_router(cluster, namespace, kubelet):
    settings = values("vllm", replicas=1, pools=[{"name": "blue", "weight": 100}, {"name": "green", "weight": 0}])
    settings["model"]["settings"] = {"rollout": {"steps": [50, 100], "step_s": 1, "gates": {"max_ttft_ratio": 1000}}}
    cluster.install(namespace, settings)
    (blue,), (green,), (gateway,) = kubelet.running("blue", 1), kubelet.running("green", 1), gateways(kubelet)
    gateway.follows([blue.name, green.name])
    assert {gateway.post(chat(number)).headers["x-warmroute-worker"] for number in range(30)} == {blue.name}

    revision, topics = gateway.get("/rollout")["revision"], iter(range(100, 100_000))
    cluster.install(namespace, settings | {"pools": [{"name": "blue", "weight": 0}, {"name": "green", "weight": 100}]})
    wait_for(lambda: gateway.get("/rollout")["target"])
    wait_for(lambda: gateway.post(chat(next(topics))) and gateway.get("/rollout")["revision"] > revision, 120)
    assert {gateway.post(chat(number)).headers["x-warmroute-worker"] for number in range(30)} == {green.name}


def test_a_pin_outlasts_every_router_and_redis(cluster, namespace, kubelet):
    def scale(replicas):
        deployments = ["deployment/warmroute-gateway", "deployment/warmroute-redis"]
        cluster.run("kubectl", "scale", "--namespace", namespace, *deployments, f"--replicas={replicas}")

    cluster.install(namespace, values("vllm", replicas=1))
    engines, (gateway,) = kubelet.running("engine", 1), gateways(kubelet)
    gateway.follows(names(engines))
    gateway.add_pin("tides")
    scale(0)
    wait_for(lambda: len(kubelet.call("GET", "pods")["items"]) == 1, 120)
    scale(1)
    (gateway,) = gateways(kubelet)
    wait_for(lambda: gateway.pin_names() == ["tides"], 60)


def test_an_upgrade_from_the_released_chart_keeps_a_pin_if_the_routers_go_last(cluster, namespace, kubelet, tmp_path):
    def rollout(verb, name):
        cluster.run("kubectl", "rollout", verb, "--namespace", namespace, f"deployment/warmroute-{name}")

    settings = values("vllm", replicas=1)
    cluster.helm(namespace, "install", "warmroute", values=settings, chart=released_chart(tmp_path))
    engines, (gateway,) = kubelet.running("engine", 1), gateways(kubelet)
    gateway.follows(names(engines))
    gateway.add_pin("tides")
    (old_router,) = kubelet.running("gateway", 1)

    rollout("pause", "gateway")
    cluster.install(namespace, settings)
    rollout("status", "redis")
    rollout("status", "engine-main")
    rollout("resume", "gateway")
    wait_for(lambda: old_router.exit_codes, 120)
    (gateway,) = gateways(kubelet)
    gateway.follows(names(kubelet.running("engine", 1)))
    assert gateway.pin_names() == ["tides"]


@pytest.mark.parametrize("kind", ["vllm", "worker"])
def test_changed_secrets_take_effect_with_no_restart(cluster, namespace, kubelet, kind):
    def patch(data):
        body = json.dumps({"data": data} if None in data.values() else {"stringData": data})
        cluster.run("kubectl", "patch", "--namespace", namespace, "secret/mine", "--type=merge", "--patch", body)

    def statuses(version):
        """Of a call with each secret. The chat passes only if the router has the engine's key too."""
        headers = {name: {"Authorization": f"Bearer {name}-{version}"} for name in secrets}
        return [
            http.get(f"{feed_url}/cache/blocks", headers=headers["worker-admin-token"]).status_code,
            http.get(f"{gateway.admin_url}/workers", headers=headers["admin-token"]).status_code,
            http.post(f"{gateway.url}/v1/chat/completions", json=chat("tides"), headers=headers["search"]).status_code,
        ]

    secrets = ["admin-token", "worker-admin-token", "search", "engine"]
    data = {name: f"{name}-1" for name in secrets} | {"redis-password": "p"}
    cluster.apply(namespace, {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}, "stringData": data})
    named = {"existing": "mine", "apiKeys": {"name": "mine", "tenants": ["search"]}}
    named["engineApiKey"] = {"name": "mine", "key": "engine"}
    cluster.install(namespace, values(kind, replicas=1, secrets=named))
    (engine,), (router,) = kubelet.running("engine", 1), kubelet.running("gateway", 1)
    gateway = Gateway(router.address, "admin-token-1")
    feed_url = f"http://{engine.address}:{8000 if kind == 'worker' else 8001}"
    gateway.follows([engine.name])
    assert (statuses(1), statuses(2)) == ([200] * 3, [401] * 3)

    patch({name: f"{name}-2" for name in secrets})
    wait_for(lambda: (statuses(1), statuses(2)) == ([401] * 3, [200] * 3))
    assert router.execute("router", "warmroute", "status").returncode == 0
    patch(dict.fromkeys(secrets))
    wait_for(lambda: statuses(2) == [401] * 3)


def own_engines(kind):
    labels = {"app": "my-engines"}
    command = ["vllm", "serve"] if kind == "vllm" else ["python3", "-m", "sglang.launch_server"]
    args = ["/models" if kind == "vllm" else "--model-path=/models", "--host=0.0.0.0", "--served-model-name=chat"]
    port = {"name": "http", "containerPort": 8000 if kind == "vllm" else 30000}
    engine = {"name": "mine", "image": kind, "command": command, "args": args, "securityContext": CONFINED}
    engine |= {"ports": [port], "readinessProbe": {"httpGet": {"path": "/health", "port": "http"}}}
    engine |= {"volumeMounts": [{"name": "models", "mountPath": "/models"}]}
    security = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
    pod = {"containers": [engine], "volumes": [{"name": "models"} | MODELS], "securityContext": security}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "strategy": {"type": "Recreate"}}
    spec["template"] = {"metadata": {"labels": labels}, "spec": pod}
    service = {"selector": labels, "ports": [{"port": 80, "targetPort": port["containerPort"]}]}
    return (
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "my-engines"}, "spec": spec},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "my-engines"}, "spec": service},
    )


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_patched_deployment_joins_the_fleet(cluster, namespace, kubelet, kind):
    cluster.install(namespace, values(kind, pools=[{"name": "main", "service": "my-engines", "feedPort": 8001}]))
    cluster.apply(namespace, *own_engines(kind))
    target = ["--namespace", namespace, "--warnings-as-errors", "deployment/my-engines"]
    for name, form in (("sidecar", "strategic"), (kind, "json"), ("no-spare-gpu", "strategic")):
        cluster.run("kubectl", "patch", *target, f"--type={form}", f"--patch-file={ROOT}/deploy/patch/{name}.yaml")
    cluster.run("kubectl", "scale", *target, "--replicas=2")
    (gateway,) = gateways(kubelet)
    gateway.follows(names(kubelet.running("my-engines", 2)))
    gateway.check_hits(gateway)


def test_an_application_calls_its_own_router_which_uses_the_operators_redis_and_secret(cluster, namespace, kubelet):
    settings = values("vllm", gateway={"enabled": False})
    redis = [each for each in cluster.render(namespace, settings) if each["metadata"]["name"] == "warmroute-redis"]
    redis = yaml.safe_load(json.dumps(redis).replace("warmroute", "theirs"))
    tokens = {"admin-token": "a", "worker-admin-token": "w", "redis-password": "p", "url": "redis://:p@theirs-redis"}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "theirs"}, "stringData": tokens}
    cluster.apply(namespace, secret, *redis)
    settings["secrets"] = {"existing": "theirs", "redisUrl": {"name": "theirs", "key": "url"}}
    settings["client"] = {"enabled": True, "container": {"image": "app", "command": ["sleep", "infinity"]}}
    cluster.install(namespace, settings)
    (pod,), engines = kubelet.running("client", 1), kubelet.running("engine", 2)

    def ask(container, program):
        done = pod.execute(container, "python", "-c", program)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    workers = "httpx.get('http://127.0.0.1:29000/workers', headers={'Authorization': 'Bearer a'}).json()['workers']"
    program = f"import httpx; print(sum((w['state'], w['feed']) == ('ready', 'redis') for w in {workers}))"
    wait_for(lambda: ask("router", program) == "2", 120)
    call = f"openai.OpenAI(api_key='none').chat.completions.with_raw_response.create(**{chat('tides')})"
    assert ask("app", f"import openai; print({call}.headers['x-warmroute-worker'])") in names(engines)
    assert pod.probe("router", "livenessProbe")
    has_token = "import os; print(os.path.exists('/var/run/secrets/kubernetes.io/serviceaccount/token'))"
    assert (ask("router", has_token), ask("app", has_token)) == ("True", "False")
    with pytest.raises(httpx.ConnectError):
        http.get(f"http://{pod.address}:30000/liveness")
    assert kubelet.running("redis", 1)[0].name.startswith("theirs")
