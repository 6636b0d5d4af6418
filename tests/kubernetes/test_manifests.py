"""What the chart renders, as a real API server judges it."""

import json
import re

import pytest
import yaml

from router.config.reader import read_fleet_file
from tests.kubernetes.cluster import released_chart
from tests.kubernetes.sandbox import ROOT

pytestmark = pytest.mark.kubernetes

EXAMPLES = ROOT / "deploy/examples"
SHAPES = {path.name.partition(".")[0]: yaml.safe_load(path.read_text()) for path in EXAMPLES.glob("*.values.yaml")}
LEAST = {"image": "router", "engine": {"image": "engine"}}
SHAPES["least"] = LEAST
SHAPES["everything"] = SHAPES["vllm"] | {
    "ipv6": True,
    "drainSeconds": 2_000_000,  # which Helm would print with an exponent
    "shutdownDelaySeconds": 0,
    "model": {"name": "no", "source": "/models/a: b", "volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "fleet": {"sessions": {"cookie": True, "limit": 5_000_000}, "limits": {"queue_size": 10}},
    "secrets": {"engineApiKey": {"name": "api", "key": "key"}},
    "gateway": {"service": {"type": "LoadBalancer"}, "pod": {"nodeSelector": {"disk": "ssd"}}},
    "client": {"enabled": True, "container": {"image": "app"}, "volumes": [{"name": "data", "emptyDir": {}}]},
    "pools": [
        {"name": "1", "engine": {"kind": "sglang", "cacheVolume": {"persistentVolumeClaim": {"claimName": "cache"}}}},
        {"name": "sixteen-letters0", "engine": {"gpus": 0, "replicas": 0, "autoscaling": {"enabled": False}}},
    ],
}
DRY_RUN = ["--dry-run=server"]


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


@pytest.mark.parametrize("release", ["warmroute", "a" * 53])
@pytest.mark.parametrize("shape", sorted(SHAPES))
def test_every_shape_passes_strict_validation_and_the_restricted_standard(cluster, namespace, tmp_path, shape, release):
    cluster.helm(namespace, "lint", "--strict", values=SHAPES[shape])
    objects = cluster.render(namespace, SHAPES[shape], release)
    built_in = [each for each in objects if each["kind"] not in ("ServiceMonitor", "PrometheusRule")]
    assert len(cluster.apply(namespace, *built_in, flags=DRY_RUN).stdout.splitlines()) == len(built_in)
    (config,) = of_kind(objects, "ConfigMap").values()
    for name in re.findall(r"file:/etc/(.*?)}", config["data"]["fleet.yaml"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "fleet.yaml").write_text(config["data"]["fleet.yaml"].replace("file:/etc/", "file:"))
    assert read_fleet_file(tmp_path / "fleet.yaml").workers.stream_usage


def test_that_validation_refuses_a_misspelt_field_and_a_privileged_pod(cluster, namespace):
    text = json.dumps(of_kind(cluster.render(namespace, LEAST), "Deployment")["warmroute-gateway"])
    for old, new, cause in (("startupProbe", "startProbe", "unknown field"), ('["ALL"]', "[]", "PodSecurity")):
        refusal = cluster.apply(namespace, json.loads(text.replace(old, new)), flags=DRY_RUN, check=False)
        assert refusal.returncode and cause in refusal.stderr


def test_the_ingress_is_valid(cluster, namespace):
    ingress = yaml.safe_load((EXAMPLES / "ingress.yaml").read_text())
    assert "created" in cluster.apply(namespace, ingress, flags=DRY_RUN).stdout


def test_the_account_may_only_list_and_watch_endpoint_slices(cluster, namespace):
    def rights(account, where):
        flags = ["--list", "--no-headers", "--namespace", where, f"--as=system:serviceaccount:{namespace}:{account}"]
        return {" ".join(line.split()) for line in cluster.run("kubectl", "auth", "can-i", *flags).stdout.splitlines()}

    cluster.install(namespace, LEAST)
    (added,) = rights("warmroute", namespace) - rights("default", namespace)
    assert added == "endpointslices.discovery.k8s.io [] [] [list watch]"
    assert rights("warmroute", "default") == rights("default", "default")


@pytest.mark.parametrize("kind", ["vllm", "sglang", "worker"])
@pytest.mark.parametrize(("given", "delay_s", "drain_s"), [({}, 5, 120), ({"drainSeconds": 900}, 5, 900)])
def test_grace_periods_cover_the_drain(cluster, namespace, kind, given, delay_s, drain_s):
    client = {"enabled": True, "container": {"image": "app"}}
    objects = cluster.render(namespace, LEAST | given | {"engine": {"image": "e", "kind": kind}, "client": client})
    pods = pods_of(objects)
    gateway, engines, app = (pods[f"warmroute-{name}"] for name in ("gateway", "engine-main", "client"))
    assert all(pod["terminationGracePeriodSeconds"] >= delay_s + drain_s + 10 for pod in (gateway, engines, app))
    assert {f"--shutdown-delay-s={delay_s}", f"--drain-s={drain_s}"} <= set(gateway["containers"][0]["args"])
    (engine,) = engines["containers"]
    assert engine["lifecycle"]["preStop"]["sleep"]["seconds"] == delay_s
    limits = {"vllm": {f"--shutdown-timeout={drain_s}"}, "worker": {f"--drain-s={drain_s}"}, "sglang": set()}
    assert limits[kind] <= set(engine["args"])
    assert [each["restartPolicy"] for each in engines.get("initContainers", ())] == ["Always"] * (kind != "worker")


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ({"kind": "vllm"}, []),
        ({"kind": "vllm", "blockSize": 64}, ["--block-size=64"]),
        ({"kind": "sglang"}, ["--page-size=64"]),
        ({"kind": "sglang", "blockSize": "auto"}, []),
        ({"kind": "worker"}, ["--block-size=64"]),
        ({"kind": "worker", "blockSize": 16}, ["--block-size=16"]),
    ],
)
def test_only_vllm_chooses_its_block_size_by_default(cluster, namespace, engine, expected):
    objects = cluster.render(namespace, LEAST | {"pools": [{"name": "main", "engine": engine}]})
    (container,) = of_kind(objects, "Deployment")["warmroute-engine-main"]["spec"]["template"]["spec"]["containers"]
    assert [flag for flag in container["args"] if "-size=" in flag] == expected


