"""Stands in for a container engine: a network namespace for each pod, and a read-only root for each container.

An image is this checkout's environment, under the entry point of the Dockerfile that would have built it.
"""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.processes import Process, wait_for

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools/kubernetes/bin"
API_ADDRESS = "192.0.2.1"
_SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/sys", "/proc", "/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl"]
_numbers = itertools.count(2)


def ip(commands, *prefix):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True, timeout=30)


def make_network():
    """Nothing leads out of it."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert not psutil.net_if_addrs().keys() - {"lo"}, f"run `make test-kubernetes`: this network has {interfaces}"
    ip(["link set lo up", f"address add {API_ADDRESS}/32 dev lo", "link add pods type bridge"])
    ip(["address add 192.0.2.254/24 dev pods", "link set pods up"])


def entry_point(dockerfile):
    words = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile.read_text(), re.M)[1])
    return words[words.index("--") + 1 :]  # tini matters only to process 1


class Container(Process):
    def terminate(self):
        for child in psutil.Process(self.process.pid).children():
            child.terminate()


class Sandbox:
    """`hosts` is a file that stands in for DNS."""

    def __init__(self, hosts):
        number = next(_numbers)
        self.address, self._hosts = f"192.0.2.{number}", hosts
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        pid = self._holder.pid
        wait_for(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self._enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        ip([f"link add pod{number} type veth peer name eth0 netns {pid}", f"link set pod{number} master pods up"])
        ip(["link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"], *self._enter)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.kill()
        self._holder.wait()

    def command(self, words, variables, mounts, user=65532):
        """`mounts` holds (folder, path inside, read-only)."""
        command = [*self._enter, TOOLS / "bwrap", "--die-with-parent", "--unshare-user", "--uid", user, "--gid", user]
        command += ["--cap-drop", "ALL", "--clearenv", "--dev", "/dev", "--ro-bind", self._hosts, "/etc/hosts"]
        for folder, path, read_only in mounts:
            command += ["--ro-bind" if read_only else "--bind", folder, path]
        for path in [*_SYSTEM, sys.base_prefix, sys.prefix, ROOT]:
            command += ["--ro-bind-try", path, path]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        for name, value in ({"PATH": path, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1} | variables).items():
            command += ["--setenv", name, value]
        return [str(part) for part in [*command, "--remount-ro", "/", "--chdir", "/", *words]]
