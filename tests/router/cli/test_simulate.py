import contextlib
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from router.cli.main import main
from router.cli.studies import WORKLOAD_NAMES
from router.config.policy_names import OUR_POLICIES
from router.tools.simulator.workloads import WORKLOADS
from tests.support.processes import WARMROUTE

FIGURES = ["hit_rate", "ttft_mean_s", "ttft_p50_s", "ttft_p90_s", "ttft_p99_s", "latency_mean_s", "completed", "failed"]
MANUAL = Path(__file__).parents[3] / "docs/simulator.md"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its status, output and errors."""

    def run(command):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def test_json_has_every_policy_and_nothing_else_is_printed(cli):
    status, out, errors = cli("simulate chat --requests 40 --json")
    document = json.loads(out)
    assert (status, errors, list(document["policies"])) == (0, "", list(OUR_POLICIES))
    assert 0 < document["pooled_hit_rate"] <= document["unlimited_hit_rate"]
    for figures in document["policies"].values():
        assert (list(figures)[:8], figures["completed"], figures["failed"]) == (FIGURES, 40, 0)


def test_the_table_is_labelled_and_the_report_written(cli):
    status, out, _ = cli("simulate --policy Round-Robin --policy least_load No-Reuse --requests 20 --report r.html")
    assert (status, out.split(":")[0]) == (0, "Simulated")
    assert [line.split()[0] for line in out.splitlines()[3:5]] == ["round_robin", "least_load"]
    assert "least_load" in Path("r.html").read_text()


@pytest.mark.parametrize("name", ["t.jsonl", "t.jsonl.gz"])
def test_a_generated_file_runs_exactly_as_its_workload_does(cli, name):
    assert cli(f"generate agent --requests 60 --seed 3 --output {name}") == (0, "", "")
    flags = "--requests 40 --seed 3 --shrink 8 --policy cache_aware --json"
    assert cli(f"simulate {name} {flags}") == cli(f"simulate agent {flags}")
    assert Path(name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")


def test_a_file_beats_a_workload_of_its_name(cli):
    _, out, _ = cli("generate no_reuse --requests 3")
    assert [(r["version"], r["block_size"]) for r in map(json.loads, out.splitlines())] == [(1, 512)] * 3
    Path("chat").write_text(out)
    assert json.loads(cli("simulate chat --json")[1])["requests"] == 3


@pytest.mark.parametrize(
    "flag",
    [
        "--workers 3",
        "--cache-tokens 60000",
        "--worker-cache-tokens 60000",
        "--engine warmroute",
        "--speed 3",
        "--shrink 4",
        "--prefill-tokens-per-s 9000",
        "--decode-tokens-per-s 30",
        "--feed-delay-s 60",
        "--routers 3",
        "--resize 2:+1",
        "--resize 2:-1",
        "--slowdown 3",
    ],
)
def test_each_flag_reaches_the_simulation(cli, flag):
    plain = "simulate documents --requests 80 --workers 2 --policy cache_aware --json"
    assert json.loads(cli(f"{plain} {flag}")[1])["policies"] != json.loads(cli(plain)[1])["policies"]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("simulate missing.jsonl", "neither a file nor a workload"),
        ("simulate .", "cannot read"),
        ("simulate chat --workers 2 --resize 1:-1 --resize 2:-1 --resize 3:+5", "no worker at 2 s"),
        ("simulate chat --resize 5:2", "600:+4"),
        ("simulate chat --requests 5 --resize 900:+1", "after the last request"),
        ("simulate chat --eviction adaptive", "--engine warmroute"),
        ("simulate chat --requests 5 --cache-tokens 511", "--cache-tokens 511 is less than"),
        ("simulate chat --requests 5 --engine warmroute --host-cache-tokens 9", "--host-cache-tokens 9"),
        ("simulate chat --requests 5 --engine warmroute --cache-tokens 900000000000", "at most"),
        ("simulate chat --workers 1 --slowdown 2 --slowdown 2", "--slowdown is given 2 times"),
        ("simulate chat --prefill-tokens-per-s 10 --decode-tokens-per-s 400", "one stream"),
        ("simulate chat --speed 0", "--speed"),
        ("simulate chat --requests 50 --speed 0.000001", "days"),
        ("simulate chat --requests 2000000", "over the limit"),
        ("simulate chat --trace-block-size 16", "generated"),
        ("simulate chat --requests 5 --shrink 10 --report r.html", "does not divide"),
        ("simulate missing.jsonl --report nowhere/r.html", "cannot write nowhere/r.html"),
        ("replay missing.jsonl --report .", "cannot write ."),
        ("replay missing.jsonl --chat --token-ids", "drop"),
        ("replay missing.jsonl --api-key é", "--api-key"),
        ("generate chat --requests 5 --output nowhere/t.jsonl", "cannot write"),
        ("size chat", "--ttft-p90-s"),
        ("size chat --requests 5 --ttft-p90-s 1 --calibrate 127.0.0.1:1 --context-cost 2", "--calibrate measures"),
        ("generate mail", "no_reuse"),
    ],
)
def test_nonsense_gets_one_line_and_leaves_no_file(cli, command, advice):
    status, out, errors = cli(command)
    [line] = errors.splitlines()
    assert (status, out, advice in line, os.listdir()) == (2, "", True, []), line


def test_size_finds_the_count_at_which_simulate_first_meets_the_target(cli):
    flags = "no_reuse --requests 60 --shrink 8 --prefill-tokens-per-s 2000 --policy least_load"
    status, out, _ = cli(f"size {flags} --ttft-p90-s 3 --json --report r.html")
    workers = json.loads(out)["workers"]
    runs = [json.loads(cli(f"simulate {flags} --workers {n} --json")[1])["policies"] for n in range(1, workers + 1)]
    *fewer_s, enough_s = (each["least_load"]["ttft_p90_s"] for each in runs)
    assert status == 0 and min(fewer_s) > 3 >= enough_s
    assert f"the fewest that meet it: {workers}" in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--ttft-p90-s 0.001", "More will not help"),
        ("--ttft-p90-s 1.3 --speed 100", "raise --max-workers"),
        ("--ttft-p90-s 99 --engine warmroute --cache-tokens 512", "do not fit one worker's cache"),
    ],
)
def test_size_says_why_no_count_meets_the_target(cli, flags, advice):
    status, out, _ = cli(f"size no_reuse --requests 30 --max-workers 3 {flags} --report r.html")
    assert status == 1 and "No count up to 3" in out and advice in out


def test_a_report_never_replaces_its_trace(cli):
    cli("generate chat --requests 3 --output t.jsonl")
    before = Path("t.jsonl").read_text()
    assert (cli("simulate t.jsonl --report ./t.jsonl")[0], Path("t.jsonl").read_text()) == (2, before)


def test_a_terminal_sees_progress_beside_clean_json():
    ours, theirs = pty.openpty()
    command = [*WARMROUTE, "simulate", "chat", "--requests", "20", "--policy", "least_load", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
        assert (b"20/20" in shown, json.load(process.stdout)["requests"]) == (True, 20)


def test_help_loads_no_simulator():
    script = "import sys; from router.cli.main import build_parser; build_parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"router.tools.simulator", "aiohttp", "rich"} & set(modules)
    assert list(WORKLOAD_NAMES) == list(WORKLOADS)


def test_the_manual_has_every_flag_and_no_other(cli):
    helps = " ".join(cli(f"{command} --help")[1] for command in ("simulate", "replay", "generate", "size"))
    flags = set(re.findall(r"^  (--[a-z0-9-]+)", helps, re.M))
    assert set(re.findall(r"^\| `(--[a-z0-9-]+)", MANUAL.read_text(), re.M)) == flags
