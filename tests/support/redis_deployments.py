"""Real Redis servers in each shape that operators run, all with the ACL that the manual gives."""

import contextlib
import re
from pathlib import Path
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.mock_kubernetes import make_certificate
from tests.support.processes import Process, free_port, wait_for

PASSWORD, SENTINEL_PASSWORD = "Zq7/x@K#w9", "Hv3:pL8?r"
LOGIN = f"warmroute:{quote(PASSWORD, safe='')}@"


def documented_acl():
    """The rules of the server's user, and of the Sentinels'."""
    page = (Path(__file__).parents[2] / "docs/gateway.md").read_text()
    return [rules.split() for rules in re.findall(r"^ACL SETUSER warmroute on >PASSWORD (.*)$", page, re.M)]


class Server(Process):
    """Its plain port is the test's own. With `tls`, its `port` is another, and takes only TLS."""

    def __init__(self, folder, *lines, tls=None, sentinel=False):
        self.port = plain_port = free_port()
        folder = folder / str(plain_port)
        folder.mkdir()
        rules = " ".join(documented_acl()[sentinel])
        lines = ["bind 127.0.0.1", f"port {plain_port}", f'dir "{folder}"', *lines]
        lines += [f"user warmroute on >{SENTINEL_PASSWORD if sentinel else PASSWORD} {rules}"]
        lines += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        if tls:
            self.port = free_port()
            lines += [f"tls-port {self.port}", "tls-replication yes", "tls-cluster yes", f'tls-key-file "{tls[1]}"']
            lines += [f'tls-cert-file "{tls[0]}"', f'tls-ca-cert-file "{tls[0]}"']
        (folder / "redis.conf").write_text("\n".join(lines) + "\n")
        self.address, self.plain_port = f"127.0.0.1:{self.port}", plain_port
        self.client = redis.Redis(host="127.0.0.1", port=plain_port, protocol=2, retry=Retry(NoBackoff(), 1))
        super().__init__(["redis-server", folder / "redis.conf", *(["--sentinel"] if sentinel else [])])
        wait_for(self.client.ping)

    def call(self, *words):
        return self.client.execute_command(*words)

    def in_step(self):
        return self.client.info("replication").get("master_link_status") == "up"


class Deployment(contextlib.ExitStack):
    def __init__(self, folder, tls=False):
        super().__init__()
        self.servers = []
        self._folder, self._tls = folder, make_certificate(folder) if tls else None
        self.scheme, self.options = "rediss" if tls else "redis", ""
        if tls:
            self.options = f"ssl_ca_certs={self._tls[0]}&ssl_certfile={self._tls[0]}&ssl_keyfile={self._tls[1]}"

    def add(self, *lines, sentinel=False):
        server = self.enter_context(Server(self._folder, *lines, tls=self._tls, sentinel=sentinel))
        self.servers += [] if sentinel else [server]
        return server

    def single(self):
        self.url = f"{self.scheme}://{LOGIN}{self.add().address}?{self.options}"
        return self

    def sentinel(self):
        """A master, its replica, and a Sentinel. The URL first names one that is not there."""
        master = self.add()
        replica = self.add(f"replicaof 127.0.0.1 {master.port}")
        wait_for(replica.in_step)
        lines = [f"monitor main 127.0.0.1 {master.port} 1", "down-after-milliseconds main 1500"]
        self.watcher = self.add(*(f"sentinel {line}" for line in [*lines, "failover-timeout main 3000"]), sentinel=True)
        wait_for(
            lambda: any(each.get("master-link-status") == "ok" for each in self.watcher.client.sentinel_slaves("main"))
        )
        hosts = f"{self.add_stopped()},{self.watcher.address}"
        login = f"sentinel_username=warmroute&sentinel_password={quote(SENTINEL_PASSWORD, safe='')}"
        self.url = f"{self.scheme}+sentinel://{LOGIN}{hosts}/main?{login}&{self.options}"
        return self

    def add_stopped(self):
        server = self.add(sentinel=True)
        server.kill()
        return server.address

    def cluster(self, replica=False):
        """Three masters, and perhaps a replica of the first."""
        buses = [free_port() for _ in range(3 + replica)]
        nodes = [self.add("cluster-enabled yes", f"cluster-port {bus}", "cluster-node-timeout 2000") for bus in buses]
        for number, slots in enumerate([(0, 5460), (5461, 10922), (10923, 16383)]):
            nodes[number].call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            nodes[number].call("CLUSTER", "ADDSLOTSRANGE", *slots)
        for number, node in enumerate(nodes):
            for other, bus in zip(nodes[:number], buses, strict=False):
                node.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        wait_for(lambda: all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in nodes))
        if replica:
            nodes[3].call("CLUSTER", "REPLICATE", nodes[0].call("CLUSTER", "MYID"))
            wait_for(lambda: nodes[3].in_step() and all(b"slave" in node.call("CLUSTER", "NODES") for node in nodes))
        self.url = f"{self.scheme}+cluster://{LOGIN}{nodes[0].address}?{self.options}"
        return self

    def live(self):
        return [server for server in self.servers if server.process.poll() is None]

    def refusals(self):
        return [
            entry for server in self.live() for entry in server.client.acl_log() if entry["object"] != "client|setinfo"
        ]
