"""`warmroute check`, and the examples, schema and reference that go with it."""

import json
import re
from pathlib import Path

import msgspec
import pytest

from router.cli.main import main
from router.config.fleet_file import FILE_KEYS
from router.config.reader import parse_models, read_fleet_file
from router.config.rules import discovery_methods
from tests.support.processes import run_cli

ROOT = Path(__file__).parents[3]
EXAMPLES = {
    "minimal": [["urls"]],
    "local": [["local"]],
    "vllm": [["urls"]],
    "kubernetes": [["kubernetes"]],
    "blue-green": [["dns", "dns"], ["leases"]],
}


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("REDIS_URL", "redis://:s3cret@127.0.0.1:1")
    monkeypatch.setenv("ADMIN_TOKEN", "s3cret")
    monkeypatch.delenv("PORT", raising=False)


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("config/*.yaml")} - {"pins"}))
def test_each_example_is_valid(name, capsys):
    path = ROOT / f"config/{name}.yaml"
    assert main(["check", str(path)]) == 0
    out, err = capsys.readouterr()
    assert (err, "is valid" in out, "s3cret" in out) == ("", True, False)
    models = read_fleet_file(path).models
    assert [[discovery_methods(pool)[0] for pool in model.pools] for model in models] == EXAMPLES[name]
    assert parse_models(msgspec.to_builtins(models)) == models


def test_errors_exit_1_and_an_unreadable_file_exits_2(tmp_path, capsys):
    path = tmp_path / "fleet.yaml"
    assert main(["check", str(path)]) == main(["check", str(tmp_path), "--json"]) == main(["check"]) == 2
    capsys.readouterr()
    path.write_text("version: 1\nmodls: []\nlisten: {port: x}\n")
    result = run_cli("check", path)
    places = [line.split(": ")[0] for line in result.stderr.splitlines()]
    assert (result.returncode, result.stdout, places) == (1, "", [f"{path}:2", f"{path}:3"])
    assert main(["check", str(path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    first = {"file": str(path), "line": 2, "message": "unknown key 'modls'; did you mean 'models'?"}
    assert (report["ok"], report["errors"][0]) == (False, first)


def test_leases_without_redis_are_only_a_warning(tmp_path, capsys):
    path = tmp_path / "fleet.yaml"
    path.write_text("version: 1\nmodels:\n- name: m\n  pools:\n  - leases:\n  - {name: b, weight: 300, urls: a}\n")
    assert main(["check", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(warning["line"], "--redis-url" in warning["message"]) for warning in report["warnings"]] == [(5, True)]
    assert [pool["share"] for pool in report["models"][0]["pools"]] == [0.25, 0.75]


def test_a_name_that_the_locale_cannot_spell_is_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "f").write_bytes("{version: 1, models: [{name: zoë, pools: [urls: a]}]}".encode())
    assert "model zo\\xeb" in run_cli("check", tmp_path / "f").stdout


def test_the_published_schema_is_current(capsys):
    assert main(["check", "--schema"]) == 0
    published = (ROOT / "config/fleet.schema.json").read_text()
    assert capsys.readouterr().out == published, "run: make reference"


def test_the_reference_has_every_key_and_no_other():
    documented = {"version"}
    page = (ROOT / "docs/configuration.md").read_text()
    documented.update(re.findall(r"^### `(.*)`", page, re.M))
    documented.update(re.findall(r"^\| (?:`--[^|]*)? \| `(.*?)` \|", page, re.M))
    for parent, rows in re.findall(r"^\| Key under `(.*)` \|.*\n((?:\|.*\n)+)", page, re.M):
        documented.update(f"{parent}.{key}" for key in re.findall(r"^\| `(.*?)`", rows, re.M))
    assert documented == set(FILE_KEYS)
