import contextlib
import shutil
import uuid

import pytest

from tests.support.processes import Redis
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model
from worker.rendering.renderer import Renderer


@pytest.fixture(scope="session", autouse=True)
def no_state_in_the_users_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def no_state_from_another_test(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "states" / uuid.uuid4().hex))


@pytest.fixture(scope="session")
def smollm2():
    return fetch_model(DEFAULT_MODEL, weights=True)


@pytest.fixture(scope="session")
def renderer(smollm2):
    return Renderer.load(smollm2)


@pytest.fixture(scope="session")
def tiny_model(smollm2, tmp_path_factory):
    """A real but tiny Llama with SmolLM2's tokenizer and template: a worker that starts and answers quickly."""
    from tests.support.tiny_models import write_tiny_model

    folder = write_tiny_model("llama3", tmp_path_factory.mktemp("tiny"), vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, folder)
    return folder


@pytest.fixture
def start():
    """Keeps a process until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def redis(start):
    return start(Redis())
