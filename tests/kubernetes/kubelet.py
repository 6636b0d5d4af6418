"""Stands in for the scheduler and the kubelet of one namespace: it runs what each pod's spec says, and reports back."""

import base64
import contextlib
import re
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.kubernetes.cluster import API_PORT
from tests.kubernetes.sandbox import API_ADDRESS, ROOT, Container, Sandbox, entry_point
from tests.support.processes import http, wait_for

ROUTER_IMAGE, WORKER_IMAGE = "registry.example/warmroute:0.1.0", "registry.example/warmroute-worker:0.1.0"
DOCKERFILES = {ROUTER_IMAGE: "router.Dockerfile", WORKER_IMAGE: "worker.Dockerfile"}
STOCK_COMMANDS = {("vllm", "serve"): "vllm", ("python3", "-m", "sglang.launch_server"): "sglang"}
POLL_S = 0.2


class Kubelet:
    """It has `gpus` GPUs, and the folder `models` for the persistent volume claim of that name."""

    def __init__(self, cluster, namespace, folder, models, gpus=2):
        self.namespace, self.folder, self._models = namespace, folder, models
        self.pods = {}
        self.gpus = threading.Semaphore(gpus)
        self.closing = threading.Event()
        self.hosts = folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")
        self._addresses, self._hosts_lock = {"localhost": "127.0.0.1"}, threading.Lock()
        self._api = cluster.api
        self._threads = ThreadPoolExecutor(32)
        self._runs = [self._threads.submit(self._follow)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._threads.shutdown()
        self._raise_faults()

    def call(self, method, path, body=None):
        """Waits out a restart of the API server."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        url = f"/api/v1/namespaces/{self.namespace}/{path}"

        def answer():
            reply = self._api.request(method, url, json=body, headers={"Content-Type": kind})
            return reply.is_success and reply.json()

        return wait_for(answer, 120)

    def running(self, label, count):
        """The ready pods that have a label of this value, once there are just so many."""

        def found():
            self._raise_faults()
            pods = [pod for pod in list(self.pods.values()) if pod.ready and label in pod.labels.values()]
            return pods if len(pods) == count else None

        return wait_for(found, 180)

    def secret(self, name, key):
        return base64.b64decode(self.call("GET", f"secrets/{name}")["data"][key]).decode()

    def claim(self, name):
        if name == "models":
            return self._models
        self.call("GET", f"persistentvolumeclaims/{name}")
        (folder := self.folder / "claims" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def resolve(self, service, address):
        """A Service's name leads to its newest pod."""
        with self._hosts_lock, self.hosts.open("r+") as hosts:
            self._addresses[service] = address
            hosts.write("".join(f"{each} {name}\n" for name, each in self._addresses.items()))
            hosts.truncate()

    def _raise_faults(self):
        for run in self._runs:
            if run.done():
                run.result()

    def _follow(self):
        while not self.closing.wait(POLL_S):
            for found in self.call("GET", "pods")["items"]:
                name = found["metadata"]["name"]
                if name not in self.pods:
                    self.pods[name] = Pod(self, found)
                    self._runs.append(self._threads.submit(self.pods[name].run))
                self.pods[name].deleted = "deletionTimestamp" in found["metadata"]


class Pod:
    def __init__(self, kubelet, found):
        self.name, self.labels = found["metadata"]["name"], found["metadata"]["labels"]
        self.ready = self.deleted = False
        self.containers, self.exit_codes = {}, {}
        self.may_stop = threading.Event()  # a test clears it to keep the pod terminating
        self.may_stop.set()
        self._kubelet, self._spec = kubelet, found["spec"]
        self._folder = kubelet.folder / self.name
        self._specs = {each["name"]: each for each in self._spec.get("initContainers", []) + self._spec["containers"]}
        self._variables, self._reported = {}, None

    def run(self):
        kubelet = self._kubelet
        with contextlib.ExitStack() as stack:
            if any("nvidia.com/gpu" in each["resources"].get("limits", {}) for each in self._specs.values()):
                while not kubelet.gpus.acquire(timeout=POLL_S):
                    if kubelet.closing.is_set():
                        return
                stack.callback(kubelet.gpus.release)
            binding = {"metadata": {"name": self.name}, "target": {"kind": "Node", "name": "node"}}
            kubelet.call("POST", f"pods/{self.name}/binding", binding)
            self._sandbox = stack.enter_context(Sandbox(kubelet.hosts))
            self.address = self._sandbox.address
            self._join_services()
            self._report(False)
            self._start(stack)
            while not (self.deleted or kubelet.closing.wait(POLL_S)):
                self._update_volumes()
                self._report(all(self.probe(name, "readinessProbe") for name in self._specs))
            self.ready = False
            if kubelet.closing.is_set():
                return
            self._stop()
        kubelet.call("DELETE", f"pods/{self.name}?gracePeriodSeconds=0")

    def execute(self, name, *words):
        return subprocess.run(self._command(name, words), capture_output=True, text=True, timeout=120)

    def probe(self, name, kind):
        spec, container = self._specs[name], self.containers[name]
        assert container.process.poll() is None, container.log
        if not (probe := spec.get(kind)):
            return True
        if "exec" in probe:
            return self.execute(name, *probe["exec"]["command"]).returncode == 0
        target = probe.get("httpGet") or probe["tcpSocket"]
        port = {each["name"]: each["containerPort"] for each in spec["ports"]}[target["port"]]
        try:
            if "path" in target:
                return http.get(f"http://{self.address}:{port}{target['path']}", timeout=5).status_code == 200
            socket.create_connection((self.address, port), 5).close()
            return True
        except (httpx.TransportError, OSError):
            return False

    def _start(self, stack):
        for volume in self._spec.get("volumes", ()):
            (self._folder / volume["name"]).mkdir(parents=True)
            for source in volume.get("projected", {}).get("sources", ()):
                for path, text in self._projected(source).items():
                    (self._folder / volume["name"] / path).write_text(text)
        self._update_volumes()
        for name, spec in self._specs.items():
            assert spec in self._spec["containers"] or spec["restartPolicy"] == "Always"
            variables = self._variables[name] = self._environment(spec)
            words = [_expand(word, variables) for word in _program(spec) + spec.get("args", [])]
            self.containers[name] = stack.enter_context(Container(self._command(name, words)))
            wait_for(lambda name=name: self._kubelet.closing.is_set() or self.probe(name, "startupProbe"), 180)

    def _stop(self):
        """Sidecars stop last."""
        wait_for(lambda: self.may_stop.is_set() or self._kubelet.closing.is_set(), 180)
        for name, spec in reversed(self._specs.items()):
            time.sleep(spec.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0))
            self.containers[name].terminate()
            self.exit_codes[name] = self.containers[name].process.wait(self._spec["terminationGracePeriodSeconds"])

    def _command(self, name, words):
        claims = {each["name"]: each.get("persistentVolumeClaim") for each in self._spec.get("volumes", ())}
        mounts = []
        for mount in self._specs[name].get("volumeMounts", ()):
            claim = claims[mount["name"]]
            folder = self._kubelet.claim(claim["claimName"]) if claim else self._folder / mount["name"]
            mounts.append((folder, mount["mountPath"], mount.get("readOnly")))
        return self._sandbox.command(words, self._variables[name], mounts, self._spec["securityContext"]["runAsUser"])

    def _environment(self, spec):
        assert self._spec["enableServiceLinks"] is False
        variables = {"KUBERNETES_SERVICE_HOST": API_ADDRESS, "KUBERNETES_SERVICE_PORT": str(API_PORT)}
        for each in spec.get("env", ()):
            source = each.get("valueFrom", {})
            if "secretKeyRef" in source:
                variables[each["name"]] = self._kubelet.secret(**source["secretKeyRef"])
            else:
                variables[each["name"]] = self._field(source) if source else _expand(each["value"], variables)
        return variables

    def _field(self, source):
        fields = {"metadata.name": self.name, "metadata.namespace": self._kubelet.namespace}
        return (fields | {"status.podIP": self.address})[source["fieldRef"]["fieldPath"]]

    def _projected(self, source):
        if token := source.get("serviceAccountToken"):
            reply = self._kubelet.call("POST", f"serviceaccounts/{self._spec['serviceAccountName']}/token", {})
            return {token["path"]: reply["status"]["token"]}
        if secret := source.get("secret"):
            data = self._kubelet.call("GET", f"secrets/{secret['name']}").get("data", {})
            paths = {item["key"]: item["path"] for item in secret.get("items", ())} or {key: key for key in data}
            assert secret.get("optional") or paths.keys() <= data.keys()
            return {path: base64.b64decode(data[key]).decode() for key, path in paths.items() if key in data}
        if config := source.get("configMap"):
            data = self._kubelet.call("GET", f"configmaps/{config['name']}")["data"]
            return {item["path"]: data[item["key"]] for item in config["items"]}
        return {item["path"]: self._field(item) for item in source["downwardAPI"]["items"]}

    def _update_volumes(self):
        """Those of ConfigMaps and Secrets."""
        for volume in self._spec.get("volumes", ()):
            folder, sources = self._folder / volume["name"], volume.get("projected", {}).get("sources", ())
            if "configMap" in volume:
                _fill(folder, self._kubelet.call("GET", f"configmaps/{volume['configMap']['name']}")["data"])
            elif any("secret" in source for source in sources):
                _fill(folder, {path: text for source in sources for path, text in self._projected(source).items()})

    def _join_services(self):
        for service in self._kubelet.call("GET", "services")["items"]:
            if service["spec"]["selector"].items() <= self.labels.items():
                self._kubelet.resolve(service["metadata"]["name"], self.address)

    def _report(self, ready):
        if ready != self._reported:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}]
            status = {"phase": "Running", "podIP": self.address, "conditions": conditions}
            self._kubelet.call("PATCH", f"pods/{self.name}/status", {"status": status})
            self.ready = self._reported = ready


def _fill(folder, files):
    for path in list(folder.iterdir()):
        if path.name not in files:
            path.unlink()
    for name, text in files.items():
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / "draft").write_text(text)
            (folder / "draft").replace(folder / name)


def _program(spec):
    if engine := STOCK_COMMANDS.get(tuple(spec.get("command", ()))):
        return ["python", "-m", "tests.kubernetes.stock_engine", engine]
    return spec.get("command") or entry_point(ROOT / "deploy/docker" / DOCKERFILES[spec["image"]])


def _expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)
