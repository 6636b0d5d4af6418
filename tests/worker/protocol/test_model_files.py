import subprocess
import sys
from fnmatch import fnmatch
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import errors

from worker.protocol.errors import SetupError
from worker.protocol.model_files import fetch_model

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
    assert "has no tokenizer.json" in complaint(tmp_path)
    (tmp_path / "tokenizer.json").touch()
    assert "is a file" in complaint(tmp_path / "tokenizer.json")
    assert "no .safetensors weights" in complaint(tmp_path, weights=True)
    assert fetch_model(str(tmp_path), weights=False) == tmp_path


def test_importing_the_module_leaves_the_hub_client_unloaded():
    code = "import sys, worker.protocol.model_files; assert 'huggingface_hub' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
