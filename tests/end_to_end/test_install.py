"""Installs the last commit into fresh environments, outside the checkout."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.up import check_up
from worker.rendering.model_files import DEFAULT_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_beside_the_users_own_modules(tmp_path, source):
    url = f"git+file://localhost{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, url, check=True)
        url = next(tmp_path.glob("*.whl")).as_uri()
    run(sys.executable, "-m", "venv", tmp_path / "env", check=True)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/warmroute"

    run(python, "-m", "pip", "install", f"warmroute @ {url}", check=True)
    assert run(python, "-c", "import torch").returncode == 1
    refusal = run(command, "up")
    assert refusal.returncode == 2 and '".[worker]"' in refusal.stderr

    run(python, "-m", "pip", "install", f"warmroute[worker] @ {url}", f"torch=={version('torch')}", check=True)
    (folder := tmp_path / "project").mkdir()
    check_up(command, folder, DEFAULT_MODEL)
    program = "import warmroute; warmroute.Engine; print(len(warmroute.block_hashes(range(40))))"
    assert run(python, "-c", program, cwd=folder).stdout == "2\n"
