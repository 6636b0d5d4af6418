"""Worker processes on this machine: started, restarted when they die, and stopped with the router."""

import asyncio
import contextlib
import itertools
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from worker.protocol.errors import SetupError
from worker.rendering.model_files import fetch_model

from ..pool import Pool
from .endpoints import Presence

log = logging.getLogger("warmroute.fleet")

RESTART_DELAY_S = 1.0
INTERVAL_S = 0.25
DRAIN_WAIT_S = 125.0
STOP_WAIT_S = 3.0
SHARED_GPU_CACHE_TOKENS = 32_768
# -P keeps the current folder, with any router.py or worker.py in it, off the import path.
_PYTHON = (sys.executable, "-P")


class LocalWorkers:
    """Runs the workers of every pool with `local`.

    `flags` go to every worker. Secrets go in `variables`, where other users cannot read them.
    """

    def __init__(self, flags: list[str], variables: dict[str, str], first_port: int | None = None) -> None:
        self.stopping = False  # whether the router is stopping, so that no request is left to wait for
        self._flags = flags
        self._first_port = first_port
        self._urls: set[str] = set()  # of the workers that run
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARMROUTE_")}
        self._variables = inherited | variables
        self._pools: set[Pool] = set()
        self._worker_indexes: set[int] = set()  # one for each running worker; it decides the GPU
        self._gpus: int | None = None

    async def run(self, pool: Pool) -> None:
        """Keeps as many workers as the pool asks for, until cancelled."""
        self._pools.add(pool)
        try:
            folder = await asyncio.to_thread(
                fetch_model, str(pool.spec.source), weights=True, revision=pool.spec.revision
            )
            if self._gpus is None:
                self._gpus = await asyncio.to_thread(_gpu_count)
            async with asyncio.TaskGroup() as tasks:
                running: dict[str, asyncio.Task[None]] = {}
                while pool.spec.local:
                    while len(running) < pool.spec.local.workers:
                        url = self._take_url()
                        running[url] = tasks.create_task(self._keep(pool, folder, url))
                    while len(running) > pool.spec.local.workers:
                        _, newest = running.popitem()
                        newest.cancel()
                    pool.report(dict.fromkeys(running, Presence.READY), None)
                    await asyncio.sleep(INTERVAL_S)
        except* SetupError as errors:
            pool.fatal_error = str(errors.exceptions[0])
        finally:
            self._pools.discard(pool)

    async def _keep(self, pool: Pool, folder: Path, url: str) -> None:
        """Restarts the worker whenever it ends, unless it has never served: then it would only fail again."""
        worker_index = next(number for number in itertools.count() if number not in self._worker_indexes)
        self._worker_indexes.add(worker_index)
        command = [*_PYTHON, "-m", "router.cli", "worker", "--stop-with-stdin", f"--port={url.rpartition(':')[2]}"]
        command.append(f"--model={folder}")
        if not any(flag.startswith("--served-model-name=") for flag in self._flags):
            command.append(f"--served-model-name={pool.model or pool.spec.source}")
        command += self._hardware(worker_index)
        if pool.spec.local:
            command += pool.spec.local.args
        command += self._flags
        try:
            while True:
                status = await self._run_once(command)
                if not any(member.address == url and member.has_served for member in pool.members):
                    pool.fatal_error = f"a worker of pool {pool.spec.name} could not start (exit status {status})"
                    return
                log.warning("the worker at %s ended with status %d; starting it again", url, status)
                await asyncio.sleep(RESTART_DELAY_S)
        finally:
            self._worker_indexes.discard(worker_index)
            self._urls.discard(url)

    def _take_url(self) -> str:
        if self._first_port is None:
            return _free_url()
        urls = (f"http://127.0.0.1:{port}" for port in itertools.count(self._first_port))
        url = next(each for each in urls if each not in self._urls)
        try:
            socket.create_server(("127.0.0.1", int(url.rpartition(":")[2]))).close()
        except OSError as error:  # or the router would take whatever listens there for its worker
            raise SetupError(
                f"a worker cannot listen at {url} ({error.strerror}): give another --worker-port"
            ) from None
        self._urls.add(url)
        return url

    async def _run_once(self, command: list[str]) -> int:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.PIPE, env=self._variables, start_new_session=True
        )
        try:
            return await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
                until_s = time.monotonic() + DRAIN_WAIT_S
                while process.returncode is None and time.monotonic() < until_s:
                    if self.stopping:
                        until_s = min(until_s, time.monotonic() + STOP_WAIT_S)
                    await asyncio.sleep(0.02)
                process.kill()
            await process.wait()

    def _hardware(self, worker_index: int) -> list[str]:
        """A GPU where there are any, and otherwise a share of the cores."""
        workers = sum(pool.spec.local.workers for pool in self._pools if pool.spec.local)
        gpus = self._gpus or 0
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        device = f"cuda:{worker_index % gpus}" if gpus else "cpu"
        flags = ["--device", device, "--threads", str(max(1, cores // workers))]
        if 0 < gpus < workers:  # a worker that sized itself from free memory would leave its neighbour none
            flags += ["--cache-tokens", str(SHARED_GPU_CACHE_TOKENS)]
        return flags


def _free_url() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


def _gpu_count() -> int:
    """Asked in another process, so that the router never loads torch."""
    if shutil.which("nvidia-smi") is None:
        return 0
    code = "from worker.model.devices import gpu_count; print(gpu_count())"
    answer = subprocess.run([*_PYTHON, "-c", code], capture_output=True, text=True, check=False).stdout.strip()
    return int(answer) if answer.isdigit() else 0
