"""Real vLLM processes on loopback, from the environment that install_vllm.sh makes."""

import contextlib
import json
import os
import random
import signal
import socket
from pathlib import Path

from tests.support.processes import Process, http, wait_for

MODEL_NAME = "smol"
CACHE_TOKENS = 1088
REPLAY_BATCHES = 60
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def lasting_port():
    """vLLM binds a minute after it starts, by when a port of the kernel's own choice may have gone to a connection."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", random.randrange(20_000, 29_000))) as probe,
        ):
            return probe.getsockname()[1]


class _Vllm(Process):
    def __init__(self, launcher, model, *flags):
        python = Path(os.environ.get("VLLM_VENV", ".venv-vllm")).absolute() / "bin/python"
        assert python.exists(), f"there is no vLLM at {python}: run `make test-vllm`, which installs it"
        port = lasting_port()
        self.id = f"127.0.0.1:{port}"
        self.url = f"http://{self.id}"
        command = [python, "-P", "-m", f"vllm.entrypoints.launchers.{launcher}.entry", "--model", model]
        command += ["--served-model-name", MODEL_NAME, "--host", "127.0.0.1", "--port", port]
        command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", *flags]
        super().__init__(command, env=os.environ | _ENVIRONMENT, start_new_session=True)

    def ready(self):
        wait_for(lambda: self._answers(f"{self.url}/health"), 600)
        return self

    def post(self, path, body):
        return http.post(self.url + path, json=body)

    def kill(self):
        """The engine's core and its worker are processes of their own, in the group that this one leads."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __exit__(self, *_):
        """vLLM logs tracebacks that are no fault of the router's."""
        self.kill()
        self._log.close()


class RenderServer(_Vllm):
    """vLLM's front end without a model: it answers `/v1/*/render` with the prompt's tokens."""

    def __init__(self, model, template):
        super().__init__("render", model, "--chat-template", template)


class Engine(_Vllm):
    def __init__(self, model, block_size, *more_flags):
        self.events, self.replay = (f"tcp://127.0.0.1:{lasting_port()}" for _ in range(2))
        events = {"enable_kv_cache_events": True, "endpoint": self.events, "replay_endpoint": self.replay}
        events["buffer_steps"] = REPLAY_BATCHES
        flags = ["--dtype", "float32", "--enforce-eager", "--max-model-len", 768, "--max-num-seqs", 4]
        flags += ["--block-size", block_size, "--num-gpu-blocks-override", CACHE_TOKENS // block_size]
        flags += ["--kv-cache-memory-bytes", 50_000_000, *more_flags]
        flags += ["--enable-prefix-caching", "--enable-prompt-tokens-details", "--kv-events-config", json.dumps(events)]
        super().__init__("api_server", model, *flags)