@pytest.mark.parametrize(("model", "expected"), [({}, None), ({"tokenizer": "engine"}, "engine")])
def test_the_fleet_file_names_a_tokenizer_mode_only_if_it_is_not_auto(cluster, namespace, model, expected):
    (config,) = of_kind(cluster.render(namespace, LEAST | {"model": model}), "ConfigMap").values()
    assert yaml.safe_load(config["data"]["fleet.yaml"])["models"][0].get("tokenizer") == expected


def test_a_pool_overrides_the_defaults_even_with_zero(cluster, namespace):
    objects = cluster.render(namespace, SHAPES["everything"])
    engines = {name: each["spec"] for name, each in of_kind(objects, "Deployment").items() if "engine" in name}
    limits = [each["template"]["spec"]["containers"][0]["resources"].get("limits") for each in engines.values()]
    assert limits == [{"nvidia.com/gpu": 1}, None]
    assert [each.get("replicas") for each in engines.values()] == [None, 0]
    assert list(of_kind(objects, "HorizontalPodAutoscaler")) == ["warmroute-engine-1"]


def test_selectors_and_ports_lead_to_the_right_pods(cluster, namespace):
    objects = cluster.render(namespace, SHAPES["everything"])
    templates = {name: each["spec"]["template"] for name, each in of_kind(objects, "Deployment").items()}

    def selected(selector):
        labels = selector["matchLabels"].items()
        return {name.split("-")[1] for name, pod in templates.items() if labels <= pod["metadata"]["labels"].items()}

    admitted = {}
    for policy in of_kind(objects, "NetworkPolicy").values():
        (target,) = selected(policy["spec"]["podSelector"])
        for rule in policy["spec"]["ingress"]:
            peers = [selected(each["podSelector"]) for each in rule["from"] if each.get("podSelector")]
            admitted |= {(target, each["port"]): set().union(*peers) for each in rule["ports"]}
    routers = {"gateway", "client"}
    assert admitted["engine", 8000] == admitted["engine", 8001] == routers
    assert (admitted["redis", 6379], admitted["gateway", 29000]) == (routers | {"engine"}, set())
    budgets = [selected(each["spec"]["selector"]) for each in of_kind(objects, "PodDisruptionBudget").values()]
    assert budgets == [{"engine"}, {"engine"}, {"gateway"}]
    assert all(pod["spec"]["imagePullSecrets"] == [{"name": "registry-login"}] for pod in templates.values())

    monitor = of_kind(objects, "ServiceMonitor")["warmroute"]["spec"]
    (expression,), scraped = monitor["selector"]["matchExpressions"], set()
    for name, service in of_kind(objects, "Service").items():
        labels = service["metadata"]["labels"]
        if monitor["selector"]["matchLabels"].items() <= labels.items():
            ports = {each["name"] for each in service["spec"]["ports"]} & {e["port"] for e in monitor["endpoints"]}
            scraped |= {
                (name.split("-")[1], port) for port in ports if labels[expression["key"]] in expression["values"]
            }
    assert scraped == {("admin", "admin"), ("engine", "http"), ("engine", "feed")}


