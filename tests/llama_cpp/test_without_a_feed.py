"""Two real llama.cpp servers, each with one slot and no feed."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.manual import ROOT
from tests.support.processes import Process, Router, free_port, http, wait_for
from tests.support.traffic import words

pytestmark = pytest.mark.llama_cpp

TOOLS = ROOT / ".tools/llama.cpp/bin"


@pytest.fixture(scope="module")
def urls(smollm2, tmp_path_factory):
    model = tmp_path_factory.mktemp("gguf") / "smollm2.gguf"
    subprocess.run([TOOLS / "python", Path(__file__).with_name("make_gguf.py"), smollm2, model], check=True)
    ports = free_port(), free_port()
    with contextlib.ExitStack() as stack:
        for port in ports:
            flags = ["-m", model, "--alias", "m", "--host", "127.0.0.1", "--port", port, "-np", 1, "-t", 1, "-c", 2048]
            stack.enter_context(Process([TOOLS / "llama-server", *flags]))
            wait_for(lambda port=port: http.get(f"http://127.0.0.1:{port}/health").status_code == 200, 120)
        yield [f"http://127.0.0.1:{port}" for port in ports]


def test_the_doctor_passes_with_a_warning_that_matching_is_approximate(start, urls, smollm2):
    done = start(Router("--worker-urls", *urls, "--model", smollm2)).ready(2).cli("doctor")
    assert (done.returncode, "matched approximately" in done.stdout) == (0, True), done.stdout


def test_an_interactive_request_passes_the_waiting_batch_work(start, urls, smollm2):
    router = start(Router("--worker-urls", *urls, "--model", smollm2, "--worker-max-concurrent", 1)).ready(2)
    finished = []

    def send(number, priority):
        body = {"model": "m", "prompt": words(number, 30), "max_tokens": 40, "ignore_eos": True}
        router.post("/v1/completions", body, headers={"x-warmroute-priority": priority}).raise_for_status()
        finished.append(priority)

    with ThreadPoolExecutor(9) as threads:
        sent = [threads.submit(send, number, "batch") for number in range(8)]
        wait_for(lambda: router.get("/stats")["queue_length"] == 6)
        sent.append(threads.submit(send, 8, "interactive"))
        for each in sent:
            each.result()
    assert finished.index("interactive") <= 3
    wait_for(lambda: [(row["requests"], row["output_tokens"]) for row in router.get("/usage")["usage"]] == [(9, 360)])


def test_without_a_limit_a_notice_says_that_priorities_have_no_effect(start, urls):
    router = start(Router("--worker-urls", *urls)).ready(2)
    router.post("/v1/completions", {"prompt": "Hello", "max_tokens": 1}, headers={"x-warmroute-priority": "batch"})
    assert "--worker-max-concurrent" in router.cli("status").stdout
