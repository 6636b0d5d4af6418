import socket

import pytest

from router.cli.main import build_parser, main
from tests.support.processes import free_port


def test_a_flag_beats_its_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("WARMROUTE_PORT", "1")
    monkeypatch.setenv("WARMROUTE_POLICY", "Round-Robin")
    monkeypatch.setenv("WARMROUTE_WORKER_URLS", "http://a:1, http://b:2")
    monkeypatch.setenv("WARMROUTE_NO_REPLY_HEADERS", "TRUE")
    args = build_parser().parse_args(["router", "--port", "2"])
    assert (args.port, args.policy, args.admin_port, args.no_reply_headers) == (2, "round_robin", 29000, True)
    assert args.worker_urls == ["http://a:1", "http://b:2"]


def test_a_bad_variable_is_named(monkeypatch, capsys):
    monkeypatch.setenv("WARMROUTE_PORT", "tcp://10.0.0.1:80")
    with pytest.raises(SystemExit, match="2"):
        main(["router"])
    assert "WARMROUTE_PORT" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("router", "--worker-urls"),
        ("router --worker-urls ftp://x", "'ftp://x'"),
        ("router --redis-url localhost:6379 --port 0 --admin-port 0", "redis://HOST:PORT"),
        ("router --worker-urls 127.0.0.1:{free} --port 0 --admin-port {taken}", "another --admin-port"),
        ("worker --port {taken}", "another --port"),
        ("up --port 0 --admin-port 0 --model ./missing", "no folder './missing'"),
        ("pin list --admin-url 127.0.0.1:{free}", "--admin-url"),
        ("explain missing.json", "cannot read missing.json"),
    ],
)
def test_a_mistake_gets_one_line_that_says_what_to_do(capsys, command, advice):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(command.format(taken=taken.getsockname()[1], free=free_port()).split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert advice in line
