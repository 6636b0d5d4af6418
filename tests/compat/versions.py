"""The released and the current version, each as real processes that can import only their own code."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import WARMROUTE, Process, Router, Worker
from tests.support.zmq_engine import Sidecar

CHECKOUT = Path(__file__).parents[2]
RELEASE_VENV = CHECKOUT / os.environ.get("RELEASE_VENV", ".venv-release")
SCRIPTS = Path(__file__).parent / "scripts"


class _Launcher(Process):
    """Comes between a server's class and `Process`, to swap in one version's command and environment."""

    version: "Version"
    variables: dict

    def __init__(self, command, **options):
        arguments = command[len(WARMROUTE) :]
        options["env"] = self.version.environment(self.variables)
        super().__init__([*self.version.command, *arguments], **options)


@dataclass(frozen=True)
class Version:
    """One installation of warmroute. `python_path` is the only PYTHONPATH that its processes see."""

    name: str
    python: Path
    command: tuple[str, ...]
    python_path: str

    def environment(self, variables=None):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARMROUTE_")}
        given = {name: str(value) for name, value in (variables or {}).items()}
        return inherited | {"PYTHONPATH": self.python_path} | given

    def run(self, *arguments, variables=None):
        """Runs `warmroute` to its end."""
        return self._run([*self.command, *arguments], variables)

    def output(self, *arguments, variables=None):
        """What a command prints when it succeeds."""
        return _stdout(self.run(*arguments, variables=variables))

    def json(self, *arguments, variables=None):
        return json.loads(self.output(*arguments, "--json", variables=variables))

    def run_python(self, *arguments, variables=None):
        return self._run([self.python, "-P", *arguments], variables)

    def script(self, name, *arguments):
        """The JSON that one of `scripts/` prints under this version's interpreter."""
        return json.loads(_stdout(self.run_python(SCRIPTS / name, *arguments)))

    def router(self, *flags, variables=None, **options):
        return self._server(Router, variables)(*flags, **options)

    def worker(self, model, *flags, variables=None):
        return self._server(Worker, variables)(model, *flags)

    def sidecar(self, engine, *flags, variables=None):
        return self._server(Sidecar, variables)(engine, *flags)

    def _server(self, kind, variables):
        return type(kind.__name__, (kind, _Launcher), {"version": self, "variables": variables})

    def _run(self, command, variables):
        words = [str(word) for word in command]
        return subprocess.run(words, env=self.environment(variables), capture_output=True, text=True, timeout=200)


def _stdout(done):
    assert done.returncode == 0, f"{' '.join(done.args)} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


RELEASED = Version("released", RELEASE_VENV / "bin/python", (str(RELEASE_VENV / "bin/warmroute"),), "")
CURRENT = Version("current", Path(sys.executable), tuple(WARMROUTE), str(CHECKOUT))
VERSIONS = (RELEASED, CURRENT)


def in_parallel(function, items):
    """Most of the suite's time goes into starting processes, which two cores can do side by side."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))
