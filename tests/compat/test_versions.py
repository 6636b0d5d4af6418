"""Each version runs its own code. Otherwise this suite would compare the checkout with itself."""

import re
from pathlib import Path

import pytest

from tests.compat.versions import CHECKOUT, CURRENT, RELEASE_VENV, RELEASED
from tests.support.processes import wait_for
from tests.support.zmq_engine import ZmqEngine

pytestmark = pytest.mark.compat

LOG_IMPORTS = {"PYTHONVERBOSE": 1}


@pytest.fixture(autouse=True)
def tempted_by_the_checkout(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))


def installations(log):
    """The folders from which a process imported warmroute's packages, by the log of PYTHONVERBOSE."""
    folders = re.findall(
        r"^# code object from '?(/.*?)/(?:router|worker|warmroute)/(?:__pycache__/)?__init__", log, re.M
    )
    return {Path(folder).resolve() for folder in folders}


def is_the_release(folders):
    return [folder.is_relative_to(RELEASE_VENV.resolve()) for folder in folders] == [True]


def test_released_commands_import_only_the_release():
    assert is_the_release(installations(RELEASED.run("--version", variables=LOG_IMPORTS).stderr))


def test_released_scripts_import_only_the_release():
    done = RELEASED.run_python("-c", "from warmroute import block_hashes", variables=LOG_IMPORTS)
    assert is_the_release(installations(done.stderr))


def test_released_servers_import_only_the_release(start):
    sidecar = start(RELEASED.sidecar(start(ZmqEngine()), variables=LOG_IMPORTS))
    wait_for(lambda: sidecar.get("/health"))
    assert is_the_release(installations(sidecar.log))


def test_current_commands_import_the_checkout():
    assert installations(CURRENT.run("--version", variables=LOG_IMPORTS).stderr) == {CHECKOUT.resolve()}
