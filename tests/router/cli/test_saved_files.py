"""Every command opens a file however it was saved, and none reads a typing mistake as meant."""

import gzip
import json
import subprocess

import pytest

from router.cli import pin
from router.cli.main import main
from router.config.reader import read_fleet_file
from router.config.schema import KubernetesSource
from router.fleet.discovery.kubernetes_access import find_access
from router.tools.simulator.trace import read_trace
from tests.support.processes import WARMROUTE, Router, free_port, wait_for
from worker.model.config import read_json
from worker.rendering.model_files import read_config
from worker.rendering.template import read_chosen_template
from worker.server.pin_file import read_pin_file

FORMS = {
    "UTF-8": lambda text: text.encode(),
    "Notepad's UTF-8": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell's UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "Notepad's big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "joined by copy": lambda text: text.encode() + b"\x1a",
}
FLEET = "version: 1\nmodels:\n- name: chat\n  pools: [urls: a:1]\n"
RECORD = '{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]}\n'


@pytest.fixture(params=FORMS)
def save(request, tmp_path):
    def save(text):
        path = tmp_path / "file"
        path.write_bytes(FORMS[request.param](text))
        return path

    return save


@pytest.fixture
def posted_pin(monkeypatch):
    """What `warmroute pin add` sends to the router."""

    def posted_pin(*flags):
        bodies = []
        monkeypatch.setattr(pin, "call", lambda args, method, path, body: bodies.append(body))
        monkeypatch.setattr(pin, "_table", str)
        assert main(["pin", "add", "p", *map(str, flags)]) == 0
        return bodies[0]

    return posted_pin


@pytest.fixture
def check(tmp_path, capsys):
    """The errors that `warmroute check` finds, each as `LINE: MESSAGE`."""

    def check(text):
        (tmp_path / "fleet.yaml").write_text(text)
        main(["check", str(tmp_path / "fleet.yaml"), "--json"])
        return [f"{error['line']}: {error['message']}" for error in json.loads(capsys.readouterr().out)["errors"]]

    return check


def test_every_reader_opens_every_form(save, posted_pin):
    messages = [{"role": "system", "content": "é 😀\nb"}]
    document = json.dumps({"messages": messages}, ensure_ascii=False, indent="\t") + "\n"
    assert read_fleet_file(save(FLEET.replace("chat", "é"))).models[0].name == "é"
    assert read_pin_file(save("version: 1\npins:\n- name: p\n  prompt: é\n"))[0].prompt == "é"
    assert posted_pin("--system-file", save("é 😀\nb\n"))["messages"] == messages
    assert posted_pin("--file", save(document))["messages"] == messages
    assert read_config(save(document)) == read_json(save(document), dict) == {"messages": messages}
    assert read_chosen_template(str(save("é\n{{ a }}\n"))) == "é\n{{ a }}\n"
    assert [request.prompt_tokens for request in read_trace(save(RECORD * 2)).requests] == [1100, 1100]
    source = KubernetesSource(service="s", namespace="n", api_url="http://127.0.0.1:1", token_file=str(save("abc\n")))
    assert find_access(source).headers() == {"Authorization": "Bearer abc"}


@pytest.mark.parametrize("command", ["check", "explain", "pin add p --system-file", "pin add p --file", "simulate"])
def test_every_command_says_that_a_legacy_encoding_must_be_saved_as_utf8(tmp_path, capsys, command):
    (tmp_path / "file").write_bytes("a\ncafé\n".encode("cp1252"))
    assert main([*command.split(), str(tmp_path / "file")]) != 0
    assert "this is not UTF-8 or UTF-16 text: save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [RECORD.encode("utf-8-sig") * 2, RECORD.encode("utf-16") * 2, gzip.compress(RECORD.encode(), mtime=0) * 2],
    ids=["UTF-8", "UTF-16", "gzip"],
)
def test_joined_traces_are_read_from_standard_input(data):
    command = [*WARMROUTE, "simulate", "-", "--policy", "least_load", "--json"]
    result = subprocess.run(command, input=data, capture_output=True, check=True)
    assert json.loads(result.stdout)["requests"] == 2


@pytest.mark.parametrize(
    "line",
    [
        "  source: “s3cret”",
        "  source: \u2018s3cret\u2019",
        "  source: „s3cret“",
        "  source: «s3cret»",
        '  source: “s3cret"',
        "  “source”: s3cret",
        "  aliases: “s3cret”, “b”",
        "  aliases: [“s3cret, b”]",
        "  chat_template: “{{ s3cret }}”",
        "  pins: [{name: “s3cret”, prompt: a}]",
        "  pins: [{name: p, prompt: “You\u2019re s3cret.”}]",
        "  pins: [{name: p, prompt: “Say “s3cret” twice.”}]",
        "  pins: [{name: p, messages: [{role: system, content: “Hello, s3cret”}]}]",
        "  pins: [{name: p, prompt: a, tools: [{“type”: s3cret}]}]",
        "listen: {port: “80”}",
        "access: {tenants: [{name: a, api_keys: [“s3cret”]}]}",
    ],
)
def test_curly_quotes_are_refused_without_showing_what_they_hold(check, line):
    [error] = check(FLEET + line)
    assert error.startswith("5: ")
    assert "is in curly quotes" in error
    assert "s3cret" not in error


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Answer “yes” or “no”", "Answer “yes” or “no”"),
        ("“Yes,” he said, “go.”", "“Yes,” he said, “go.”"),
        ("\u2019Tis the season", "\u2019Tis the season"),
        ('"“All of it”"', "“All of it”"),
        ("|-\n      “All of it”", "“All of it”"),
    ],
)
def test_prose_keeps_its_curly_quotes(tmp_path, written, meant):
    pins = f"  - name: p\n    prompt: {written}\n"
    path = tmp_path / "file"
    path.write_text(f"{FLEET}  pins:\n{pins}")
    assert read_fleet_file(path).models[0].pins[0].prompt == meant
    path.write_text(f"version: 1\npins:\n{pins}")
    assert read_pin_file(path)[0].prompt == meant


def test_a_fleet_files_pin_needs_content(check):
    [error] = check(FLEET + "  pins:\n  - name: p\n    messages:\n    - role: system\n      content:\n")
    assert error.startswith("6: models[0].pins[0]: the `content` of message 1 is empty or missing")


def test_a_router_refuses_a_pin_from_a_blank_file(start, tmp_path):
    router = start(Router("--worker-urls", f"127.0.0.1:{free_port()}"))
    wait_for(lambda: router.get("/pins"))
    (tmp_path / "prompt.txt").write_bytes("\r\n".encode("utf-16"))
    result = router.cli("pin", "add", "p", "--system-file", tmp_path / "prompt.txt")
    assert result.returncode == 2
    assert "the `content` of message 1 is empty or missing" in result.stderr
