"""A real control plane: etcd, the API server, and the controllers that turn Deployments into pods and endpoints."""

import contextlib
import json
import re
import secrets
import ssl
import subprocess

import httpx
import yaml

from tests.kubernetes.sandbox import API_ADDRESS, ROOT, TOOLS
from tests.support.processes import Process, wait_for

API_PORT = 6443
CHART = ROOT / "deploy/chart"
CONTROLLERS = "deployment,replicaset,endpointslice,serviceaccount,root-ca-cert-publisher,disruption"


def released_chart(folder):
    commit = re.search(r"^commit=(\w+)", (ROOT / "tests/compat/install_release.sh").read_text(), re.M)[1]
    archive = subprocess.run(["git", "archive", commit, "deploy/chart"], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder / "deploy/chart"


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._token = folder, secrets.token_hex(16)
        self._url, self._ca = f"https://{API_ADDRESS}:{API_PORT}", folder / "certs/apiserver.crt"
        self._config = folder / "kubeconfig"

    def start(self):
        folder, key = self._folder, self._folder / "accounts.key"
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True, timeout=60)
        self.enter_context(Process([TOOLS / "etcd", "--data-dir", folder / "etcd"]))
        flags = ["--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={folder}/certs", f"--secure-port={API_PORT}"]
        flags += [f"--bind-address={API_ADDRESS}", f"--advertise-address={API_ADDRESS}"]
        flags += ["--endpoint-reconciler-type=none", "--service-cluster-ip-range=198.51.100.0/24"]
        flags += [f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"]
        flags += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
        self.server = self.enter_context(
            Process([TOOLS / "kube-apiserver", *flags, f"--service-account-issuer={self._url}"])
        )
        wait_for(lambda: (folder / "certs/apiserver.key").exists(), 120)
        tls, headers = ssl.create_default_context(cafile=self._ca), {"Authorization": f"Bearer {self._token}"}
        self.api = httpx.Client(base_url=self._url, verify=tls, headers=headers, trust_env=False, timeout=30)
        self.callback(self.api.close)
        self.ready()
        self._write_config()
        flags = [f"--kubeconfig={self._config}", f"--controllers={CONTROLLERS}", f"--root-ca-file={self._ca}"]
        flags += ["--leader-elect=false", "--secure-port=0"]
        self.enter_context(Process([TOOLS / "kube-controller-manager", *flags]))
        self.apply("default", {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
        return self

    @property
    def address(self):
        """As a fleet file gives it."""
        return {"api_url": self._url, "ca_file": str(self._ca)}

    def ready(self):
        wait_for(lambda: self.api.get("/readyz").status_code == 200, 120)

    def run(self, program, *args, text=None, check=True):
        variables = {"KUBECONFIG": str(self._config), "HOME": str(self._folder)}
        command = [TOOLS / program, *map(str, args)]
        done = subprocess.run(command, input=text, env=variables, capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stderr + done.stdout
        return done

    def namespace(self):
        """A new one, which admits only pods of the restricted security standard, and warns of Deployments of others."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.apply("default", {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        return name

    def apply(self, namespace, *objects, flags=(), check=True):
        flags = ["--validate=strict", "--warnings-as-errors", "--namespace", namespace, *flags]
        return self.run("kubectl", "apply", *flags, "-f", "-", text=yaml.safe_dump_all(objects), check=check)

    def get(self, namespace, *what):
        return json.loads(self.run("kubectl", "get", "--namespace", namespace, *what, "--output=json").stdout)

    def helm(self, namespace, *args, values, check=True, chart=CHART):
        flags = ["--namespace", namespace, "--values", "-"]
        return self.run("helm", *args, chart, *flags, text=yaml.safe_dump(values), check=check)

    def render(self, namespace, values, release="warmroute"):
        text = self.helm(namespace, "template", release, values=values).stdout
        return [each for each in yaml.safe_load_all(text) if each]

    def install(self, namespace, values):
        self.helm(namespace, "upgrade", "--install", "warmroute", values=values)

    def _write_config(self):
        config = {
            "clusters": [{"name": "it", "cluster": {"server": self._url, "certificate-authority": str(self._ca)}}],
            "users": [{"name": "it", "user": {"token": self._token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        self._config.touch(0o600)
        self._config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "it"} | config))
