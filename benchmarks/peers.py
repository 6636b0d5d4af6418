"""Competing routers, each started from its own command: on the PATH, or named in a variable such as SMG_COMMAND."""

import os
import shutil

from tests.support.processes import Process, free_port, http, wait_for

PEERS = {
    "smg": ["launch", "--log-level", "warn", "--disable-tokenizer-autoload", "--max-concurrent-requests", "0"],
    "vllm-router": ["--log-level", "warning", "--worker-startup-check-interval", "1"],
}
MISSING_SMG = "SMG is missing: pip install smg, then put `smg` on the PATH or set SMG_COMMAND."


def command_of(name):
    return shutil.which(os.environ.get(f"{name.upper().replace('-', '_')}_COMMAND", name))


class Peer(Process):
    def __init__(self, name, urls):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        flags = ["--host", "127.0.0.1", "--port", port]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        super().__init__([command_of(name), *PEERS[name], *flags, "--policy", "cache_aware", "--worker-urls", *urls])

    def ready(self, workers):
        wait_for(lambda: self._answers(f"{self.url}/readiness"), 120)
        wait_for(
            lambda: sum(w["is_healthy"] for w in http.get(f"{self.url}/workers").json()["workers"]) == workers, 120
        )
        return self
