"""The doctor's remedy for a missing feed, and every other recipe for KV events."""

import json
import re
import shlex

import pytest

from router.tools.doctor.calls import Worker
from router.tools.doctor.reports import check_feed
from tests.support.manual import PAGES, ROOT
from tests.support.processes import WARMROUTE, Process, free_port, http, wait_for
from tests.support.traffic import tokens
from tests.support.zmq_engine import ZmqEngine


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_the_remedy_gives_a_feed_with_nothing_beyond_loopback(start, tmp_path, kind):
    remedy = check_feed(Worker("a", "http://a", "ready", "approximate", kind), "off").remedy
    config = json.loads(re.search(r"--kv-events-config '(.*?)'", remedy)[1])
    assert config["endpoint"].startswith("tcp://127.0.0.1:") and config["replay_endpoint"].startswith(
        "tcp://127.0.0.1:"
    )

    engine = start(ZmqEngine(kind, block_size=64, binds=False))  # both engines connect to such an endpoint
    command = re.search(r"`warmroute (sidecar .*?)`", remedy)[1]
    endpoints = {config["endpoint"]: engine.events, config["replay_endpoint"]: engine.replay}
    words = [endpoints.get(word, word) for word in shlex.split(command)]
    port = free_port()
    start(
        Process(
            [*WARMROUTE, *words, "--engine", kind, "--engine-url", engine.url, "--port", port, "--state-dir", tmp_path]
        )
    )
    wait_for(lambda: all(publisher.subscribed() for publisher in engine.publishers))
    engine.complete(tokens(1, 128))
    wait_for(lambda: len(http.get(f"http://127.0.0.1:{port}/cache/blocks").json()["blocks"]) == 2)


def test_no_page_or_shipped_file_publishes_events_on_every_interface():
    files = [*PAGES, *(path for path in (ROOT / "deploy").rglob("*") if path.is_file())]
    hosts = {(host, file.name) for file in files for host in re.findall(r"tcp://(\S+?):\d", file.read_text())}
    assert hosts and [each for each in hosts if each[0] != "127.0.0.1"] == []
