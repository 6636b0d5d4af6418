import json
import shutil
import subprocess
import sys
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import errors

from worker.protocol.errors import SetupError
from worker.rendering.model_files import DEFAULT_MODEL, NoTokenizerError, fetch_model, file_names
from worker.rendering.renderer import Renderer

COMMIT = "c0" * 20
SMALL = {"config.json", "tokenizer.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}
WEIGHTS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"}
UNWANTED = {"consolidated.safetensors", "original/model.safetensors", "onnx/model.onnx", "onnx/config.json"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub and its local cache. Raises `hub.error`, if set, on any use of the network."""

    def snapshot_download(name, *, revision, allow_patterns, ignore_patterns, local_files_only):
        if local_files_only:
            if not any(tmp_path.iterdir()):
                raise errors.LocalEntryNotFoundError("not cached")
            return str(tmp_path)
        if snapshot_download.error:
            raise snapshot_download.error
        for file in SMALL | WEIGHTS | UNWANTED:
            if any(fnmatch(file, p) for p in allow_patterns) and not any(fnmatch(file, p) for p in ignore_patterns):
                (tmp_path / file).parent.mkdir(exist_ok=True)
                (tmp_path / file).touch()
        return str(tmp_path)

    snapshot_download.error = None
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return snapshot_download


def complaint(model, weights=False):
    with pytest.raises(SetupError) as caught:
        fetch_model(str(model), weights=weights)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("weights", "expected"), [(False, SMALL), (True, SMALL | WEIGHTS)])
def test_only_the_files_needed_are_downloaded(hub, weights, expected):
    folder = fetch_model("acme/model", weights=weights)
    assert {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} == expected


def test_an_unreachable_hub_matters_only_until_the_first_download(hub):
    outage = RuntimeError("proxy is down\nand more")
    hub.error = outage
    assert "cannot download acme/model (proxy is down)" in complaint("acme/model")
    hub.error = None
    folder = fetch_model("acme/model", weights=False)
    hub.error = outage
    assert fetch_model("acme/model", weights=False) == folder


@pytest.mark.parametrize(
    ("kind", "advice"),
    [(errors.GatedRepoError, "accept its terms"), (errors.RepositoryNotFoundError, "check the name")],
)
def test_the_hubs_refusals_say_what_to_do(hub, kind, advice):
    hub.error = kind("many\nlines", response=MagicMock())
    assert advice in complaint("acme/model")


def test_a_malformed_name_is_refused():
    assert "neither a folder nor a hub name" in complaint("not a name")


def test_a_folder_is_used_as_it_is_once_it_has_the_files(tmp_path):
    assert "there is no folder" in complaint(tmp_path / "missing")
    assert "has no tokenizer.json" in complaint(tmp_path, weights=True)
    assert fetch_model(str(tmp_path), weights=False) == tmp_path
    (tmp_path / "tokenizer.json").touch()
    assert "is a file" in complaint(tmp_path / "tokenizer.json")
    assert "no .safetensors weights" in complaint(tmp_path, weights=True)
    assert fetch_model(str(tmp_path), weights=False) == tmp_path


@pytest.mark.parametrize("name", ["tiktoken.model", "tekken.json", "config.json"])
def test_a_model_without_tokenizer_json_is_told_from_a_folder_that_is_no_model(tmp_path, name):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SetupError, match="give a model's folder") as caught:
        Renderer.load(tmp_path)
    assert not isinstance(caught.value, NoTokenizerError)
    (tmp_path / name).touch()
    with pytest.raises(NoTokenizerError, match="only its engine"):
        Renderer.load(tmp_path)


def test_a_download_knows_the_files_that_were_left_on_the_hub(smollm2, tmp_path):
    repository = smollm2.parents[1]
    shutil.copytree(repository / "trees", tmp_path / repository.name / "trees")
    empty_snapshot = tmp_path / smollm2.relative_to(repository.parent)
    empty_snapshot.mkdir(parents=True)
    assert {"merges.txt", "tokenizer.json"} <= file_names(empty_snapshot)


def test_offline_a_cache_needs_only_the_files_that_decide_tokens(smollm2, tmp_path):
    def fetch():
        code = f"from worker.rendering.model_files import *; print(fetch_model({DEFAULT_MODEL!r}, weights=False))"
        variables = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        return subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=60)

    repository = smollm2.parents[1]
    for listing in ("refs", "trees"):
        shutil.copytree(repository / listing, tmp_path / repository.name / listing)
    snapshot = tmp_path / smollm2.relative_to(repository.parent)
    snapshot.mkdir(parents=True)
    for name in ("config.json", "tokenizer.json"):
        (snapshot / name).touch()
    assert "is not whole in the hub's cache" in fetch().stderr
    (snapshot / "tokenizer_config.json").touch()
    assert fetch().stdout.strip() == str(snapshot)


def test_importing_the_module_leaves_the_hub_client_unloaded():
    code = "import sys, worker.rendering.model_files; assert 'huggingface_hub' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


class GatedHub(BaseHTTPRequestHandler):
    """The few routes that the hub's client needs, for one model with a revision `v2` behind a token."""

    def do_GET(self):
        status, headers, body = 200, {"X-Repo-Commit": COMMIT, "ETag": '"1"'}, "{}"
        if self.headers.get("Authorization") != "Bearer secret":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif "/v2" not in self.path and COMMIT not in self.path:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": "tokenizer.json", "size": 2, "oid": "1"}])
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "acme/model", "sha": COMMIT, "siblings": [{"rfilename": "tokenizer.json"}]})
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")

    do_HEAD = do_GET


def test_a_gated_revision_needs_the_token_once_and_then_works_offline(tmp_path):
    code = (
        "import sys; from worker.rendering.model_files import fetch_model\n"
        "for revision in ('v1', 'v2'):\n"
        "    try: print(fetch_model('acme/model', weights=False, revision=revision).name)\n"
        "    except Exception as error: print(error)"
    )

    def fetch(**variables):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        result = subprocess.run([sys.executable, "-c", code], env=hub | variables, capture_output=True, timeout=60)
        return result.stdout.decode().splitlines()

    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        anonymous, with_token = fetch(), fetch(HF_TOKEN="secret")
        server.shutdown()
    offline = fetch(HF_HUB_OFFLINE="1")
    assert "set HF_TOKEN" in anonymous[1]
    assert "has no revision 'v1'" in with_token[0]
    assert "HF_HUB_OFFLINE is set, and acme/model (v1)" in offline[0]
    assert with_token[1] == offline[1] == COMMIT
