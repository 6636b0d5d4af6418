"""Real servers in their own processes, on loopback, for tests and benchmarks."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import httpx
import redis

WARMROUTE = [sys.executable, "-P", "-m", "router.cli"]
http = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


_LATEST_PORTS = deque(maxlen=256)


def free_port():
    """Not one that was lately given, whose server may not have bound it yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _LATEST_PORTS:
            _LATEST_PORTS.append(port)
            return port


def wait_for(condition, timeout_s=30):
    """The first true value of `condition`. A server that is not up yet counts as false."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        try:
            if value := condition():
                return value
        except (httpx.TransportError, redis.ConnectionError):
            pass
        assert time.monotonic() < deadline_s, f"still false after {timeout_s} s"
        time.sleep(0.03)


def run_cli(*args, **options):
    return subprocess.run([*WARMROUTE, *map(str, args)], capture_output=True, text=True, timeout=120, **options)


class Process:
    def __init__(self, command, **options):
        self._command = [str(part) for part in command]
        self._options = options
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log, **self._options)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        log = self.log
        self._log.close()
        if "PYTEST_CURRENT_TEST" in os.environ:  # shown only if the test fails
            print(log[-4000:])
        assert "Traceback" not in log, log

    def _answers(self, url):
        assert self.process.poll() is None, self.log
        return http.get(url).status_code == 200


class Redis(Process):
    def __init__(self, *flags):
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}"
        self.client = redis.Redis(port=port, host="127.0.0.1")
        super().__init__(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *flags])

    def start(self):
        super().start()
        wait_for(self.client.ping)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)


class Worker(Process):
    def __init__(self, model, *flags):
        self.id = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.id}"
        port = self.id.partition(":")[2]
        flags = [
            "--model",
            model,
            "--served-model-name",
            "m",
            "--port",
            port,
            "--threads",
            1,
            "--device",
            "cpu",
            *flags,
        ]
        super().__init__([*WARMROUTE, "worker", *flags])

    def ready(self):
        wait_for(lambda: self._answers(f"{self.url}/health"), 120)
        return self

    def get(self, path):
        return http.get(self.url + path).json()

    def post(self, path, body=None, **options):
        return http.post(self.url + path, json=body, **options)

    def complete(self, prompt, **fields):
        return self.post("/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0} | fields)


class Router(Process):
    def __init__(self, *flags, command=("router",), python=sys.executable):
        port, admin_port = free_port(), free_port()
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"
        self.admin_headers = {}
        self._state_home = tempfile.TemporaryDirectory()  # or a later router on the same port would inherit its state
        self.state_home = Path(self._state_home.name)
        command = [python, *WARMROUTE[1:], *command, "--port", port, "--admin-port", admin_port, *flags]
        super().__init__(command, env=os.environ | {"XDG_STATE_HOME": self._state_home.name})

    def __exit__(self, *error):
        with self._state_home:
            super().__exit__(*error)

    def ready(self, workers=1):
        wait_for(lambda: self._answers(f"{self.url}/readiness"), 120)
        wait_for(lambda: sum(worker["state"] == "ready" for worker in self.workers().values()) >= workers)
        return self

    def get(self, path):
        return http.get(self.admin_url + path, headers=self.admin_headers).json()

    def workers(self):
        return {worker["id"]: worker for worker in self.get("/workers")["workers"]}

    def explain(self, body):
        return http.post(f"{self.admin_url}/explain", json=body).json()

    def record(self, reply):
        """The router's account of a request, once it has ended."""
        path = f"/requests/{reply.headers['x-request-id']}"
        return wait_for(lambda: (found := self.get(path))["duration_s"] is not None and found)

    def cli(self, *args, **options):
        return run_cli(*args, "--admin-url", self.admin_url, **options)

    def caught_up(self, *workers):
        """Waits until the index holds the last change of each worker."""

        def agrees(worker):
            seen = self.workers().get(worker.id, {})
            feed = worker.get("/health")["feed"]
            return seen.get("index") == "exact" and seen["feed_position"] == [feed["epoch"], feed["seq"]]

        wait_for(lambda: all(map(agrees, workers)))

    post = Worker.post
    complete = Worker.complete
