"""A command whose output goes to `head`."""

import os
import subprocess

import pytest

from router.cli import check
from router.cli.main import main
from tests.support.processes import WARMROUTE


@pytest.fixture(params=["", "1"], ids=["buffered", "unbuffered"])
def run_unread(request, tmp_path):
    """Runs a command whose reader has already left."""

    def run_unread(command, stream="stdout"):
        reader, writer = os.pipe()
        os.close(reader)
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: writer}
        variables = os.environ | {"PYTHONUNBUFFERED": request.param}
        with open(writer, "wb"):
            return subprocess.run([*WARMROUTE, *command.split()], cwd=tmp_path, env=variables, text=True, **streams)

    return run_unread


@pytest.mark.parametrize(
    ("command", "statuses"),
    [
        ("generate chat --requests 200", {0}),
        ("check --schema", {141}),
        ("--version", {0, 141}),
        ("--help", {0, 141}),
        ("check missing.yaml --json", {2, 141}),
    ],
)
def test_it_ends_quietly_and_never_hides_a_failure(run_unread, command, statuses):
    result = run_unread(command)
    assert result.stderr == ""
    assert result.returncode in statuses


def test_a_simulation_still_writes_its_report(run_unread, tmp_path):
    result = run_unread("simulate chat --requests 20 --json --report report.html")
    assert (result.returncode, result.stderr) == (0, "")
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_an_error_that_nobody_reads_is_still_a_failure(run_unread):
    assert run_unread("simulate missing", stream="stderr").returncode == 141


def test_another_broken_pipe_is_not_hidden(monkeypatch):
    def run(_):
        raise BrokenPipeError

    monkeypatch.setattr(check, "run", run)
    with pytest.raises(BrokenPipeError):
        main(["check"])
