"""What a newcomer meets first: the help, the demo, and the commonest mistakes, each in a process of its own."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from router.cli.demo import report
from router.cli.main import build_parser
from tests.support.processes import Router, free_port, run_cli, wait_for
from tests.support.zmq_engine import Sidecar, ZmqEngine

PORTS = "--port 0 --admin-port 0"


def run_without(modules, command, **variables):
    """As if those modules were not installed."""
    program = f"import sys; sys.modules.update(dict.fromkeys({modules})); import router.cli.__main__"
    words = [sys.executable, "-P", "-c", program, *command.split()]
    return subprocess.run(words, capture_output=True, text=True, timeout=120, env=os.environ | variables)


def assert_one_line(done, advice):
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert advice in done.stderr


def test_help_imports_no_library():
    program = "import sys; known = set(sys.modules); import router.cli.main as m; m.build_parser().format_help()"
    program += "; print(*{name.partition('.')[0] for name in sys.modules.keys() - known})"
    loaded = set(subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True).stdout.split())
    assert loaded - sys.stdlib_module_names == {"router", "worker"}
    assert "asyncio" not in loaded


@pytest.mark.parametrize("command", ["up --admin-port 0", "sidecar"])
def test_a_taken_port(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        nowhere = f"127.0.0.1:{free_port()}"
        engine = ["--engine-url", nowhere, "--events", f"tcp://{nowhere}"] if command == "sidecar" else []
        assert_one_line(run_cli(*command.split(), *engine, "--port", taken.getsockname()[1]), "choose another --port")


@pytest.fixture
def empty_hub():
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("command", ["demo", f"up {PORTS}"])
def test_a_wrong_model_name(command, empty_hub, tmp_path):
    done = run_without(
        [], f"{command} --model nobody/nothing", HF_ENDPOINT=empty_hub, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0"
    )
    assert_one_line(done, "nobody/nothing is neither a folder nor a model on the hub: check the name")


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [
        ("torch", "demo", "worker"),
        ("torch", "worker --port 0", "worker"),
        ("torch", f"up {PORTS}", "worker"),
        ("opentelemetry", f"router {PORTS} --worker-urls {{free}} --otlp-endpoint {{free}}", "tracing"),
    ],
)
def test_a_missing_extra(module, command, extra):
    done = run_without([module], command.format(free=f"127.0.0.1:{free_port()}"))
    assert_one_line(done, f'pip install ".[{extra}]"')


def test_an_unreachable_redis_gets_one_line_and_stops_no_server(start):
    flags, engine = ("--redis-url", f"redis://127.0.0.1:{free_port()}"), start(ZmqEngine())
    sidecar = start(Sidecar(engine, *flags))
    router = start(Router("--worker-urls", sidecar.url, *flags))
    sidecar.ready()
    assert router.ready().complete("Hello", model="m").status_code == 200
    for server in (router, sidecar):
        [line] = wait_for(lambda: re.findall(r".*Redis.*", server.log))  # noqa: B023
        assert "start it, or check --redis-url" in line


def test_the_demo_plays_the_same_prompts_from_empty_caches_and_shows_the_gain(tiny_model):
    flags = ["demo", "--model", str(tiny_model), "--chats", "3", "--turns", "3", "--json"]
    done = run_cli(*flags)
    assert done.returncode == 0, done.stderr
    blind, aware = (results := json.loads(done.stdout)["policies"]).values()
    assert (blind["completed"], blind["prompt_tokens"]) == (9, aware["prompt_tokens"])
    assert blind["computed_tokens"] > aware["computed_tokens"] > 3 * 300
    assert re.search(
        f"hit rate +{blind['hit_rate']:.1%} +{aware['hit_rate']:.1%}\n",
        report(build_parser().parse_args(flags), results),
    )
