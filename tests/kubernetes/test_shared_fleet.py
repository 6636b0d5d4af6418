"""The chart with several models and tenants, and discovery by an InferencePool, against a real API server."""

import re

import pytest
import yaml

from router.config.reader import read_fleet_file
from tests.kubernetes.test_manifests import DRY_RUN, EXAMPLES, LEAST, SHAPES, of_kind, pods_of
from tests.support.processes import Router, wait_for
from tests.support.rollouts import write_fleet

pytestmark = pytest.mark.kubernetes

ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


@pytest.fixture(scope="module")
def custom_kinds(cluster):
    """Their makers' schemas are not here, so only what every object has is checked."""
    kinds = {
        "monitoring.coreos.com": ["ServiceMonitor", "PrometheusRule"],
        "gateway.networking.k8s.io": ["HTTPRoute"],
        "inference.networking.k8s.io": ["InferencePool"],
    }
    for group, names in kinds.items():
        for kind in names:
            plural = f"{kind.lower()}s"
            version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": ANYTHING}}
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [version],
            }
            approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
            metadata = {"name": f"{plural}.{group}", "annotations": approval}
            head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
            cluster.apply("default", head | {"metadata": metadata, "spec": spec})
    cluster.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")


def fleet_file(objects, folder):
    text = of_kind(objects, "ConfigMap")["warmroute"]["data"]["fleet.yaml"]
    for name in re.findall(r"file:/etc/(.*?)}", text):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / "fleet.yaml").write_text(text.replace("file:/etc/", "file:"))
    return read_fleet_file(folder / "fleet.yaml")


def test_two_models_and_two_tenants_are_installed(cluster, namespace, custom_kinds, tmp_path):
    cluster.install(namespace, SHAPES["shared"])
    objects = cluster.get(namespace, "configmaps,deployments,hpa,ingress,prometheusrules")["items"]
    file = fleet_file(objects, tmp_path)
    services = {model.name: model.pools[0].kubernetes.service for model in file.models}
    assert services == {"chat": "warmroute-engine-chat", "code": "warmroute-engine-code"}
    assert (file.models[0].adapters[0].replicas, file.models[1].wait_for_workers_s) == (2, 600)
    search, support = file.access.tenants
    assert (search.tokens_per_minute, search.api_keys) == (2_000_000, ("warmroute-api-keys/search",))
    assert (support.models, support.api_keys) == (("chat", "support-tone"), ("warmroute-api-keys/support",))

    pods = pods_of(objects)
    chat, code = (pods[service]["containers"][0] for service in services.values())
    assert {"Qwen/Qwen2.5-7B-Instruct", "--served-model-name=chat", "--enable-lora"} <= set(chat["args"])
    assert {"name": "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "value": "1"} in chat["env"]
    assert {"--served-model-name=code", "--tensor-parallel-size=2"} <= set(code["args"])
    assert "--model=Qwen/Qwen2.5-Coder-32B-Instruct" in pods["warmroute-engine-code"]["initContainers"][0]["args"]
    assert (code["resources"]["limits"], code["securityContext"]["runAsGroup"]) == ({"nvidia.com/gpu": "2"}, 0)
    assert sorted(of_kind(objects, "HorizontalPodAutoscaler")) == ["warmroute-engine-chat", "warmroute-gateway"]
    assert all(
        each["spec"]["template"]["metadata"]["labels"]["team"] for each in of_kind(objects, "Deployment").values()
    )
    rules = of_kind(objects, "PrometheusRule")["warmroute"]["spec"]["groups"][0]["rules"]
    selectors = [found for rule in rules for found in re.findall(r"warmroute_\w+(\{.*?\})?", rule["expr"])]
    assert all(each.startswith(f'{{namespace="{namespace}",service="warmroute-admin"') for each in selectors)
    assert any(each.endswith(',outcome=~"failed|broken"}') for each in selectors)


def test_volumes_labels_keys_in_variables_a_route_and_the_picker(
    cluster, namespace, custom_kinds, tmp_path, monkeypatch
):
    files = {"volumes": [{"name": "own", "secret": {"secretName": "own"}}]}
    files["volumeMounts"] = [{"name": "own", "mountPath": "/own"}]
    key = {"name": "SEARCH_KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "search"}}}
    values = {
        "image": "router",
        "commonAnnotations": {"owner": "inference"},
        "serviceAccount": {"annotations": {"role": "reader"}},
        "router": files | {"env": [key]},
        "engine": files
        | {"image": "e", "podLabels": {"tier": "gpu"}, "gpus": 4, "args": ["--pipeline-parallel-size=4"]},
        "pools": [{"name": "main"}, {"name": "theirs", "inferencePool": "theirs", "maxConcurrent": 8}],
        "fleet": {"access": {"tenants": [{"name": "search", "api_keys": ["${SEARCH_KEY}"]}]}},
        "gateway": {"podLabels": {"tier": "edge"}, "picker": {"enabled": True, "proxies": [{"podSelector": {}}]}},
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "edge"}]},
    }
    objects = cluster.render(namespace, values)
    cluster.apply(
        namespace, *objects, *yaml.safe_load_all((EXAMPLES / "inference-pool.yaml").read_text()), flags=DRY_RUN
    )
    monkeypatch.setenv("SEARCH_KEY", "key")
    file = fleet_file(objects, tmp_path)
    theirs = file.models[0].pools[1]
    assert (file.access.tenants[0].api_keys, theirs.kubernetes.inference_pool, theirs.max_concurrent) == (
        ("key",),
        "theirs",
        8,
    )
    assert all(each["metadata"]["annotations"]["owner"] for each in objects)
    assert of_kind(objects, "ServiceAccount")["warmroute"]["metadata"]["annotations"]["role"] == "reader"
    for name, tier in (("gateway", "edge"), ("engine-main", "gpu")):
        pod = of_kind(objects, "Deployment")[f"warmroute-{name}"]["spec"]["template"]
        assert pod["metadata"]["labels"]["tier"] == tier
        assert files["volumeMounts"][0] in pod["spec"]["containers"][0]["volumeMounts"]
        assert "--tensor-parallel-size=4" not in pod["spec"]["containers"][0]["args"]
    assert "--picker-port=9002" in pods_of(objects)["warmroute-gateway"]["containers"][0]["args"]
    assert of_kind(objects, "Service")["warmroute-picker"]["spec"]["ports"][0]["port"] == 9002


