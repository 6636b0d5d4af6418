"""Worker processes on this machine: started, restarted when they die, and stopped with the router."""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
import subprocess
import sys

from worker.protocol.errors import SetupError

log = logging.getLogger("warmroute.fleet")

RESTART_DELAY_S = 1.0
STOP_WAIT_S = 3.0
SHARED_GPU_CACHE_TOKENS = 32_768
# -P keeps the current folder, with any router.py or worker.py in it, off the import path.
_PYTHON = (sys.executable, "-P")


def share_hardware(workers: int, cache_tokens: int | None) -> list[list[str]]:
    """Each worker's flags: a GPU where there are any, and otherwise its share of the cores."""
    gpus = _gpu_count()
    if gpus and workers > gpus:  # a worker that sized itself from free memory would leave its neighbour none
        cache_tokens = cache_tokens or SHARED_GPU_CACHE_TOKENS
    cache = ["--cache-tokens", str(cache_tokens)] if cache_tokens else []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = ["--threads", str(max(1, cores // workers))]
    return [["--device", f"cuda:{index % gpus}" if gpus else "cpu", *threads, *cache] for index in range(workers)]


def _gpu_count() -> int:
    """Asked in another process, so that the router never loads torch."""
    if shutil.which("nvidia-smi") is None:
        return 0
    code = "from worker.model.devices import gpu_count; print(gpu_count())"
    answer = subprocess.run([*_PYTHON, "-c", code], capture_output=True, text=True, check=False).stdout.strip()
    return int(answer) if answer.isdigit() else 0


class LocalWorker:
    def __init__(self, flags: list[str], variables: dict[str, str]) -> None:
        """Secrets go in `variables`, where other users cannot read them."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.has_served = False
        self._command = [*_PYTHON, "-m", "router.cli", "worker", "--stop-with-stdin", "--port", str(port), *flags]
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith("WARMROUTE_")} | variables

    async def run(self) -> None:
        """Until cancelled. A worker that fails before it has ever served would only fail again."""
        while True:
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=subprocess.PIPE, env=self._variables, start_new_session=True
            )
            try:
                status = await process.wait()
            finally:
                await _stop(process)
            if not self.has_served:
                raise SetupError(f"a worker could not start (exit status {status})")
            log.warning("the worker at %s ended with status %d; starting it again", self.url, status)
            await asyncio.sleep(RESTART_DELAY_S)


async def _stop(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.wait(), STOP_WAIT_S)
        except TimeoutError:
            process.kill()
            await process.wait()
