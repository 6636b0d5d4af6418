"""Reads the manual's examples, and runs them as a reader would: in a shell, but on free ports and a tiny model."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tests.support.processes import Process, free_port
from worker.rendering.model_files import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
_PORT = re.compile(r"\b(?:3000\d|2900\d|800\d|63[78]\d|5[5-8]57)\b")


def blocks(page, language, heading=None):
    """A page's examples in one language, from a heading on."""
    text = (ROOT / "docs" / page).read_text()
    start = text.index(f"# {heading}\n") if heading else 0
    return re.findall(rf"^```{language}\n(.*?)^```", text[start:], re.M | re.S)


def lines(block):
    """One command each."""
    return [line.strip() for line in block.replace("\\\n", " ").splitlines() if line.strip()]


class Reader:
    def __init__(self, folder, model, start):
        self.ports = defaultdict(free_port)  # by the port that the manual gives
        self.folder, self._model, self._start = folder, str(model), start

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def save(self, name, text):
        (self.folder / name).write_text(self._local(text))

    def serve(self, line):
        """Starts a server, which takes the ports and the model that the line leaves out from variables."""
        defaults = {"PORT": self.ports[30000], "ADMIN_PORT": self.ports[29000], "MODEL": self._model, "DEVICE": "cpu"}
        command = ["bash", "-c", f"exec {self._local(line)}"]
        return self._start(Process(command, cwd=self.folder, env=self._variables(**defaults)))

    def run(self, script, status=0):
        variables = self._variables(ADMIN_URL=self.url(29000), URL=self.url(30000))
        command = ["bash", "-e", "-o", "pipefail", "-c", self._local(script)]
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True, timeout=200)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def _local(self, text):
        text = _PORT.sub(lambda port: str(self.ports[int(port[0])]), text)
        return re.sub(rf"{DEFAULT_MODEL}|\bMODEL\b", self._model, text)

    def _variables(self, **flags):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return os.environ | {"PATH": path} | {f"WARMROUTE_{name}": str(value) for name, value in flags.items()}
