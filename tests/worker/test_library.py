"""The engine, its scheduler and its cache can be imported where torch is not installed."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys

sys.modules["torch"] = None  # so that importing it fails
from worker.library import Engine
from worker.protocol.errors import SetupError

try:
    Engine.load("no-model", pin_budget=2)
except SetupError as error:
    print(error)
"""


def test_the_engine_is_imported_and_checks_its_arguments_without_torch():
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True, check=False)
    assert result.stdout.startswith("--pin-budget"), result.stderr
