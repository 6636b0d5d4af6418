import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.support.processes import Router, free_port
from tests.support.rollouts import write_fleet
from tests.support.up import check_up


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_up_serves_the_printed_request_and_leaves_nothing_running(tmp_path, tiny_model, stop):
    check_up(Path(sys.executable).with_name("warmroute"), tmp_path, tiny_model, stop)


def test_up_takes_a_file_by_flag_and_puts_its_worker_on_the_port_given(start, tmp_path, tiny_model):
    model = {"name": "m", "source": str(tiny_model), "pools": [{"local": {"workers": 1}}]}
    write_fleet(file := tmp_path / "fleet.yaml", model)
    port = free_port()
    router = start(Router("--config", file, "--worker-port", port, command=["up"])).ready()
    assert [worker["url"] for worker in router.get("/workers")["workers"]] == [f"http://127.0.0.1:{port}"]


def test_up_does_not_take_a_strangers_port_for_its_worker(start, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        router = start(Router("--model", tiny_model, "--worker-port", stranger.getsockname()[1], command=["up"]))
        assert router.process.wait(60) == 2
    assert "give another --worker-port" in router.log
