"""Real vLLM and SGLang processes on loopback, from the environments that the two install scripts make."""

import contextlib
import json
import os
import random
import re
import signal
import socket
from pathlib import Path

from tests.live.network import open_loopback
from tests.support.processes import Process, http, wait_for

MODEL_NAME = "smol"
CONTEXT_TOKENS = 2048
CACHE_TOKENS = 4096
RUNNING_REQUESTS = 4
REPLAY_BATCHES = 60
_ENVIRONMENT = {"DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_UCX_ENVIRONMENT = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
_SGLANG_ENVIRONMENT = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}
_VLLM_TOOL_FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


def lasting_port():
    """An engine binds a minute after it starts, by when a port of the kernel's own choice may be a connection's."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", random.randrange(20_000, 29_000))) as probe,
        ):
            return probe.getsockname()[1]


class _Server(Process):
    """A module of the environment that $VLLM_VENV or $SGLANG_VENV names, serving HTTP."""

    name: str  # as the sidecar's --engine spells it

    def __init__(self, module, flags, environment):
        python = Path(os.environ.get(f"{self.name.upper()}_VENV", f".venv-{self.name}")).absolute() / "bin/python"
        assert python.exists(), f"there is no {python}: run `make test-{self.name}`, which installs it"
        port = lasting_port()
        self.id = f"127.0.0.1:{port}"
        self.url = f"http://{self.id}"
        command = [python, "-P", "-m", module, "--served-model-name", MODEL_NAME, "--host", "127.0.0.1", "--port", port]
        super().__init__([*command, *flags], env=os.environ | _ENVIRONMENT | environment, start_new_session=True)

    def ready(self):
        wait_for(lambda: self._answers(f"{self.url}/health"), 900)
        return self

    def get(self, path):
        return http.get(self.url + path)

    def post(self, path, body=None):
        return http.post(self.url + path, json=body)

    def kill(self):
        """An engine's scheduler and workers are processes of their own, in the group that this one leads."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __exit__(self, *_):
        """Engines log tracebacks that are no fault of the router's."""
        self.kill()
        self._log.close()


class RenderServer(_Server):
    """vLLM's front end without a model: it answers `/v1/*/render` with the prompt's tokens."""

    name = "vllm"

    def __init__(self, model, template):
        flags = ["--model", model, "--chat-template", template, *_VLLM_TOOL_FLAGS]
        super().__init__("vllm.entrypoints.launchers.render.entry", flags, _VLLM_ENVIRONMENT)


class Engine(_Server):
    """Serves a model's folder, counts cached tokens, and sends KV events to whoever binds `events`.

    Both kinds take the same arguments. A `block_size` of None is the engine's own choice, and `more_flags` come last,
    so they override the others.
    """

    def __init__(self, model, block_size, *more_flags, cache_tokens=CACHE_TOKENS):
        open_loopback()
        self.block_size = block_size
        self.events, self.replay = (f"tcp://127.0.0.1:{lasting_port()}" for _ in range(2))
        events = {
            "publisher": "zmq",
            "endpoint": self.events,
            "replay_endpoint": self.replay,
            "buffer_steps": REPLAY_BATCHES,
        }
        flags = [*self._flags(model, cache_tokens, events), "--dtype", "float32", *more_flags]
        super().__init__(self._module, flags, self._environment)


class Vllm(Engine):
    name = "vllm"
    _module = "vllm.entrypoints.launchers.api_server.entry"
    _environment = _VLLM_ENVIRONMENT

    def _flags(self, model, cache_tokens, events):
        flags = ["--model", model, "--enforce-eager", *_VLLM_TOOL_FLAGS]
        flags += ["--max-model-len", CONTEXT_TOKENS, "--max-num-seqs", RUNNING_REQUESTS]
        flags += ["--kv-cache-memory-bytes", 250_000_000, "--enable-prefix-caching", "--enable-prompt-tokens-details"]
        if self.block_size:
            flags += ["--block-size", self.block_size, "--num-gpu-blocks-override", cache_tokens // self.block_size]
        return [*flags, "--kv-events-config", json.dumps(events | {"enable_kv_cache_events": True})]


class NixlVllm(Vllm):
    """`kv_role` is kv_producer or kv_consumer."""

    def __init__(self, model, kv_role, *more_flags):
        self._environment = _VLLM_ENVIRONMENT | _UCX_ENVIRONMENT
        self._environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
        self._environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(lasting_port())
        transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
        super().__init__(model, 32, "--kv-transfer-config", json.dumps(transfer), *more_flags)

    def transfers(self):
        found = re.findall(r"^vllm:nixl_bytes_transferred_count\S* (\S+)", self.get("/metrics").text, re.M)
        return round(sum(map(float, found)))


class Sglang(Engine):
    name = "sglang"
    _module = "sglang.launch_server"
    _environment = _SGLANG_ENVIRONMENT

    def _flags(self, model, cache_tokens, events):
        flags = ["--model-path", model, "--device", "cpu", "--attention-backend", "torch_native"]
        flags += ["--disable-overlap-schedule", "--nccl-port", lasting_port(), "--tool-call-parser", "hermes"]
        flags += ["--sleep-on-idle"]  # or each idle engine takes a whole core
        flags += ["--context-length", CONTEXT_TOKENS, "--max-running-requests", RUNNING_REQUESTS]
        flags += ["--max-total-tokens", cache_tokens, "--enable-cache-report", "--enable-metrics"]
        if self.block_size:
            flags += ["--page-size", self.block_size]
        return [*flags, "--kv-events-config", json.dumps(events)]