def pods_of(objects):
    return {name: each["spec"]["template"]["spec"] for name, each in of_kind(objects, "Deployment").items()}


def containers(pod):
    return pod.get("initContainers", []) + pod["containers"]


@pytest.mark.parametrize("kind", ["vllm", "worker"])
def test_tokens_are_files_and_no_engine_gets_the_routers(cluster, namespace, kind):
    secrets = {"engineApiKey": {"name": "api", "key": "key"}, "apiKeys": {"name": "keys", "tenants": ["a"]}}
    client = {"enabled": True, "container": {"image": "app"}}
    values = LEAST | {"secrets": secrets, "client": client, "engine": {"image": "e", "kind": kind}}
    pods = pods_of(cluster.render(namespace, values))
    variables = [each for pod in pods.values() for container in containers(pod) for each in container["env"]]
    from_secrets = {each["name"] for each in variables if "secretKeyRef" in each.get("valueFrom", {})}
    assert from_secrets == {"REDIS_PASSWORD"} | ({"VLLM_API_KEY"} if kind == "vllm" else set())
    assert all(each.get("value") or each["valueFrom"] for each in variables)
    engine = json.dumps(pods["warmroute-engine-main"])
    assert set(re.findall(r"[\w-]*admin-token", engine)) == {"worker-admin-token"} and '"keys"' not in engine
    assert "volumeMounts" not in pods["warmroute-client"]["containers"][0]


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({}, "default"),
        ({"fleetName": "123"}, "123"),
        ({"secrets": {"redisUrl": {"name": "redis", "key": "url"}}}, None),
        ({"secrets": {"redisUrl": {"name": "redis", "key": "url"}}, "fleetName": "blue"}, "blue"),
    ],
)
def test_whatever_uses_redis_has_the_fleets_name(cluster, namespace, values, name):
    pools = [{"name": "stock"}, {"name": "own", "engine": {"kind": "worker"}}]
    pods = pods_of(cluster.render(namespace, LEAST | values | {"pools": pools})).values()
    variables = [{each["name"]: each.get("value") for each in one["env"]} for pod in pods for one in containers(pod)]
    assert [each.get("WARMROUTE_FLEET") for each in variables if "WARMROUTE_REDIS_URL" in each] == [name] * 3


def test_redis_gets_a_claim_unless_it_is_given_a_volume(cluster, namespace):
    objects = cluster.render(namespace, LEAST | {"redis": {"storageClass": "fast", "storage": "1Gi"}})
    claim = of_kind(objects, "PersistentVolumeClaim")["warmroute-redis"]["spec"]
    assert (claim["storageClassName"], claim["resources"]["requests"]["storage"]) == ("fast", "1Gi")
    objects = cluster.render(namespace, LEAST | {"redis": {"volume": {"emptyDir": {}}}})
    assert not of_kind(objects, "PersistentVolumeClaim")
    assert pods_of(objects)["warmroute-redis"]["volumes"] == [{"name": "data", "emptyDir": {}}]


