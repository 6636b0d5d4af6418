"""Real workers copy prefixes from each other, and compute whenever that fails."""

import contextlib
import http.server
import re
import shutil
import threading

import pytest
from safetensors.torch import load_file, save_file

from tests.support.processes import Router, Worker, free_port, wait_for
from tests.support.processes import http as client
from tests.support.traffic import tokens, words
from worker.protocol.copies import COPIED_TOKENS, COPY_ORDER, CopyOrder, signed

TOKEN = "fleet-token"
ADMIN = {"Authorization": f"Bearer {TOKEN}"}
FLAGS = "--cache-tokens", 1024, "--host-cache-tokens", 2048, "--admin-token", TOKEN
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def workers(tiny_model, tmp_path_factory):
    """Two of one model, and one whose weights differ in a single number."""
    other = shutil.copytree(tiny_model, tmp_path_factory.mktemp("other") / "model")
    file = min(other.glob("*.safetensors"))
    weights = load_file(file)
    weights[min(weights)].view(-1)[0] += 1
    save_file(weights, file)
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Worker(model, *FLAGS)) for model in (tiny_model, tiny_model, other)]
        yield [worker.ready() for worker in started]


def complete(worker, prompt, peer_url=None, token=TOKEN, within_s=30, **fields):
    """The text, and the cached and the copied tokens."""
    headers = {COPY_ORDER: signed(CopyOrder(peer_url, len(prompt), within_s), token)} if peer_url else {}
    reply = worker.post(
        "/v1/completions", {"prompt": prompt, "max_tokens": 8, "temperature": 0} | fields, headers=headers
    )
    whole = reply.raise_for_status().json()
    cached_tokens = whole["usage"]["prompt_tokens_details"]["cached_tokens"]
    return whole["choices"][0]["text"], cached_tokens, int(reply.headers.get(COPIED_TOKENS, 0))


def copies(worker, outcome):
    text = client.get(f"{worker.url}/metrics").text
    return float(re.search(rf'copies_total{{outcome="{outcome}"}} (\S+)', text)[1])


@pytest.fixture
def tampering():
    """Gives the URL of a relay that changes a worker's exports."""
    servers = []

    def start(worker, change):
        class Relay(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                blocks = change(client.post(worker.url + self.path, content=body, headers=ADMIN).content)
                with contextlib.suppress(OSError):
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(blocks)

        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_conversation_follows_a_drain_with_its_cache(workers, tiny_model, start):
    urls = [worker.url for worker in workers[:2]]
    router = start(Router("--worker-urls", *urls, "--model", tiny_model, "--worker-admin-token", TOKEN)).ready(2)
    body = {"messages": [{"role": "user", "content": words("drained", 300)}], "max_tokens": 8, "temperature": 0}
    first = router.post(CHAT, body)
    router.caught_up(*workers[:2])
    home = first.headers["x-warmroute-worker"]
    assert router.cli("drain", home).returncode == 0
    second = router.post(CHAT, body)
    usage = second.json()["usage"]
    hittable_tokens = (usage["prompt_tokens"] - 1) // 16 * 16
    assert (second.headers["x-warmroute-worker"] != home, second.headers["x-warmroute-reason"]) == (True, "copy")
    assert usage["prompt_tokens_details"]["cached_tokens"] == int(second.headers[COPIED_TOKENS]) == hittable_tokens
    assert second.json()["choices"] == first.json()["choices"]
    assert router.record(second)["copied_from"] == home


def test_only_the_missing_blocks_are_copied_from_either_tier(workers):
    source, target, _ = workers
    prompt = tokens("tiers", 400)
    text, *_ = complete(source, prompt)
    complete(source, tokens("filler", 850))
    complete(target, prompt[:100])
    assert complete(target, prompt, source.url) == (text, 384, 384 - 96)


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda blocks: blocks[: len(blocks) // 2 + 5], "failed"),
        (lambda blocks: blocks[:-9] + bytes([blocks[-9] ^ 1]) + blocks[-8:], "failed"),
        (lambda blocks: blocks[len(blocks) // 12 :], "failed"),
        (lambda blocks: b"", "partial"),
    ],
    ids=["torn", "one bit", "shifted by a block", "empty"],
)
def test_a_damaged_transfer_ends_in_computing(workers, tampering, request, change, outcome):
    source, target, _ = workers
    prompt = tokens(request.node.name, 200)
    text, *_ = complete(source, prompt)
    before = copies(target, outcome)
    assert complete(target, prompt, tampering(source, change)) == (text, 0, 0)
    assert copies(target, outcome) == before + 1


def test_a_dead_or_silent_peer_ends_in_computing(workers, tampering):
    source, target, _ = workers
    released = threading.Event()
    silent_url = tampering(source, lambda blocks: released.wait(30) and blocks)
    for url, outcome in ((f"http://127.0.0.1:{free_port()}", "failed"), (silent_url, "late")):
        prompt, before = tokens(outcome, 200), copies(target, outcome)
        text, *_ = complete(source, prompt)
        assert complete(target, prompt, url, within_s=0.2) == (text, 0, 0)
        assert copies(target, outcome) == before + 1
    released.set()


def test_other_weights_and_another_salt_give_nothing(workers):
    source, target, stranger = workers
    prompt = tokens("apart", 200)
    text, *_ = complete(source, prompt, cache_salt="tenant a")
    complete(stranger, prompt, cache_salt="tenant a")
    assert complete(target, prompt, source.url, cache_salt="tenant b") == (text, 0, 0)
    failed = copies(target, "failed")
    assert complete(target, prompt, stranger.url, cache_salt="tenant a") == (text, 0, 0)
    assert copies(target, "failed") == failed + 1


def test_only_the_router_names_a_peer(workers, tiny_model, start):
    source, target, _ = workers
    prompt = tokens("forged", 200)
    text, *_ = complete(source, prompt)
    assert complete(target, prompt, source.url, token="a guess") == (text, 0, 0) and copies(target, "refused") == 1
    assert source.post("/cache/export", {}).status_code == 401
    assert source.post("/cache/export", {"tokens": 1}, headers=ADMIN).status_code == 400
    router = start(Router("--worker-urls", target.url)).ready()
    assert complete(router, tokens("relayed", 200), source.url)[2] == 0 and copies(target, "refused") == 1


@pytest.mark.parametrize("processes", [1, 2])
def test_our_workers_split_a_request_and_report_the_prefill_workers_hit(workers, tiny_model, start, processes):
    prefill, decode, _ = workers
    urls = "--prefill-urls", prefill.url, "--decode-urls", decode.url, "--split", "always", "--processes", processes
    router = start(Router(*urls, "--model", tiny_model, "--worker-admin-token", TOKEN)).ready(2)
    router.caught_up(prefill, decode)
    prompt = tokens(f"split{processes}", 200)
    text, *_ = complete(prefill, prompt, cache_salt="alone")
    complete(prefill, prompt[:50])
    assert complete(router, prompt) == (text, 48, 192)
    assert wait_for(lambda: router.get("/stats")["splits"]) == {"split": 1}
    assert router.get("/stats")["cached_tokens"] == 48