def test_a_router_with_the_charts_rights_follows_an_inference_pool(cluster, namespace, custom_kinds, tmp_path, start):
    cluster.install(namespace, LEAST | {"pools": [{"name": "theirs", "inferencePool": "chat"}]})
    (tmp_path / "token").write_text(cluster.run("kubectl", "-n", namespace, "create", "token", "warmroute").stdout)
    source = {"inference_pool": "chat", "namespace": namespace, "token_file": "token"} | cluster.address
    router = start(
        Router("--config", write_fleet(tmp_path / "fleet.yaml", {"name": "m", "pools": [{"kubernetes": source}]}))
    )

    def sees(*urls, problem=None):
        def agrees():
            [pool] = router.get("/rollout")["pools"]
            return {each["url"] for each in router.workers().values()} == set(urls) and (
                problem in (pool["problem"] or "") if problem else pool["problem"] is None
            )

        wait_for(agrees)

    def put_pool(app, *ports):
        spec = {"selector": {"matchLabels": {"app": app}}, "targetPorts": [{"number": port} for port in ports]}
        head = {"apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool"}
        cluster.apply(namespace, head | {"metadata": {"name": "chat"}, "spec": spec})

    def put_pod(name, app, address):
        spec = pods_of(cluster.render(namespace, LEAST))["warmroute-redis"]
        metadata = {"name": name, "labels": {"app": app}}
        cluster.apply(namespace, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        status["conditions"] = [{"type": "Ready", "status": "True"}]
        headers = {"Content-Type": "application/merge-patch+json"}
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/status"
        cluster.api.patch(path, json={"status": status}, headers=headers).raise_for_status()

    sees(problem="does not exist")
    put_pool("blue", 8000, 8001)
    sees(problem="selects no running pod")
    put_pod("one", "blue", "192.0.2.201")
    put_pod("two", "green", "192.0.2.202")
    sees("http://192.0.2.201:8000", "http://192.0.2.201:8001")
    put_pool("green", 8000)
    sees("http://192.0.2.202:8000")
    cluster.run("kubectl", "-n", namespace, "delete", "pod", "two", "--wait=false")
    sees(problem="selects no running pod")


@pytest.mark.parametrize(
    ("kind", "flags"), [("vllm", ("kv_producer", "kv_consumer")), ("sglang", ("mode=prefill", "mode=decode"))]
)
def test_roles_reach_the_fleet_file_the_engines_and_the_network_policy(cluster, namespace, tmp_path, kind, flags):
    objects = cluster.render(namespace, SHAPES["split"] | {"engine": {"image": "e", "kind": kind}})
    cluster.apply(namespace, *objects, flags=DRY_RUN)
    assert [pool.role for pool in fleet_file(objects, tmp_path).models[0].pools] == ["prefill", "decode"]
    for role, flag in zip(("prefill", "decode"), flags, strict=True):
        assert flag in " ".join(pods_of(objects)[f"warmroute-engine-{role}"]["containers"][0]["args"])
    policy = of_kind(objects, "NetworkPolicy")["warmroute-engine"]["spec"]
    assert policy["ingress"][-1] == {"from": [{"podSelector": policy["podSelector"]}]}
