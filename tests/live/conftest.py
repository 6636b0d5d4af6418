import shutil

import pytest

from tests.live.engines import Sglang, Vllm
from tests.live.network import open_loopback
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="session", autouse=True)
def loopback():
    open_loopback()


@pytest.fixture(
    scope="session",
    params=[pytest.param(Vllm, marks=pytest.mark.vllm), pytest.param(Sglang, marks=pytest.mark.sglang)],
    ids=lambda kind: kind.name,
)
def engine_class(request):
    """A test that uses this runs once in `make test-vllm` and once in `make test-sglang`."""
    return request.param


@pytest.fixture(scope="session")
def model(smollm2, tmp_path_factory):
    """Tiny random weights with SmolLM2's tokenizer and template. What is cached does not depend on the weights."""
    folder = write_tiny_model("qwen3", tmp_path_factory.mktemp("model"), vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, folder)
    return folder
