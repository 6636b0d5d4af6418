"""`warmroute up`, as a user at a terminal meets it."""

import json
import re
import signal
import subprocess

import psutil

from tests.support.processes import Process, wait_for


def check_up(command, folder, model, stop=signal.SIGINT):
    """Starts a fleet in a folder with awkwardly named files, pastes the printed request twice, and stops it."""
    for name in ("router", "worker", "config"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')\n")
    with Process([command, "up", "--model", model, "--port", 0, "--admin-port", 0], cwd=folder) as up:
        paste = wait_for(lambda: up.process.poll() is not None or re.search(r"curl .*\n.*\n", up.log), 200)
        assert up.process.poll() is None, up.log
        for _ in range(2):
            reply = subprocess.run(paste[0], shell=True, capture_output=True, text=True, check=True).stdout
        assert json.loads(reply.splitlines()[-1])["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        children = psutil.Process(up.process.pid).children(recursive=True)
        assert len(children) == 2
        up.signal(stop)
        assert up.process.wait(30) == (0 if stop == signal.SIGINT else -stop)
        wait_for(lambda: not any(map(_alive, children)), 0 if stop == signal.SIGINT else 30)


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