def test_a_gateway_with_a_certificate_is_probed_and_scraped_over_tls(cluster, namespace):
    objects = cluster.render(namespace, SHAPES["vllm"] | {"router": {"args": ["--tls-cert=/models/tls.pem"]}})
    (router,) = pods_of(objects)["warmroute-gateway"]["containers"]
    assert {router[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("startup", "readiness", "liveness")} == {"HTTPS"}
    endpoints = of_kind(objects, "ServiceMonitor")["warmroute"]["spec"]["endpoints"]
    assert [each["port"] for each in endpoints if each.get("scheme") == "https"] == ["admin"]


@pytest.mark.parametrize("flags", [[], ["--reuse-values"]])
def test_an_upgrade_from_the_released_chart_keeps_its_secrets(cluster, namespace, tmp_path, flags):
    cluster.helm(namespace, "install", "warmroute", values=LEAST, chart=released_chart(tmp_path))
    secrets = cluster.get(namespace, "secret/warmroute")["data"]
    cluster.helm(namespace, "upgrade", *flags, "warmroute", values=LEAST)
    assert cluster.get(namespace, "secret/warmroute")["data"] == secrets
    assert cluster.get(namespace, "pvc/warmroute-redis")["spec"]["resources"]["requests"] == {"storage": "4Gi"}
    pods = pods_of(cluster.get(namespace, "deployments")["items"]).values()
    variables = {each["name"] for pod in pods for container in containers(pod) for each in container["env"]}
    assert "WARMROUTE_ADMIN_TOKEN" not in variables  # it would outrank the file, or clash with it


def test_no_peers_means_nobody_is_admitted(cluster, namespace):
    objects = cluster.render(namespace, LEAST | {"networkPolicy": {"clients": []}})
    assert not of_kind(objects, "NetworkPolicy")["warmroute-gateway"]["spec"]["ingress"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": ""}, "none is published"),
        ({"engine": {}}, "set `engine.image`"),
        ({"gateway": {"replica": 3}}, "'replica' not allowed"),
        ({"engine": {"image": "e", "kind": "tgi"}}, "/engine/kind"),
        ({"engine": {"image": "e", "blockSize": "large"}}, "/engine/blockSize"),
        ({"model": {"tokenizer": "remote"}}, "/model/tokenizer"),
        ({"secrets": {"redisUrl": {"name": "redis"}}}, "'key' required"),
        ({"secrets": {"apiKeys": {"name": "keys"}}}, "'tenants' required"),
        ({"secrets": {"apiKeys": {"name": "keys", "tenants": []}}}, "/secrets/apiKeys/tenants"),
        ({"fleetName": "a b"}, "/fleetName"),
        ({"pools": [{"name": "a"}, {"name": "a"}]}, "two pools are named a"),
        ({"pools": [{"name": "Blue"}]}, "/pools/0/name"),
        ({"fleet": {"limits": {"drain_s": 900}}}, "drain_s"),
        ({"engine": {"image": "e", "resources": {"limits": {"nvidia.com/gpu": 2}}}}, "engine.gpus"),
        ({"engine": {"image": "e", "resources": {"requests": {"amd.com/gpu": 1}}}}, "engine.gpuResource"),
        ({"engine": {"image": "e", "args": ["--kv-events-config", "{}"]}}, "--kv-events-config"),
        ({"engine": {"image": "e", "args": ["--port=9000"]}}, "--port"),
        ({"engine": {"image": "e", "args": ["--max-model-len 4096"]}}, "needs ="),
        ({"engine": {"image": "e", "kind": "worker", "gpus": 2}}, "uses one GPU"),
        ({"engine": {"image": "e", "maxUnavailable": 0}}, "both 0"),
        ({"engine": {"image": "e", "autoscaling": {"enabled": True, "minReplicas": 9}}}, "above maxReplicas"),
        ({"engine": {"image": "e", "autoscaling": {"enabled": True, "minReplicas": 0}}}, "only with `external`"),
        ({"engine": {"image": "e", "volumeMounts": [{"name": "x", "mountPath": "/x"}]}}, "engine.volumes"),
        ({"router": {"volumeMounts": [{"name": "x", "mountPath": "/x"}]}}, "router.volumes"),
        ({"model": {"source": "hf://Qwen/Qwen3-8B"}}, "hub name"),
        ({"model": {"source": "/models/mine"}}, "model.volume"),
        ({"pools": [{"name": "a", "weight": 0}]}, "weight 0"),
        ({"models": [{"name": "a", "source": "x"}] * 2}, "named a"),
        ({"models": [{"name": "a", "source": "x"}], "pools": [{"name": "b"}]}, "its own `pools`"),
        ({"commonLabels": {"app.kubernetes.io/name": "x"}}, "the chart's own"),
        ({"fleet": {"access": {"tenants": [{"name": "a", "api_keys": ["secret"]}]}}}, "in a ConfigMap"),
        ({"fleet": {"access": {"tenants": [{"name": "a", "api_keys": ["${KEY}"]}]}}}, "router.env"),
        ({"fleet": {"access": {"tenants": [{"name": "a"}]}}}, "has no key"),
        (
            {"fleet": {"access": {"tenant_header": "x", "tenants": [{"name": "a", "models": ["b"]}]}}},
            "lists the model b",
        ),
        ({"ingress": {"enabled": True, "host": "a.example"}}, "open the fleet to anyone"),
        ({"httpRoute": {"enabled": True}, "fleet": {"access": {"open": True}}}, "httpRoute.parentRefs"),
        ({"gateway": {"picker": {"enabled": True}}}, "gateway.picker.proxies"),
        ({"client": {"enabled": True}}, "client.container.image"),
        ({"serviceMonitor": {"enabled": True}}, "networkPolicy.monitors"),
        ({"engine": {"image": "e", "kind": "worker"}, "model": {"revision": "v2"}}, "model.revision"),
    ],
)
def test_a_mistake_in_the_values_is_named(cluster, change, cause):
    refusal = cluster.helm("default", "template", values=LEAST | change, check=False)
    assert refusal.returncode and cause in refusal.stderr
